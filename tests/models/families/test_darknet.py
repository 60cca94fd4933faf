"""Darknet files: agreement with OpenCV 4, sidecar files and invalid cfgs."""

import json
import random
import re
import struct
from pathlib import Path

import numpy as np
import pytest

from detect import Detector
from models.api import ModelError, RuntimeConfig, load_model, load_model_cached
from models.families.darknet.cfg import parse_cfg
from models.families.darknet.layers import NetworkBuilder
from models.families.darknet.model import DarknetNetwork
from models.families.yolo.model import YoloModel
from tests.helpers import assert_usage_error, predict_rows, run_cli, write_image
from tests.models.families.darknet_reference import (
    GENERATED_CFGS,
    OFFICIAL_CFG_NAMES,
    REFERENCE_PATH,
    SMALL_CFG,
    make_random_image,
    make_random_weights,
)

CPU_CONFIG = RuntimeConfig(device="cpu")


def write_darknet_files(cfg_text=SMALL_CFG, stem="model"):
    Path(f"{stem}.cfg").write_text(cfg_text)
    Path(f"{stem}.weights").write_bytes(make_random_weights(cfg_text))
    return f"{stem}.weights"


def compute_rows(weights, runtime_config=CPU_CONFIG):
    rows = predict_rows(load_model([weights], runtime_config), make_random_image()[None])[0]
    return rows[rows[:, 4] > 0]  # without disabled anchors


