"""A dataset's train and val subsets, and `--renumber-classes`."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import yaml
from pycocotools.coco import COCO

from detect import UsageError
from tests.cameras import make_mjpeg_handler
from tests.helpers import ONE_SQUARE, TWO_SQUARES, read_output_files, write_image, write_video
from tests.utils.journal.test_release_0_4_0 import restore_fixture
from tests.utils.sinks.test_dataset import BOTH_FORMATS, DATASET, load_dataset
from utils.journal.dataset_split import SUBSETS, assign_subsets


def read_subsets(directory=DATASET):
    """Return each image's subset, after asserting that the lists partition images/ and agree with the COCO files."""
    subset_by_name = {}
    for subset in SUBSETS:
        paths = [directory / line for line in (directory / f"{subset}.txt").read_text().splitlines()]
        names = {path.name for path in paths}
        assert all(path.is_file() for path in paths) and names.isdisjoint(subset_by_name)
        coco = COCO(directory / f"{subset}.json")
        assert {Path(image["file_name"]).name for image in coco.imgs.values()} == names
        assert {annotation["image_id"] for annotation in coco.anns.values()} == coco.imgs.keys()
        subset_by_name |= dict.fromkeys(names, subset)
    assert subset_by_name.keys() == {Path(path).name for path in read_output_files(directory / "images")}
    return subset_by_name


def write_images(indices):
    for index in indices:
        write_image(f"in/IMG_{index}.png", TWO_SQUARES)


def test_assignment_has_requested_fraction_and_is_stable_under_growth():
    generator = random.Random(0)
    groups = [f"IMG_{index}" for index in range(4000)]
    expected = assign_subsets(groups, {}, 0.2, True)
    assert Counter(expected.values())["val"] == pytest.approx(800, abs=80)
    assert assign_subsets(generator.sample(groups, 100), {}, 0.2, True).items() <= expected.items()
    for _ in range(100):
        sample = generator.sample(groups, 8)
        initial = assign_subsets(sample[:2], {}, generator.uniform(0.01, 0.9), True)
        votes = {group: Counter([subset]) for group, subset in initial.items()}
        assert set(initial.values()) == set(SUBSETS)
        assert initial.items() <= assign_subsets(sample, votes, generator.uniform(0.01, 0.9), True).items()


def test_videos_stay_in_one_subset_as_dataset_grows(run_in_process):
    write_images(range(12))
    for name in ("a/clip.mp4", "b/clip.mp4", "b/_clip.mp4", "clip.mp4"):
        Path("in", name).parent.mkdir(exist_ok=True)
        write_video(f"in/{name}", [ONE_SQUARE] * 6)
    options = {"source": "in", "recursive": True, "val_fraction": 0.5, **BOTH_FORMATS}
    run_in_process(**options)
    initial = read_subsets()
    assert {subset for name, subset in initial.items() if name.startswith("IMG")} == set(SUBSETS)
    assert len({(name.rpartition("_")[0], subset) for name, subset in initial.items() if "clip" in name}) == 4
    data = yaml.safe_load((DATASET / "data.yaml").read_bytes())
    assert (data["train"], data["val"]) == ("train.txt", "val.txt")
    write_images(range(12, 20))
    run_in_process(**options | {"val_fraction": 0.1, "exist_ok": True})
    assert initial.items() < read_subsets().items()


@pytest.mark.slow
def test_resume_and_replay_give_same_split(run_in_process):
    write_images(range(6)), write_video("in/clip.mp4", [ONE_SQUARE] * 3)
    options = {"classes": "red", "renumber_classes": True, "val_fraction": 0.3, **BOTH_FORMATS}
    run_in_process(source="in", save_candidates=True, **options)
    run_in_process(source="in", name="resumed", max_frames=2, **options)
    run_in_process(source="in", name="resumed", resume=True, **options)
    run_in_process(replay=DATASET.parent, name="replayed", weights=None, imgsz=None, **options)
    for name in ("resumed", "replayed"):
        assert read_output_files(f"runs/detect/{name}/dataset") == read_output_files(DATASET)


def test_rerun_keeps_moved_lines_and_drops_deleted_images(run_in_process):
    write_images(range(8))
    run_in_process(source="in", **BOTH_FORMATS)
    expected = read_subsets()
    moved, deleted, *_ = sorted(name for name, subset in expected.items() if subset == "train")
    train_list, val_list = (DATASET / f"{subset}.txt" for subset in SUBSETS)
    train_list.write_text(train_list.read_text().replace(f"./images/{moved}\n", ""))
    val_list.write_text(f"{val_list.read_text()}\n./images/{moved} ", "utf-8-sig", newline="\r\n")
    (DATASET / "images" / deleted).unlink()
    del expected[deleted]
    for _ in range(2):
        run_in_process(source="in", exist_ok=True, **BOTH_FORMATS)
        assert read_subsets() == expected | {moved: "val"}


