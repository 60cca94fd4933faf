"""What a second run does with edited files, replaced inputs, and a killed run's files."""

import csv
import json
import logging
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from detect import UsageError
from tests.helpers import (
    ONE_SQUARE,
    TWO_SQUARES,
    build_command,
    make_scene,
    read_output_files,
    read_records,
    start_process,
    write_image,
    write_video,
)
from tests.utils.sinks.test_dataset import BOTH_FORMATS, DATASET, load_dataset
from tests.utils.sinks.test_metadata import encode_test_image
from utils.sinks.dataset.annotations import convert_to_coco, convert_to_yolo

RUN = Path("runs/detect/exp")
RED_BOX, BLUE_BOX = [0, 20, 36, 52, 68], [2, 84, 76, 116, 108]


def read_backups():
    return {name: data for directory in RUN.glob("backup_*") for name, data in read_output_files(directory).items()}


def edit_json(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document, indent=1))


def simulate_kill():
    """Leave only the header of the journal, as if the run had died before recording a result."""
    journal = RUN / ".journal.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])


def test_edited_and_foreign_files_move_to_backup_that_summary_names(run_in_process, caplog):
    write_image("in/a.png", TWO_SQUARES), write_image("in/b.png")
    options = {"source": "in", "save_txt": True, "save_csv": True, "save_coco": True, "exist_ok": True}
    run_in_process(**options), run_in_process(**options)
    assert read_backups() == {}
    table = (RUN / "predictions.csv").read_bytes().splitlines(keepends=True)
    edits = {"labels/a.txt": b"1 .5 .5 .1 .1\n", "labels/c.txt": b"mine\n", "predictions.csv": b"".join(table[:-1])}
    for path, data in edits.items():
        (RUN / path).write_bytes(data)
    write_image("in/c.png", make_scene())
    with caplog.at_level(logging.INFO, "lookonce"):
        run_in_process(**options)
    assert read_backups() == edits and all(path in caplog.text for path in edits)
    assert (RUN / "predictions.csv").read_bytes() == b"".join(table)


def test_directory_without_manifest_keeps_differing_files(run_in_process):
    options = {
        "source": write_image("in/a.png", TWO_SQUARES).parent,
        "save_txt": True,
        "save_coco": True,
        "save_json": True,
    }
    write_image("in/b.png"), run_in_process(**options, nosave=True)
    (RUN / ".journal.manifest").unlink()
    label = (RUN / "labels/a.txt").read_bytes()
    run_in_process(**options, nosave=True, exist_ok=True, classes="red")
    assert read_backups() == {"labels/a.txt": label}


@pytest.mark.parametrize("source", ["in", "in/d.png"])
def test_second_batch_keeps_edits_to_dataset(run_in_process, source):
    write_image("in/a.png", TWO_SQUARES), write_image("in/b.png", TWO_SQUARES), write_image("in/c.png")
    run_in_process(source="in", **BOTH_FORMATS)
    (DATASET / "labels/a.txt").write_text("1 0.5 0.5 0.25 0.25\r\n", "utf-8-sig")
    settings = (DATASET / "data.yaml").read_text().replace("val: images", "val: ../val").replace("red", "rose")
    (DATASET / "data.yaml").write_text(settings)
    (DATASET / "images/c.png").unlink()

    def edit(document):
        document["categories"][0]["name"], document["info"]["author"] = "rose", "me"
        document["annotations"].pop(3)  # the blue square of b.png

    edit_json(DATASET / "annotations.json", edit)
    write_image("in/d.png")
    for _ in range(2):
        run_in_process(source=source, exist_ok=True, **BOTH_FORMATS)
        assert (DATASET / "data.yaml").read_text() == settings and read_backups() == {}
        assert json.loads((DATASET / "annotations.json").read_text())["info"]["author"] == "me"
        assert (DATASET / "labels/a.txt").read_bytes().endswith(b"0.25\r\n")
    (DATASET / "labels/a.txt").write_text("1 0.5 0.5 0.25 0.25\n")  # supervision reads no BOM
    assert load_dataset() == {"a.png": [[1, 48, 48, 80, 80]], "b.png": [RED_BOX], "d.png": [RED_BOX]}
    assert sorted(read_output_files(DATASET / "labels")) == ["a.txt", "b.txt", "d.txt"]


