"""`--config`, with YAML files and with a run's run.json."""

import json
import shutil
from pathlib import Path

import pytest

from detect import Options, UsageError, run
from tests import checkpoints
from tests.helpers import ROOT, TWO_SQUARES, assert_usage_error, read_output_files, read_records, run_cli, write_image
from tests.samples import OPTION_SAMPLES
from utils.cli.config_file import merge_config_file
from utils.cli.parser import OptionParser
from utils.config.options import format_flag


def read_config(text):
    Path("job.yaml").write_text(text, "utf-8")
    return Options(**merge_config_file({"config": "job.yaml"}))


def parse_flags(flags):
    return Options(**OptionParser("").parse_options(flags))


def test_flags_take_precedence(run_detect_cli):
    write_image("in/a.png", TWO_SQUARES)
    Path("job.yaml").write_text("source: in\nsave-json: true\nsave_txt: false\nclasses: [red]\nname: 007\n")
    run_detect_cli("--config", "job.yaml")
    run_detect_cli("--classes", "blue", "--config", "job.yaml", "--name", "other")
    assert [read_records(f"runs/detect/{name}")[0]["counts"] for name in ("007", "other")] == [{"red": 1}, {"blue": 1}]
    assert not Path("runs/detect/007/labels").exists()


@pytest.mark.parametrize("name", sorted(OPTION_SAMPLES.keys() - {"calibrate"}))
def test_every_option_equals_its_flag(name):
    for sample in OPTION_SAMPLES[name].values:
        values = sample.format(task="detect", source="in", url="hook.txt").split()
        expected = parse_flags([format_flag(name), *values])
        yaml_value = json.dumps(values if len(values) > 1 else values[0] if values else True)
        assert read_config(f"{format_flag(name)[2:]}: {yaml_value}") == expected
        if values and name != "weights":
            assert read_config(f"{name}: {' '.join(values)}") == expected


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("# empty", []),
        ("--img-size: [480, 640]\nConf Thres: .4", ["--imgsz", "480", "640", "--conf-thres", "0.4"]),
        ("classes:\nconf-thres: null\nblur: off\nray: no\ntrack: 0", []),
        ("classes: traffic light", ["--classes", "traffic light"]),
        ("weights: model 2 final.pt", ["--weights", "model 2 final.pt"]),
        ("start: 1:30\ndevice: [0, 1]", ["--start", "90", "--device", "0,1"]),
        ("roi: [0, 0, 0.5, 1]", ["--roi", "0,0,0.5,1"]),
        ("roi: 0, 0, 0.5, 1", ["--roi", "0,0,0.5,1"]),
        ("roi: 0 0 0.5 1", ["--roi", "0,0,0.5,1"]),
        ("roi:\n  door: [0, 0, 0.5, 1]", ["--roi", "door=0,0,0.5,1"]),
        ("count-line:\n- a: 0,0,1,1\n- b: [0, 1, 1, 0]", ["--count-line", "a=0,0,1,1", "b=0,1,1,0"]),
        ("ground-plane: 0,0,9,0,9,9,0,9 7x30", ["--ground-plane", "0,0,9,0,9,9,0,9", "7x30"]),
        ("ground-plane: 0 0 9 0 9 9 0 9 7x30", ["--ground-plane", "0,0,9,0,9,9,0,9", "7x30"]),
        ("ground-plane: [0, 0, 9, 0, 9, 9, 0, 9, 7, 30]", ["--ground-plane", "0,0,9,0,9,9,0,9", "7x30"]),
        ("ground-plane:\n- '@2': 0,0,9,0,9,9,0,9 7x30", ["--ground-plane", "@2=0,0,9,0,9,9,0,9", "7x30"]),
        ("per-class-conf: {car: 0.5}", ["--per-class-conf", "car=0.5"]),
        ("per-class-conf:\n- car: 0.5", ["--per-class-conf", "car=0.5"]),
        ("per-class-conf: car=0.5, hot dog=0.3", ["--per-class-conf", "car=0.5", "hot dog=0.3"]),
        ("nms-groups: [[car, bus], [cat, dog]]", ["--nms-groups", "car,bus", "cat,dog"]),
    ],
)
def test_yaml_forms(text, flags):
    assert read_config(text) == parse_flags(flags)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("conf-tresh: 0.4", "unknown key 'conf-tresh'; did you mean conf-thres?"),
        ("conf: 0.4", "did you mean conf-thres?"),
        ("save_text: true", "did you mean save-txt?"),
        ("conf-thres: 40", "--conf-thres: expected a number from 0 to 1, got 40"),
        ("per-class-conf: car=0,5", "got 0,5"),
        ("save-txt: maybe", "expected true or false"),
        ("blur:", "expected true or false"),
        ("source: [a, b]", "expected one value"),
        ("classes: {a: b}", "expected a list"),
        ("roi: 0,0,1,1\nroi: 0,0,9,9", "line 2: duplicate key 'roi'"),
        ("img: 320\nimgsz: 640", "both set --imgsz"),
        ("--conf-thres 0.4", "expected a YAML map"),
        ("format: 2\noptions: {}", "not a valid run.json"),
    ],
)
def test_errors_name_the_file_and_the_cause(text, expected_message):
    with pytest.raises(UsageError, match=r"^job\.yaml: ") as error:
        read_config(text)
    assert expected_message in str(error.value)


def test_missing_file_is_a_usage_error():
    assert "missing.yaml: No such file" in assert_usage_error("--config", "missing.yaml")


@pytest.mark.parametrize("task", ["detect", "segment", "obb", "classify"])
def test_run_json_reproduces_the_run(task):
    model = checkpoints.build_square_detector() if task == "detect" else checkpoints.build_task_model(task)
    weights = checkpoints.save_checkpoint({"model": model}, "model.pt")
    write_image("in/a.png", TWO_SQUARES)
    options = {} if task == "classify" else {"roi": {"door 🚪": [0, 0, 0.5, 1]}, "per_class_conf": {"red": 0.3}}
    run(weights, "in", imgsz=128, device="cpu", save_json=True, save_txt=True, save_candidates=True, **options)
    run_cli("--config", "runs/detect/exp/run.json", "--device", "cpu")
    assert read_output_files("runs/detect/exp2") == read_output_files()
    run(config="runs/detect/exp", replay="runs/detect/exp")
    run(config="runs/detect/exp3")
    assert read_records("runs/detect/exp3") == read_records("runs/detect/exp4") == read_records()


def test_run_json_of_an_earlier_release(square_weights):
    shutil.copy(square_weights, "best.pt")
    write_image("in/a.png", TWO_SQUARES)
    content = json.loads((ROOT / "tests/formats/1/run.json").read_text())
    content["options"]["event_still"] = 20.0  # as 0.4.0 stored by default
    Path("run.json").write_text(json.dumps(content))
    run(config="run.json", source="in", device="cpu")
    assert read_records()[0]["counts"] == {"red": 1, "blue": 1}


def test_redacted_source_must_be_overridden():
    content = json.loads((ROOT / "tests/formats/1/run.json").read_text())
    content["options"]["source"] = "rtsp://***@127.0.0.1:9/stream"
    Path("run.json").write_text(json.dumps(content))
    with pytest.raises(UsageError, match="also pass --source"):
        merge_config_file({"config": "run.json"})
    assert merge_config_file({"config": "run.json", "source": "in"})["source"] == "in"
