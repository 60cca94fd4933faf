"""disagreements.csv, the per-class figures, and val.py's report.html."""

import csv
from pathlib import Path

import numpy as np
import pytest
from selenium.webdriver.support.select import Select

from tests.browsers import PHONE_VIEWPORT
from tests.helpers import TWO_SQUARES, write_image
from tests.utils.evaluation.test_val import run_validation
from utils.evaluation.ground_truth import GroundTruth, to_object_array
from utils.evaluation.label_audit import find_disagreements
from utils.postprocess.detections import Detections

RED_LABEL, BLUE_LABEL = "0 0.28125 0.40625 0.25 0.25\n", "2 0.78125 0.71875 0.25 0.25\n"
LABELS_BY_NAME = {
    "correct": RED_LABEL + BLUE_LABEL,
    "missing": BLUE_LABEL,
    "wrong class": "1" + RED_LABEL[1:] + BLUE_LABEL,
    "badly placed": "0 0.40625 0.40625 0.25 0.25\n" + BLUE_LABEL,
    "duplicate": RED_LABEL + "0 0.29 0.41 0.25 0.25\n" + BLUE_LABEL,
}
BOX, NEARBY_BOX = (0, 0, 100, 100), (10, 0, 110, 100)


@pytest.fixture
def audit_arguments(model_arguments):
    Path("set/labels").mkdir(parents=True)
    for name, labels in LABELS_BY_NAME.items():
        write_image(f"set/images/{name}.png", TWO_SQUARES)
        Path(f"set/labels/{name}.txt").write_text(labels)
    return [*model_arguments, "--source", "set/images"]


def test_each_label_error_gets_one_row_with_its_kind(audit_arguments):
    run_validation(*audit_arguments)
    rows = list(csv.DictReader(Path("runs/val/exp/disagreements.csv").read_text().splitlines()))
    assert sorted(row["kind"] for row in rows) == sorted(LABELS_BY_NAME.keys() - {"correct"})
    assert all(Path(row["source"]).stem == row["kind"] and row["predicted_class"] == "red" for row in rows)
    assert all(row["model"].endswith("finder.pt") for row in rows)
    label_classes = {row["kind"]: row["label_class"] for row in rows}
    assert (label_classes["missing"], label_classes["wrong class"]) == ("", "green")


@pytest.mark.parametrize(
    ("labels", "predictions", "expected"),
    [
        pytest.param([], [], [], id="empty image"),
        pytest.param([], [(BOX, 0, 0.9), (NEARBY_BOX, 0, 0.8), (BOX, 1, 0.7)], [("missing", 0.9)], id="one object"),
        pytest.param([(BOX, 0, False)], [], [], id="undetected object"),
        pytest.param([((0, 0, 500, 500), 0, True)], [(BOX, 0, 0.9)], [], id="inside a crowd"),
        pytest.param([(BOX, 0, False)], [(BOX, 0, 0.9), (BOX, 1, 0.6)], [], id="second class"),
        pytest.param(
            [(BOX, 0, False), (NEARBY_BOX, 0, False)], [(BOX, 0, 0.9), (NEARBY_BOX, 0, 0.85)], [], id="two objects"
        ),
        pytest.param(
            [(BOX, 1, False)],
            [(BOX, 0, 0.69), (BOX, 1, 0.2), ((200, 0, 300, 100), 0, 0.8)],
            [("missing", 0.8), ("wrong class", 0.7)],
            id="descending certainty",
        ),
    ],
)
def test_find_disagreements(labels, predictions, expected):
    def split_columns(rows, last_dtype):
        boxes, class_ids, values = ([row[column] for row in rows] for column in range(3))
        return np.array(boxes, float).reshape(-1, 4), np.array(class_ids, int), np.array(values, last_dtype)

    ground_truth = GroundTruth(*split_columns(labels, bool), to_object_array([None] * len(labels)))
    boxes, class_ids, confidences = split_columns(predictions, float)
    detections = Detections(xyxy=boxes, confidence=confidences, class_id=class_ids, class_names=["a", "b"])
    rows = find_disagreements("image.png", ground_truth, detections)
    assert [(row.kind, round(row.certainty, 2)) for row in rows] == expected


def test_classes_have_precision_and_recall(audit_arguments):
    (result,), process = run_validation(*audit_arguments)
    figures = {entry["name"]: (entry["precision"], entry["recall"]) for entry in result["classes"]}
    assert figures == {"red": (40, 50), "green": (None, 0), "blue": (100, 100)}
    assert "finder.pt: precision (P) and recall (R)" in process.stdout and "decide by" not in process.stdout
    assert not Path("runs/val/exp/thumbnails").exists()


def test_agnostic_comparison_names_the_deciding_figure_and_shares_thumbnails(audit_arguments):
    _, process = run_validation(*audit_arguments, "--versus", "agnostic-nms", "--save-report")
    assert "decide by best F1" in process.stdout
    assert "2 finder.pt agnostic-nms" in Path("runs/val/exp/2-report.html").read_text()
    assert len(list(Path("runs/val/exp/thumbnails").glob("*.jpg"))) == len(LABELS_BY_NAME)


def test_report_filters_misses_false_positives_and_confusion_cells(audit_arguments, browser):
    def select_filter(text):
        Select(browser.find_element("#show")).select_by_visible_text(text)
        return sorted(Path(name).stem for name in browser.get_texts(".card .name"))

    run_validation(*audit_arguments, "--save-report")
    browser.driver.get(Path("runs/val/exp/report.html").absolute().as_uri())
    assert browser.get_text("#counts").startswith("3 misses and 3 false positives")
    assert "finder.pt" in browser.get_text("#about")
    assert select_filter("Misses") == ["badly placed", "duplicate", "wrong class"]
    assert select_filter("False positives") == ["badly placed", "missing", "wrong class"]
    assert select_filter("green → red: 1") == ["wrong class"]
    browser.click_element(".card")
    browser.driver.refresh()
    browser.find_element("#viewer .tag")
    assert [text.split()[0] for text in browser.get_texts("#viewer .tag")] == ["green", "red"]
    assert browser.get_texts(".card .caption") == ["Labels: 1 of 2 (1 green)", "Predictions: 1 of 2 (1 red)"]
    browser.set_viewport(*PHONE_VIEWPORT)
    assert not browser.has_horizontal_overflow()