def test_unedited_images_of_edited_dataset_get_new_labels(run_in_process):
    write_image("in/a.png", TWO_SQUARES), write_image("in/b.png", TWO_SQUARES)
    run_in_process(source="in", **BOTH_FORMATS)

    def renumber_and_edit(document):
        for category in document["categories"]:
            category["id"] += 10
        for annotation in document["annotations"]:
            annotation["category_id"] += 10
        document["annotations"].pop(1)

    edit_json(DATASET / "annotations/instances_default.json", renumber_and_edit)
    run_in_process(source="in", exist_ok=True, classes="blue", **BOTH_FORMATS)
    assert load_dataset() == {"a.png": [RED_BOX], "b.png": [BLUE_BOX]}


def test_dataset_without_manifest_keeps_only_labels_that_differ_from_its_journal(run_in_process):
    write_image("in/a.png", TWO_SQUARES), write_image("in/b.png", TWO_SQUARES)
    run_in_process(source="in", **BOTH_FORMATS)
    (RUN / ".journal.manifest").unlink()
    (DATASET / "labels/a.txt").write_text("1 0.5 0.5 0.25 0.25\n")
    run_in_process(source="in", exist_ok=True, classes="blue", **BOTH_FORMATS)
    assert load_dataset() == {"a.png": [[1, 48, 48, 80, 80]], "b.png": [BLUE_BOX]}


@pytest.mark.parametrize(
    ("task", "keypoint_shape", "label"),
    [
        ("detect", None, "1 0.5 0.25 0.2 0.1\n0 0.1 0.1 0.2 0.2\n"),
        ("segment", None, "1 0.1 0.1 0.5 0.1 0.5 0.8\n"),
        ("pose", (2, 3), "0 0.5 0.5 0.2 0.4 0.45 0.4 2 0 0 0\n"),
    ],
)
def test_label_survives_conversion_to_coco_and_back(task, keypoint_shape, label):
    image = {"width": 200, "height": 100}
    annotations = convert_to_coco(label, image, [1, 3], keypoint_shape)
    assert convert_to_yolo(annotations, image, {1: 0, 3: 1}, task, keypoint_shape) == label


def test_images_that_moved_to_subset_are_not_written_again(run_in_process):
    write_image("in/a.png", TWO_SQUARES), write_image("in/b.png")
    run_in_process(source="in", **BOTH_FORMATS)
    for path in ("images/a.png", "labels/a.txt"):
        os.renames(DATASET / path, DATASET / path.replace("/", "/val/"))
    run_in_process(source="in", exist_ok=True, **BOTH_FORMATS)
    assert set(read_output_files(DATASET / "images")) == {"val/a.png", "b.png"}
    assert set(read_output_files(DATASET / "labels")) == {"val/a.txt", "b.txt"}
    images = json.loads((DATASET / "annotations.json").read_text())["images"]
    assert [image["file_name"] for image in images] == ["val/a.png", "b.png"]


def test_reordered_classes_are_rejected(run_in_process):
    run_in_process(source=write_image("a.png"), **BOTH_FORMATS)
    (DATASET / "data.yaml").write_text("names: [blue, green, red]")
    before = read_output_files()
    with pytest.raises(UsageError, match="expected id 2 for class blue, as in the model, got 0"):
        run_in_process(source=write_image("b.png"), exist_ok=True, **BOTH_FORMATS)
    assert read_output_files() == before


def test_edit_is_not_applied_to_different_frame_with_same_name(run_in_process):
    run_in_process(source=write_video("v.mp4", [ONE_SQUARE, TWO_SQUARES, ONE_SQUARE, make_scene()]), **BOTH_FORMATS)
    (DATASET / "labels/v_2.txt").write_text("1 0.5 0.5 0.25 0.25\n")
    run_in_process(source="v.mp4", exist_ok=True, vid_stride=2, **BOTH_FORMATS)
    assert load_dataset()["v_2.jpg"] in ([], [RED_BOX]) and list(read_backups()) == ["dataset/labels/v_2.txt"]


@pytest.mark.parametrize("formats", [("yolo", "coco"), ("coco", "yolo")])
def test_formats_agree_when_each_run_asks_for_one(run_in_process, formats):
    run_in_process(source=write_image("a.png", TWO_SQUARES), save_dataset=formats[0])
    run_in_process(source=write_image("b.png", TWO_SQUARES), save_dataset=formats[1], exist_ok=True)
    assert load_dataset() == {"a.png": [RED_BOX, BLUE_BOX], "b.png": [RED_BOX, BLUE_BOX]}
    run_in_process(source="b.png", save_dataset=formats[0], exist_ok=True, classes="blue")
    assert load_dataset() == {"a.png": [RED_BOX, BLUE_BOX], "b.png": [BLUE_BOX]}