def test_unsplit_dataset_can_be_split_and_keeps_edits(run_in_process):
    write_images(range(3))
    run_in_process(source="in", val_fraction=0, **BOTH_FORMATS)
    assert yaml.safe_load((DATASET / "data.yaml").read_bytes())["val"] == "images"
    assert not list(DATASET.glob("val*"))
    (DATASET / "labels/IMG_0.txt").write_text("1 0.5 0.5 0.25 0.25\n")
    run_in_process(source="in", exist_ok=True, **BOTH_FORMATS)
    coco = COCO(DATASET / f"{read_subsets()['IMG_0.png']}.json")
    assert [annotation["bbox"] for annotation in coco.imgToAnns[1]] == [[48, 48, 32, 32]]
    assert yaml.safe_load((DATASET / "data.yaml").read_bytes())["val"] == "val.txt"


def test_single_camera_is_not_split(run_in_process, start_http_server):
    source = start_http_server(make_mjpeg_handler())
    run_in_process(source=source, max_frames=6, hide_window=True, val_fraction=0.5, **BOTH_FORMATS)
    assert list(read_subsets().values()) == ["train"] * 6


def test_single_video_is_reported(run_in_process, caplog):
    run_in_process(source=write_video("clip.mp4", [ONE_SQUARE] * 6), **BOTH_FORMATS)
    assert set(read_subsets().values()) == {"train"} and "dataset/val.txt is empty" in caplog.text


def test_empty_subset_is_reported_after_max_frames(run_in_process, caplog):
    run_in_process(source=write_video("clip.mp4", [ONE_SQUARE] * 6), max_frames=3, **BOTH_FORMATS)
    (empty_subset,) = set(SUBSETS) - set(read_subsets().values())
    assert f"dataset/{empty_subset}.txt is empty" in caplog.text


def test_classifier_subsets_follow_corrected_classes(run_in_process, testdata):
    write_images(range(3))
    options = {"weights": testdata / "trained/yolo11n-cls-pets.pt", "imgsz": None, "save_dataset": "yolo"}
    (class_name,) = run_in_process(source="in", nosave=True, **options).counts
    (DATASET / "images/corrected").mkdir()
    shutil.move(DATASET / "images" / class_name / "IMG_0.png", DATASET / "images/corrected")
    run_in_process(source="in", nosave=True, exist_ok=True, **options)
    train_files, val_files = (read_output_files(DATASET / subset) for subset in SUBSETS)
    assert train_files and val_files and len(train_files) + len(val_files) == 3
    assert train_files | val_files == read_output_files(DATASET / "images")


def test_renumbered_classes_apply_only_to_dataset(run_in_process):
    write_images(range(2))
    options = {"source": "in", "classes": ["blue", "green"], "renumber_classes": True, **BOTH_FORMATS}
    run_in_process(save_txt=True, **options)
    assert load_dataset()["IMG_0.png"] == [[1, 84, 76, 116, 108]]
    assert (DATASET / "classes.txt").read_text() == "green\nblue\n"
    assert (DATASET.parent / "labels/IMG_0.txt").read_text().startswith("2 ")
    (DATASET / "labels/IMG_0.txt").write_text("0 0.5 0.5 0.25 0.25\n")
    run_in_process(exist_ok=True, **options)
    assert load_dataset()["IMG_0.png"] == [[0, 48, 48, 80, 80]]
    categories = json.loads((DATASET / "val.json").read_bytes())["categories"]
    assert [(category["id"], category["name"]) for category in categories] == [(1, "green"), (2, "blue")]
    with pytest.raises(UsageError, match="other classes"):
        run_in_process(source=write_image("other.png"), exist_ok=True, **BOTH_FORMATS)
    with pytest.raises(UsageError, match="--renumber-classes needs --classes"):
        run_in_process(**options | {"classes": None})
    with pytest.raises(UsageError, match="--val-fraction needs --save-dataset"):
        run_in_process(source="in", val_fraction=0.5)


def test_dataset_from_0_4_0_is_merged_and_split(run_in_process, square_weights):
    restore_fixture("dataset-1", square_weights)
    edited_label = DATASET / "labels/IMG_0.txt"
    edited_label.write_text("1 0.5 0.5 0.25 0.25\n")
    run_in_process(source=write_image("new.png"), exist_ok=True, val_fraction=0.5, **BOTH_FORMATS)
    subset_by_name = read_subsets()
    assert len(subset_by_name) == 7 and set(subset_by_name.values()) == set(SUBSETS)
    assert len({subset_by_name[f"clip_{number}.jpg"] for number in (1, 2, 3)}) == 1
    assert edited_label.read_text() == "1 0.5 0.5 0.25 0.25\n"
    assert yaml.safe_load((DATASET / "data.yaml").read_bytes())["val"] == "val.txt"
