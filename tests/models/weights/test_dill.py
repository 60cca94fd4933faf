"""Checkpoints that dill wrote, which stores functions and classes by value."""

import io
import pickle
import types
from pathlib import Path

import dill
import pytest
import torch
from torchvision import transforms

from detect import Detector
from models.api import ModelError, strip_optimizer
from models.weights import pickles
from tests import checkpoints
from tests.helpers import ONE_SQUARE


class DillPickler(checkpoints.StubPickler, dill.Pickler):
    def save(self, obj, save_persistent_id=True):
        is_stub = isinstance(obj, checkpoints.GlobalReference | checkpoints.StubLayer)
        (checkpoints.StubPickler if is_stub else dill.Pickler).save(self, obj, save_persistent_id)


def create_local_step():
    class Pad:
        def __call__(self, image):
            Path("executed").touch()

    return Pad()


def save_classifier(steps, **extras):
    model = checkpoints.build_task_model("classify")
    model.transforms = transforms.Compose([transforms.Resize(128), transforms.CenterCrop(128), *steps])
    module = types.SimpleNamespace(Pickler=DillPickler, dump=pickle.dump, __name__="pickle")
    torch.save({"model": model, **extras}, "m.pt", pickle_module=module)
    return "m.pt"


def test_custom_code_outside_preprocessing_is_ignored():
    weights = save_classifier([transforms.ToTensor()], callback=create_local_step(), optimizer={"step": 1})
    assert Detector(weights, device="cpu")(ONE_SQUARE).name[0] == "red"
    assert "stripped" in strip_optimizer(weights)
    assert Detector(weights, device="cpu")(ONE_SQUARE).name[0] == "red"
    assert not Path("executed").exists()


@pytest.mark.parametrize("step", [lambda x: x, transforms.Lambda(lambda x: x), create_local_step()])
def test_custom_code_in_preprocessing_is_rejected(step):
    with pytest.raises(ModelError, match="m.pt: the preprocessing has a lambda or another step of custom Python code"):
        Detector(save_classifier([step]), device="cpu")


def test_dump_pickle_preserves_side_effect_calls():
    factor = 6  # dill fills a closure's cells with calls whose results it discards
    side_effects = []
    root = pickles.load_pickle(io.BytesIO(dill.dumps(lambda x: factor * x, 2, recurse=True)), None, side_effects)
    assert dill.loads(pickles.dump_pickle(root, side_effects)[0])(4) == 24
