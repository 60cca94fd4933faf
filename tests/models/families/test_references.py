"""Every reference checkpoint of every family and task reproduces its original implementation's raw output."""

import cv2
import numpy as np
import pytest

from models.api import RuntimeConfig, load_model
from models.weights.checkpoint import Checkpoint, get_dict_entries
from models.weights.strip import serialize_checkpoint
from tests.helpers import TESTDATA

CHECKPOINT_PATHS = [
    path for directory in ("trained", "families") for path in sorted((TESTDATA / directory).glob("*.pt"))
]
BACKENDS = pytest.mark.parametrize("backend", ["auto", "torch"])
# those of the reference data; logits reach 20 times a score
PIXEL_TOLERANCE, SCORE_TOLERANCE, LOGIT_TOLERANCE = (
    0.05,
    0.001,
    0.005,
)


@pytest.fixture
def reference_images(testdata):
    return cv2.imread(str(testdata / "checkpoints/input.png"))[None, ..., ::-1].copy()


def load_and_predict(weights, images, backend="auto", min_score=0.0, **config_overrides):
    model = load_model([str(weights)], RuntimeConfig("cpu", backend, 2, **config_overrides))
    return model.config, model.open_sessions(1)[0](images, min_score)


def save_edited_checkpoint(path, edit):
    """Save a copy of the checkpoint at `path`, after calling `edit` on its model's state."""
    checkpoint = Checkpoint(path.read_bytes())
    root = get_dict_entries(checkpoint.root)
    edit((root.get("ema") or root["model"]).state)
    with open("edited.pt", "wb") as file:
        file.write(serialize_checkpoint(checkpoint))
    return "edited.pt"


def get_head_children(model):
    *_, head = get_dict_entries(get_dict_entries(model["_modules"])["model"].state["_modules"]).values()
    return get_dict_entries(head.state["_modules"])


def remove_one_to_many_head(model):
    """Keep only the one-to-one head, as Ultralytics' `fuse` does."""
    children = get_head_children(model)
    children.update({name.removeprefix("one2one_"): None for name in children if name.startswith("one2one_")})


def remove_one_to_one_head(model):
    children = get_head_children(model)
    children.update({name: None for name in children if name.startswith("one2one_")})


def remove_normalization(model):
    model["transforms"].state["transforms"].pop()


def get_task_columns(prediction):
    """Return the values that follow the scores in a reference row, and the tolerance of each."""
    if prediction.keypoints is not None:
        tolerances = np.broadcast_to(
            [PIXEL_TOLERANCE, PIXEL_TOLERANCE, SCORE_TOLERANCE][: prediction.keypoints.shape[2]],
            prediction.keypoints.shape[1:],
        )
        return prediction.keypoints.reshape(-1, tolerances.size), tolerances.ravel()
    if prediction.angles is not None:
        return prediction.angles[:, None], [SCORE_TOLERANCE]
    if prediction.coefficients is not None:
        return prediction.coefficients, [LOGIT_TOLERANCE] * prediction.coefficients.shape[1]
    return prediction.boxes[:, :0], []


def assert_top_rows_match(prediction, boxes, scores, classes, extras):
    """Assert that each top reference row is among the rows of `prediction`, in any order, since near ties may swap."""
    values, tolerances = get_task_columns(prediction)
    actual = np.column_stack([prediction.boxes, prediction.scores.max(1), prediction.scores.argmax(1), values])
    expected = np.column_stack([boxes, scores, classes, extras])[np.argsort(-scores)[:50]]
    expected = expected[expected[:, 4] > 0.0011]  # one-to-one heads give no rows below 0.001
    assert len(expected)
    assert (
        (np.abs(expected[:, None] - actual) <= [*[PIXEL_TOLERANCE] * 4, SCORE_TOLERANCE, 0, *tolerances])
        .all(2)
        .any(1)
        .all()
    )


@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize("path", CHECKPOINT_PATHS or [None], ids=lambda path: path and path.stem)
def test_every_file_reproduces_its_output(reference_images, path, backend):
    expected = np.load(path.with_suffix(".npz"))
    output = expected["output"][0]
    if output.ndim == 1:
        config, (prediction,) = load_and_predict(
            save_edited_checkpoint(path, remove_normalization), reference_images, backend
        )
        assert config.task == "classify" and prediction.boxes.tolist() == [[96, 64, 192, 128]]
        np.testing.assert_allclose(prediction.scores[0], output, atol=SCORE_TOLERANCE)
        return
    config, (prediction,) = load_and_predict(path, reference_images, backend)
    if not config.needs_nms and "nms_free" in expected:
        config, (prediction,) = load_and_predict(
            save_edited_checkpoint(path, remove_one_to_one_head), reference_images, backend
        )
    if not config.needs_nms:  # RT-DETR's boxes are fractions of the input
        assert_top_rows_match(
            prediction, output[:, :4] * [192, 128, 192, 128], output[:, 4], output[:, 5], output[:, 6:]
        )
        return
    table = output if len(output) == len(prediction.boxes) else np.insert(output.T, 4, 1, axis=1)
    extras, tolerances = get_task_columns(prediction)
    rows = np.column_stack([prediction.boxes, prediction.objectness, prediction.scores, extras])
    assert rows.shape == table.shape
    assert (
        np.abs(rows - table) <= [*[PIXEL_TOLERANCE] * 4, *[SCORE_TOLERANCE] * (1 + config.class_count), *tolerances]
    ).all()
    assert (config.task == "segment") == ("protos" in expected)
    if "protos" in expected:
        np.testing.assert_allclose(prediction.prototypes, expected["protos"][0], atol=SCORE_TOLERANCE)


@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize(
    "path",
    [candidate for candidate in CHECKPOINT_PATHS if "nms_free" in np.load(candidate.with_suffix(".npz"))] or [None],
    ids=lambda candidate: candidate and candidate.stem,
)
def test_every_one_to_one_head_reproduces_its_output(reference_images, path, backend):
    expected = np.load(path.with_suffix(".npz"))["nms_free"][0]
    config, (prediction,) = load_and_predict(
        save_edited_checkpoint(path, remove_one_to_many_head), reference_images, backend
    )
    boxes = expected[:, :4]
    if config.task != "obb":  # corners
        boxes = np.column_stack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    assert not config.needs_nms
    assert_top_rows_match(prediction, boxes, expected[:, 4], expected[:, 5], expected[:, 6:])
