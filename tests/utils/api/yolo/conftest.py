import pytest

from lookonce import YOLO
from tests import checkpoints


@pytest.fixture(scope="session")
def load_yolo(square_weights, tmp_path_factory):
    """Returns a function from a task to a new model that finds the squares of `make_scene`."""
    directory = tmp_path_factory.mktemp("task_weights")

    def load_task(task="detect"):
        path = square_weights if task == "detect" else directory / f"{task}.pt"
        if not path.exists():
            checkpoints.save_checkpoint({"model": checkpoints.build_task_model(task)}, path)
        model = YOLO(path).to("cpu")
        model.overrides |= {"imgsz": 128, "verbose": False}
        return model

    return load_task


@pytest.fixture
def model(load_yolo):
    return load_yolo()
