"""Every model family on fake CUDA tensors.

Fake tensors have a device, dtype and shape but no values. An operation raises if it reads a value or has a
data-dependent output shape, which are the operations that would synchronize with the host.
"""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from models.api import ModelError, RuntimeConfig, load_model
from models.backends import factory, torch_runtime, torch_transfer
from models.base import Model
from models.families.exported.torchscript import _select_candidates
from tests import checkpoints
from tests.detr_reference import ReferenceDetr, build_panoptic_state_dict
from tests.models.families import test_heads
from tests.models.families.test_detr import save_detr_checkpoint
from utils import general

IMAGES = np.zeros((3, 64, 128, 3), np.uint8)
PRECISIONS = pytest.mark.parametrize("half", [False, True])


class MixedOperationRecorder(TorchDispatchMode):
    """Records the operations that mix host and device tensors, or floats of two precisions."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [value for value in tree_leaves((args, kwargs, result)) if isinstance(value, torch.Tensor)]
        precisions = {
            value.dtype for value in tree_leaves(args) if isinstance(value, torch.Tensor) and value.is_floating_point()
        }
        if len({tensor.device for tensor in tensors}) > 1 or len(precisions) > 1:
            self.operations.append(function)
        return result


class FakeTransfer(torch_transfer.DeviceTransfer):
    pads_batches = True

    def __init__(self):
        super().__init__(torch.device("cuda:0"))
        self.uploads, self.downloads = [], []

    def upload(self, name, values, padded_length):
        self.uploads.append(name)
        return torch.empty(
            padded_length, *values.shape[1:], dtype=getattr(torch, values.dtype.name), device=self.device
        )

    def download(self, tensors):
        self.downloads.append(tensors)
        return {name: np.zeros(x.shape, str(x.dtype).removeprefix("torch.")) for name, x in tensors.items()}


@pytest.fixture
def transfer(monkeypatch):
    transfer = FakeTransfer()
    monkeypatch.setattr(factory, "resolve_devices", lambda requested: ["cuda:0"])
    monkeypatch.setattr(torch_runtime, "get_device_transfers", lambda device: [transfer])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: torch.cpu)
    # A validation run at another size adds nothing
    monkeypatch.setattr(Model, "validate_inference", lambda model, session_count: None)
    # Otherwise scalars remain real tensors
    monkeypatch.setattr(torch._subclasses.fake_tensor, "CONSTANT_NUMEL_LIMIT", 0)
    return transfer


def assert_no_extra_transfers(transfer, weights, pass_count=1, **config):
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = load_model(list(map(str, weights)), RuntimeConfig(threads=torch.get_num_threads(), **config))
        (session,) = model.open_sessions(1)
        session(np.concatenate([IMAGES, IMAGES[:1]]), 0.25)  # uploads the weights, and has the next batch padded
        transfer.uploads, transfer.downloads = [], []
        with MixedOperationRecorder() as recorder:
            assert len(session(IMAGES, 0.25)) == len(IMAGES)
    assert (
        recorder.operations == []
        and transfer.uploads == ["images"] * pass_count
        and len(transfer.downloads) == pass_count
    )
    for name, x in transfer.downloads[0].items():
        assert x.is_cuda and x.dtype == (torch.int64 if name == "counts" else torch.float32)


@PRECISIONS
def test_small_yolo_models_stay_on_device(transfer, square_weights, half):
    assert_no_extra_transfers(transfer, [square_weights], half=half, visualize=True)
    assert_no_extra_transfers(
        transfer, [checkpoints.save_checkpoint(checkpoints.build_anchor_free_model(), "m.pt")], half=half
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["real/yolov5n", "layouts/ultralytics-yolov8n", "layouts/ultralytics-yolo26n"])
def test_real_yolo_models_stay_on_device(transfer, testdata, name):
    assert_no_extra_transfers(transfer, [testdata / f"checkpoints/{name}.pt"], half=True)


@pytest.mark.parametrize("task", ["segment", "pose", "obb", "classify"])
def test_task_heads_stay_on_device(transfer, task):
    weights, _ = test_heads.save_classifier(None, "yolov5") if task == "classify" else test_heads.save_task_model(task)
    assert_no_extra_transfers(transfer, [weights], half=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rtdetr", "yolo12"])
def test_attention_models_stay_on_device(transfer, testdata, name):
    assert_no_extra_transfers(transfer, [testdata / f"families/{name}.pt"], half=True)


def test_ensemble_with_augmentation_synchronizes_once_per_forward_pass(transfer, square_weights):
    assert_no_extra_transfers(transfer, [square_weights, square_weights], pass_count=6, augment=True, half=True)


@pytest.mark.parametrize("panoptic", [False, True])
def test_detr_stays_on_device(transfer, panoptic):
    weights = save_detr_checkpoint(build_panoptic_state_dict(ReferenceDetr(250)) if panoptic else ReferenceDetr(5))
    assert_no_extra_transfers(transfer, [weights], half=panoptic, visualize=True)


def create_context(forward):
    config = RuntimeConfig(threads=torch.get_num_threads())
    return torch_runtime.TorchRuntime(lambda device, dtype: forward, ["cuda:0"], config).open_sessions(1)[0]


@pytest.mark.parametrize(("shape", "class_count"), [((3, 999, 85), None), ((3, 84, 999), 80)])
def test_torchscript_candidate_selection_stays_on_device(transfer, shape, class_count):
    session = create_context(lambda inputs: {"rows": _select_candidates(inputs["images"].half(), 0.25, class_count)})
    with FakeTensorMode(), MixedOperationRecorder() as recorder:
        session({"images": np.zeros(shape, np.float32)})
    assert recorder.operations == [] and [outputs["rows"].shape for outputs in transfer.downloads] == [
        (3 * 256, min(shape[1:]))
    ]


@pytest.mark.parametrize("synchronize", [torch.nonzero, lambda x: x[x > 0], lambda x: x.sum().item()])
def test_fake_tensors_detect_synchronization(transfer, synchronize):
    with FakeTensorMode(), pytest.raises(ModelError, match="aten.(nonzero|index|_local_scalar_dense|item)"):
        create_context(lambda inputs: {"y": synchronize(inputs["images"])})({"images": IMAGES})


@pytest.mark.parametrize(
    "operation",
    [torch.Tensor.cpu, lambda x: x + torch.ones(1, dtype=x.dtype).to(x.device), lambda x: x.half() + x.float()],
)
def test_recorder_detects_copies_and_mixed_dtypes(transfer, operation):
    with FakeTensorMode(), MixedOperationRecorder() as recorder:
        create_context(lambda inputs: {"y": operation(inputs["images"])})({"images": IMAGES})
    assert recorder.operations


class TransferCounter(TorchFunctionMode):
    """Makes `is_cpu` false for every tensor, and records the element count of each transfer."""

    def __init__(self):
        super().__init__()
        self.downloads, self.uploads = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.is_cpu.__get__:
            return False
        if function.__name__ in ("numpy", "cpu", "tolist", "item", "__array__", "__bool__", "__int__", "__float__"):
            self.downloads.append(args[0].numel())
        if function.__name__ == "to" and isinstance(args[1], torch.device):
            self.uploads.append(args[0].numel())
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("has_extra_options", [False, True])
def test_nms_makes_one_small_transfer_in_each_direction(dtype, has_extra_options):
    prediction = torch.rand(4, 2000, 10, generator=torch.Generator().manual_seed(0)) * torch.tensor([300] * 4 + [1] * 6)
    prediction[:, 100:, 4] = prediction[1::2, :, 4] = 0
    prediction, options = prediction.to(dtype), {}
    if has_extra_options:
        labels = [torch.tensor([[2.0, 50, 50, 20, 20]] * count).view(-1, 5) for count in (1, 1, 0, 0)]
        options = {"classes": torch.tensor([0, 2]), "labels": labels, "nm": 1}
    expected = general.non_max_suppression(prediction.numpy(), **options)
    with TransferCounter() as transfers:
        actual = general.non_max_suppression(prediction, **options)
    assert len(transfers.downloads) == len(transfers.uploads) == 1 and transfers.downloads[0] < prediction.numel() / 20
    assert len(actual[0]) and all(np.array_equal(x.numpy(), y) for x, y in zip(actual, expected, strict=True))