def test_replaced_input_keeps_its_copies_and_rows(run_in_process):
    options = {"source": "card", "save_sorted": True, "save_json": True, "exist_ok": True, **BOTH_FORMATS}
    cards = []
    # The first card comes back, and is then only touched.
    for image in (
        ONE_SQUARE,
        TWO_SQUARES,
        ONE_SQUARE,
        ONE_SQUARE,
    ):
        cards.append(write_image("card/IMG_0001.png", image).read_bytes())
        run_in_process(**options)
    assert read_output_files(RUN / "sorted") == {
        "red/IMG_0001.png": cards[0],
        "red/IMG_0001~2.png": cards[1],
        "blue/IMG_0001~2.png": cards[1],
    }
    assert load_dataset() == {"IMG_0001.png": [RED_BOX], "IMG_0001~2.png": [RED_BOX, BLUE_BOX]}
    assert sorted(len(record["detections"]) for record in read_records()) == [1, 2] and read_backups() == {}


def test_killed_runs_unrecorded_files_are_removed_except_last_copy(run_in_process):
    write_image("in/a.png", TWO_SQUARES)
    original = write_image("in/b.png").read_bytes()
    run_in_process(source="in", save_crop=True, save_sorted=True, nosave=True)
    simulate_kill()
    os.remove("in/b.png")
    run_in_process(source="in", save_sorted=True, nosave=True, classes="green", exist_ok=True)
    assert list(read_output_files(RUN / "sorted")) == ["empty/a.png"] and read_output_files(RUN / "crops") == {}
    assert read_backups() == {"sorted/red/b.png": original}


def test_blur_rejects_foreign_image_after_run_that_saved_none(run_in_process):
    write_image(RUN / "other.jpg")
    run_in_process(source=write_image("a.png"), nosave=True, save_txt=True, exist_ok=True)
    with pytest.raises(UsageError, match=r"such as other\.jpg"):
        run_in_process(source="a.png", blur=True, exist_ok=True)


def test_blur_removes_partial_files_and_earlier_report(run_in_process):
    run_in_process(source=write_image("a.png"), nosave=True, save_report=True)
    shutil.rmtree(RUN / "thumbnails")
    partial = RUN / ".lookonce-0123456789ab-0.part"
    partial.write_bytes(b"unblurred video")
    run_in_process(source=write_image("b.png"), blur=True, exist_ok=True)
    assert not partial.exists() and not (RUN / "report.html").exists()
    assert b'report.html":' not in (RUN / ".journal.jsonl").read_bytes()


def test_gps_position_is_only_in_table_and_survives_input_removal(run_in_process):
    def read_latitudes():
        return [row["latitude"] for row in csv.DictReader((RUN / "images.csv").read_text().splitlines())]

    Path("a.jpg").write_bytes(encode_test_image())
    options = {"save_table": True, "blur": True, "exist_ok": True}
    run_in_process(source="a.jpg", **options)
    (latitude,) = read_latitudes()
    (RUN / "images.csv").unlink()
    run_in_process(source=write_image("b.png"), **options), run_in_process(source="b.png", **options)
    assert latitude and read_latitudes() == [latitude, ""]
    os.remove("a.jpg")
    run_in_process(source="b.png", **options)
    assert read_latitudes() == [latitude, ""] and read_backups() == {}
    journal = RUN / ".journal.jsonl"
    assert [path.name for path in RUN.iterdir() if latitude.encode() in path.read_bytes()] == ["images.csv"]
    journal.write_text(journal.read_text().replace(",?,?,", f",{latitude},1.5,"))  # as release 0.4.0 stored it
    run_in_process(source="b.png", blur=True, exist_ok=True)
    assert latitude not in journal.read_text()


def test_piped_path_whose_content_changes_keeps_both_copies(model_arguments):
    arguments = build_command(*model_arguments, "--source", "-", "--json", "--save-sorted", "--save-json", "--nosave")
    with start_process(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for image in (ONE_SQUARE, TWO_SQUARES):
            print(write_image("a.png", image), file=process.stdin, flush=True)
            process.stdout.readline()
        process.stdin.close()
        assert process.wait(60) == 0
    assert (
        set(read_output_files(RUN / "sorted")) == {"red/a.png", "red/a~2.png", "blue/a~2.png"}
        and len(read_records()) == 2
    )
