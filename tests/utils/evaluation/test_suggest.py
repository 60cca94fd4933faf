import json
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import detect
import val
from models.prediction import Prediction
from tests import checkpoints
from tests.helpers import make_scene, write_image
from utils.cli.parser import OptionParser
from utils.config.options import Options
from utils.core import log
from utils.engine.engine import Engine
from utils.engine.result import Result
from utils.evaluation.ground_truth import GroundTruth
from utils.evaluation.text_tables import log_table
from utils.evaluation.threshold_search import get_initial_params, params_to_flags, suggest_thresholds
from utils.evaluation.threshold_trials import NmsEvaluator, NmsParams
from utils.postprocess.views import View
from utils.preprocess.letterbox import Letterbox
from utils.sources.frame import Frame, InputItem

RED, DULL_RED, DULL_BLUE = (0, 0, 255), (0, 0, 185), (185, 0, 0)  # the dull ones score about 0.6


def run_suggest(images, capsys, *arguments):
    """`images` is a list of squares for each, as (left, top, color, its labeled class or None)."""
    for number, squares in enumerate(images):
        write_image(f"images/{number:03}.png", make_scene(*(square[:3] for square in squares)))
        lines = [
            f"{row[3]} {(row[0] + 16) / 128} {(row[1] + 16) / 128} 0.25 0.25\n" for row in squares if row[3] is not None
        ]
        Path(f"images/{number:03}.txt").write_text("".join(lines))
    assert val.main([*map(str, arguments), "--source", "images", "--suggest"]) == 0
    return json.loads(Path("runs/val/exp/results.json").read_text())["suggestions"][0], capsys.readouterr().out


def test_suggested_flags_reproduce_the_reported_f1(capsys):
    weights = checkpoints.save_checkpoint(
        {"model": checkpoints.build_square_detector(["it's $red", "green", "sky blue"])}, "odd.pt"
    )
    model = ["--weights", weights, "--imgsz", "128", "--device", "cpu"]
    images = [[(20, 20, RED, 0), (84, 20, DULL_RED, None), (20, 84, DULL_BLUE, 2)]] * 20
    suggestion, stdout = run_suggest(images, capsys, *model)
    assert suggestion["f1_before"] == pytest.approx(80) and suggestion["f1_held_out"] == 100
    (line,) = [line for line in stdout.splitlines() if line.startswith("  --conf-thres")]
    assert "--per-class-conf" in line and shlex.split(line) == suggestion["flags"]
    assert detect.main([*map(str, model), "--source", "images", "--nosave", *suggestion["flags"]]) == 0
    assert "Found 20 it's $red, 20 sky blue\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("has_rider", "expected"), [(True, ["--nms-groups", "red,green"]), (False, ["--agnostic-nms"])]
)
def test_confused_classes_get_joint_nms(square_weights, has_rider, expected):
    """Each red object is also detected as green. With `has_rider`, a true blue object has the same box."""
    options = Options(square_weights, imgsz=128, device="cpu")
    engine = Engine(detect.load_model(options), options)
    evaluator, size, count = NmsEvaluator(engine, options, np.arange(3), 0.05), (128, 128), 2 + has_rider
    view = View((0, 0, *size), Letterbox(size, size, size))
    for number in range(20):
        score = 0.5 + 0.4 * (number % 2)  # so that no threshold separates the false positives
        scores = np.diag([score, score - 0.02, score - 0.04]).astype(np.float32)[:count]
        prediction = Prediction.without_objectness(np.full((count, 4), 40, np.float32), scores)
        result = Result(Frame(InputItem(f"{number:02}", "image"), None), None, views=[view], predictions=[prediction])
        classes = np.array([0, 2][: count - 1])
        evaluator.add_result(
            result, GroundTruth(np.tile([20.0, 20, 60, 60], (count - 1, 1)), classes, classes < 0, classes)
        )
    suggestion = suggest_thresholds("", evaluator, get_initial_params(options, engine.model.config, engine.names))
    assert suggestion.flags[4:] == expected and suggestion.f1_held_out == 100


@pytest.mark.parametrize("count", [9, 30])
def test_random_labels_produce_no_suggested_flags(model_arguments, capsys, count):
    rng = np.random.default_rng(0)
    colors = rng.integers(180, 200, (count, 2)).tolist()
    labels = rng.choice([0, 0, None], (count, 2))
    images = [[(20 + 64 * n, 20, (0, 0, x[n]), y[n]) for n in range(2)] for x, y in zip(colors, labels, strict=True)]
    suggestion, stdout = run_suggest(images, capsys, *model_arguments)
    assert suggestion["flags"] == [] and "no gain" in stdout.lower() and "--conf-thres" not in stdout


@pytest.mark.posix
def test_class_names_round_trip_through_shell_quoting(square_weights):
    names = ["a,b", "-x", "7", "0", " pad", "it's", 'say "$HOME"', "a=b", "twin", "twin", "new\nline", "車", "*", ""]
    ids = tuple(range(len(names)))
    nms_params = NmsParams(0.3, tuple((class_id, 0.5) for class_id in ids), 0.6, False, (ids[:5], ids[5:]))
    script = f"printf '%s\\0' {shlex.join(params_to_flags(nms_params, names))}"
    arguments = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.split("\0")[:-1]
    model_config = detect.load_model(Options(square_weights)).config
    assert get_initial_params(Options(**OptionParser("").parse_options(arguments)), model_config, names) == nms_params


def test_a_table_of_any_size_fits_and_keeps_its_cells(capsys):
    with log.log_to_console():
        log_table(["class", *(f"AP50 {n}" for n in range(30))], [[name, *range(30)] for name in ("長" * 90, "x" * 200)])
    lines = capsys.readouterr().out.splitlines()
    assert max(len(line) + line.count("長") for line in lines) == 100
    assert [cell for line in lines if line.startswith("x") for cell in line.split()[1:]] == list(map(str, range(30)))
