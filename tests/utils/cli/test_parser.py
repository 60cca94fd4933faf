"""Flag abbreviations, usage errors and the help text."""

import re
from pathlib import Path

import pytest

from tests.helpers import assert_usage_error, run_cli, write_image
from utils.cli.parser import OptionParser
from utils.config.options import RESUME_MUTABLE_OPTIONS, Options, format_flag


def test_upstream_abbreviations_are_accepted():
    upstream = (
        "weights source data imgsz conf-thres iou-thres max-det device view-img save-txt save-format save-csv "
        "save-conf save-crop nosave classes agnostic-nms augment visualize update project name exist-ok "
        "line-thickness hide-labels hide-conf half dnn vid-stride"
    )
    flags, parser = [*upstream.split(), "help"], OptionParser("")
    for name in flags[:-1]:
        values = [] if parser._option_string_actions[f"--{name}"].nargs == 0 else ["1"]
        for prefix in (name[:length] for length in range(1, len(name) + 1)):
            if sum(other.startswith(prefix) for other in flags) == 1:
                assert list(parser.parse_options([f"--{prefix}", *values])) == [name.replace("-", "_")]
    assert parser.parse_options(["--img-size", "320", "--conf=0.4"]) == {"imgsz": ["320"], "conf_thres": "0.4"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--conf-thres 1.5", "--conf-thres: expected a number from 0 to 1, got 1.5"),
        ("--iou nan", "--iou-thres: expected a number from 0 to 1, got nan"),
        ("--imgsz 1 2 3", "--imgsz"),
        ("--imgsz 100000", "16,384"),
        ("--vid-stride 0", "--vid-stride"),
        ("--imgsz 640x480", "a height and a width, such as 480 640"),
        ("--frobnicate", "unrecognized"),
        ("--save_txt", "did you mean --save-txt?"),
        ("--source . ..", "--source takes one file, directory or quoted pattern"),
        ("--source nowhere", "nowhere: no such file"),
        ("--source *.gif", "nothing matches"),
        ("--source empty", "no images or videos"),
        ("--weights nowhere.pt", "nowhere.pt: no such weights file"),
        ("--classes gren", 'did you mean "green"'),
        ("--classes 3", "0 to 2"),
        ("--nms-groups red", "two or more"),
        ("--nms-groups red,green green,blue", '"green" is in two groups'),
        ("--per-class-conf red", "CLASS=THRESHOLD"),
        ("--device 63", "--device 63: torch finds"),
        ("--device gpu", "expected cpu"),
        ("--data nowhere.yaml", "nowhere.yaml"),
        ("--font a.png", "not a TrueType"),
        ("--roi 1,2,3", "--roi"),
        ("--decoder-layers 2", "DETR"),
        ("--project a.png/x", "cannot create"),
    ],
)
def test_usage_error_is_one_line_and_creates_no_run_directory(model_arguments, arguments, message):
    Path("empty").mkdir()
    assert message in assert_usage_error(*model_arguments, "--source", write_image("a.png"), *arguments.split())


def test_help_opens_with_examples_and_lists_each_option_once():
    text = run_cli("--help").stdout
    assert text.index("examples:") < text.index("most used:") < text.index("\n  --weights") < text.index("\n  --update")
    assert [
        name for name in vars(Options()) if len(re.findall(rf"^  {format_flag(name)}[ ,\n]", text, re.M)) != 1
    ] == []


def test_the_options_that_may_change_on_resume_all_exist():
    assert set(RESUME_MUTABLE_OPTIONS.split()) <= set(vars(Options()))