def assert_matches_opencv(cfg_name, cfg_text, backend):
    reference = json.loads(REFERENCE_PATH.read_text())[cfg_name]
    actual = compute_rows(write_darknet_files(cfg_text), CPU_CONFIG._replace(backend=backend))
    actual[:, 5:] *= actual[:, 4:5]
    assert len(actual) == reference["row_count"]
    for expected in reference["rows"]:
        assert np.isclose(actual[:, : len(expected)], expected, rtol=3e-4, atol=1e-4).all(1).any(), expected


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("cfg_name", GENERATED_CFGS)
def test_every_layer_type_matches_opencv(cfg_name, backend):
    assert_matches_opencv(cfg_name, GENERATED_CFGS[cfg_name], backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("cfg_name", OFFICIAL_CFG_NAMES)
def test_official_cfgs_match_opencv(testdata, cfg_name, backend):
    assert_matches_opencv(cfg_name, (testdata / f"formats/{cfg_name}.cfg").read_text(), backend)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encoding_line_endings_and_comments_do_not_change_results(encoding):
    weights = write_darknet_files()
    expected = compute_rows(weights)
    text = SMALL_CFG.replace("=", " =\t").replace(",", ", ").replace("\n", "  # größe=1\r\n; note\r\n\r\n")
    Path("model.cfg").write_bytes(text.encode(encoding))
    Path("model.names").write_bytes("fire truck \r\n猫\r\n\r\n".encode(encoding))
    assert np.array_equal(compute_rows(weights), expected)
    assert load_model([weights], CPU_CONFIG).config.class_names == ["fire truck", "猫"]


def test_version_0_1_header_has_a_32_bit_image_count():
    weights = Path(write_darknet_files())
    expected = compute_rows(weights.name)
    weights.write_bytes(struct.pack("<4i", 0, 1, 0, 0) + weights.read_bytes()[20:])
    assert np.array_equal(compute_rows(weights.name), expected)


def test_training_checkpoint_uses_its_cfg_and_the_only_matching_names_file():
    Path(write_darknet_files()).rename("model_best.weights")
    Path("obj.names").write_text("cat\ndog\n")
    Path("other.names").write_text("a\nb\nc\n")
    assert load_model(["model_best.weights"], CPU_CONFIG).config.class_names == ["cat", "dog"]
    Path("other.names").write_text("a\nb\n")
    assert load_model(["model_best.weights"], CPU_CONFIG).config.class_names is None


def test_edited_sidecars_invalidate_the_caches():
    weights, images = write_darknet_files(), make_random_image()[None]
    original = predict_rows(load_model_cached([weights], CPU_CONFIG), images)[0]
    Path("model.cfg").write_text(SMALL_CFG.replace("mish", "leaky"))
    assert not np.allclose(predict_rows(load_model_cached([weights], CPU_CONFIG), images)[0], original)
    Path("obj.names").write_text("cat\ndog\n")
    assert load_model_cached([weights], CPU_CONFIG).config.class_names == ["cat", "dog"]


def test_input_size_and_resize_mode_come_from_the_cfg():
    config = load_model([write_darknet_files()], CPU_CONFIG).config
    assert (config.input_size, config.resize_mode, config.stride) == ((96, 160), "stretch", 16)
    weights = write_darknet_files(SMALL_CFG.replace("[net]", "[net]\nletter_box=1"))
    assert load_model([weights], CPU_CONFIG).config.resize_mode == "letterbox"


def test_augment_and_visualize():
    weights, image_path = write_darknet_files(), write_image("a.png", make_random_image())
    box_counts = [
        len(Detector(weights, device="cpu", conf_thres=0.1, augment=augment)(image_path)) for augment in (False, True)
    ]
    assert 0 < box_counts[0] != box_counts[1]
    run_cli("--weights", weights, "--source", image_path, "--device", "cpu", "--visualize")
    assert np.load("runs/detect/exp/a/stage0_convolutional_features.npy").shape == (8, 48, 80)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("filters=8", "filters=many", "model.cfg line 5, [convolutional]: filters must be from 1 to 1,048,576"),
        ("filters=8", "filters=8.5", "filters must be an integer"),
        ("filters=8", "filters 8", "line 7: expected [section], or key=value"),
        ("filters=8", "filters=8\nxnor=1", "xnor must be 0, got '1'"),
        ("mish", "selu", "activation must be one of"),
        ("[dropout]", "[reorg]", "[reorg]: unsupported layer"),
        ("layers=-3", "layers=-1", "the input is a [yolo] layer"),
        ("layers=-3", "layers=40", "layers must be from -18 to 17"),
        ("layers=-1,2", "layers=-1,0", "equal strides, got [8, 2]"),
        ("classes=2", "classes=3", "need a preceding [convolutional] with filters=16"),
        ("mask=1,2", "mask=1,3", "mask must be from 0 to 2"),
        ("pad=1", "pad=0", "expected pad=1"),
        ("batch_normalize=1", "", "the file is truncated, or belongs to another cfg"),
        ("[net]", "[maxpool]", "does not start with a [net] section"),
        ("[dropout]", "[dropout]\n" * 5000, "more than the limit of 5,000"),
        ("[net]", "[net]" + "\n" * (1 << 20), "larger than the limit of 1 MB"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_cfg_error_names_the_cause(old, new, expected):
    weights = write_darknet_files()
    Path("model.cfg").write_text(SMALL_CFG.replace(old, new, 1))
    with pytest.raises(ModelError, match=f"^model.weights: .*{re.escape(expected)}"):
        load_model([weights], CPU_CONFIG)


def test_missing_or_mismatched_files_are_usage_errors():
    weights = write_darknet_files()
    assert "--update needs a YOLO .pt file" in assert_usage_error("--weights", weights, "--update")
    assert "pass the .weights file" in assert_usage_error("--weights", "model.cfg")
    Path("model.names").write_text("cat\n")
    assert "model.names has 1 class names, and the cfg has classes=2" in assert_usage_error("--weights", weights)
    Path("model.cfg").unlink()
    assert "put it beside them as model.cfg" in assert_usage_error("--weights", weights)


def mutate_cfg(generator):
    lines = SMALL_CFG.splitlines()
    values = ["", "0", "-1", "1", "2", "3", "4", "-4", "16", "1,2", ",", "nan", "inf", "1e9", "9" * 400, "\0", "relu"]
    for _ in range(generator.randint(1, 3)):
        index = generator.randrange(len(lines))
        key = generator.choice([lines[index].partition("=")[0], "stride", "size", "padding", "dilation", "groups"])
        replacements = [[], [generator.choice(lines)], [f"{key}={generator.choice(values)}", lines[index]]]
        lines[index : index + 1] = generator.choice([*replacements, [generator.randbytes(4).decode("latin-1")]])
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_cfg_is_rejected_or_runs(seed):
    """No mutation raises anything but ModelError, and an accepted network has the grids that its strides imply."""
    generator, accepted_count = random.Random(seed), 0
    for _ in range(150):
        try:
            sections = parse_cfg(mutate_cfg(generator), "model.cfg")
            builder = NetworkBuilder(sections[1:], 3)
            float_count = sum(convolution.float_count for convolution in builder.convolutions.values())
            network = DarknetNetwork(sections, bytes(16 + 4 * float_count))
        except ModelError:
            continue
        accepted_count += 1
        model = YoloModel(Path("model.weights"), "", network, CPU_CONFIG._replace(backend="torch"))
        side = 2 * network.config.stride
        (rows,) = predict_rows(model, np.zeros((1, side, side, 3), np.uint8))
        assert (rows[:, 4] > 0).sum() == sum(
            len(level.anchors) * (side // level.stride) ** 2 for level in builder.levels
        )
    assert 10 < accepted_count < 140
