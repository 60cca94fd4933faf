"""`--save-dataset`, read back by other libraries."""

import io
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import supervision
import tifffile
import yaml
from PIL import Image, ImageOps
from pycocotools.coco import COCO

from detect import UsageError
from tests import checkpoints
from tests.cameras import make_mjpeg_handler
from tests.helpers import ONE_SQUARE, RED, TWO_SQUARES, make_scene, read_output_files, write_image, write_video
from tests.images import decode_and_validate, encode_with_pillow
from tests.utils.sinks.test_metadata import CAPTURE_TIME, PROFILE, encode_test_image, parse_metadata

DATASET = Path("runs/detect/exp/dataset")
BOTH_FORMATS = {"save_dataset": ["yolo", "coco"], "nosave": True}
WIDE_IMAGE = make_scene((20, 36, RED), size=(96, 128))


def load_dataset(directory=DATASET):
    """Load each format with supervision, and return its boxes and class ids by image name."""
    yolo = supervision.DetectionDataset.from_yolo(
        f"{directory}/images", f"{directory}/labels", f"{directory}/data.yaml"
    )
    coco = supervision.DetectionDataset.from_coco(f"{directory}/images", f"{directory}/annotations.json")
    assert yolo.classes == coco.classes
    first, second = (
        {Path(path).name: sorted(np.c_[x.class_id, x.xyxy].round().tolist()) for path, x in data.annotations.items()}
        for data in (yolo, coco)
    )
    assert first == second
    return first


def test_both_formats_load_after_directory_is_moved(run_in_process):
    (
        write_image("in/two.jpg", TWO_SQUARES),
        write_image("in/none.png", make_scene()),
        write_video("in/v.mp4", [ONE_SQUARE, make_scene()]),
    )
    Path("in/bad.png").write_text("not an image")
    run_in_process(source="in", save_conf=True, save_format=1, **BOTH_FORMATS)
    moved = Path(shutil.move(DATASET, "moved"))
    red, blue = [0, 20, 36, 52, 68], [2, 84, 76, 116, 108]
    assert load_dataset(moved) == {"two.jpg": [red, blue], "none.png": [], "v_1.jpg": [red], "v_2.jpg": []}
    files = read_output_files(moved)
    assert files["images/two.jpg"] == Path("in/two.jpg").read_bytes() and files["labels/none.txt"] == b""
    assert files["labels/v_1.txt"] == b"0 0.28125 0.40625 0.25 0.25\n" and files["classes.txt"] == b"red\ngreen\nblue\n"
    assert files["annotations/instances_default.json"] == files["annotations.json"]
    coco = COCO(moved / "annotations.json")
    assert (list(coco.imgs), list(coco.anns), list(coco.cats)) == ([1, 2, 3, 4], [1, 2, 3], [1, 2, 3])
    assert {x["area"] for x in coco.anns.values()} == {32 * 32} and "score" not in coco.anns[1]


def write_edge_case_images():
    """Write files that decode to `WIDE_IMAGE` only with all of lookonce's normalization."""
    Path("in").mkdir()
    upright = Image.fromarray(WIDE_IMAGE[..., ::-1])
    inverse_transpose = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # by EXIF's orientation, Pillow's `Transpose`
    for orientation, transpose in inverse_transpose.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        for suffix in ("jpg", "png"):
            upright.transpose(transpose).save(f"in/{suffix}{orientation}.{suffix}", exif=exif, quality=95)
    upright.save("in/xmp.jpg", xmp=b'<x tiff:Orientation="6"/>', quality=95)
    upright.convert("CMYK").save("in/cmyk.jpg", quality=95)
    upright.save("in/web.webp", lossless=True)
    pillow_heif.from_pillow(upright).save("in/phone.heic", quality=95)
    tifffile.imwrite("in/deep.tif", WIDE_IMAGE[..., ::-1].astype(np.uint16) * 257)
    (
        write_image("in/deep-png.png", WIDE_IMAGE.astype(np.uint16) * 257),
        write_image("in/misnamed.JPEG", WIDE_IMAGE, ".png"),
    )
    write_image(
        "in/clear.png",
        np.dstack([WIDE_IMAGE, np.where(np.arange(128) < 120, 255, 0)[None].repeat(96, 0).astype(np.uint8)]),
    )
    complete = write_image("in/cut.jpg", WIDE_IMAGE).read_bytes()
    Path("in/cut.jpg").write_bytes(complete[:-20]), Path("in/motion.jpg").write_bytes(complete + b"a phone's video")


def test_all_decoders_yield_the_labeled_pixels(run_in_process):
    write_edge_case_images()
    run_in_process(source="in", **BOTH_FORMATS)
    boxes = load_dataset()
    assert len(boxes) == len(read_output_files("in")) and all(x == [[0, 20, 36, 52, 68]] for x in boxes.values())
    for name, data in read_output_files(DATASET / "images").items():
        image = Image.open(io.BytesIO(data))
        assert (image.format, image.mode) == ({"jpg": "JPEG", "png": "PNG"}[name[-3:]], "RGB")
        assert image.format == "PNG" or data.endswith(b"\xff\xd9")
        by_opencv = (cv2.imdecode(np.frombuffer(data, np.uint8), x) for x in (cv2.IMREAD_COLOR, cv2.IMREAD_UNCHANGED))
        for pixels in (*by_opencv, *(np.array(x)[..., ::-1] for x in (image, ImageOps.exif_transpose(image)))):
            assert pixels.shape == WIDE_IMAGE.shape and np.abs(pixels - WIDE_IMAGE.astype(int))[:80, :120].mean() < 3, (
                name
            )
    assert cv2.imread(str(DATASET / "images/clear.png"))[:, 120:].min() == 255


def test_images_keep_pixels_time_and_profile_without_gps(run_in_process):
    secret = b"Secret Street"
    more = {"comment": secret, "xmp": secret, "restart_marker_blocks": 3, "progressive": True}
    plain = Image.open(io.BytesIO(encode_test_image()))
    originals = {
        "a.jpg": encode_test_image(),
        "b.png": encode_test_image("PNG"),
        "c.jpg": encode_with_pillow(plain, "JPEG", exif=plain.getexif(), icc_profile=PROFILE, **more)
        + encode_test_image()
        + secret,
        "turned.jpg": encode_test_image(orientation=6),
        "phone.heic": encode_test_image("HEIF"),
    }
    Path("in").mkdir()
    for name, data in originals.items():
        Path("in", name).write_bytes(data)
    run_in_process(source="in", **BOTH_FORMATS)
    copies = read_output_files(DATASET / "images")
    assert [parse_metadata(data)[:4] for data in copies.values()] == [(CAPTURE_TIME, None, 1, PROFILE)] * len(originals)
    assert not any(secret in data or b"Maker" in data for data in copies.values())
    for name in ("a.jpg", "b.png", "c.jpg"):
        assert np.array_equal(decode_and_validate(copies[name]), decode_and_validate(originals[name]))


@pytest.mark.linux
def test_names_never_collide_and_images_pair_with_labels(run_in_process):
    long = "n" * 200
    names = [
        "a.png",
        "a.jpg",
        "images/a.png",
        "images__a.png",
        "x/_a.png",
        "x_/a.png",
        "dataset/images/a.png",
        "v_1.png",
        "q?\n\udce9.png",
        "q___.png",
    ]
    names += [f"{long}/{long}.png", f"{long}/{long}2.png"]
    for name in names:
        write_image(f"in/{name}")
    write_video("in/v.mp4", [ONE_SQUARE])
    run_in_process(source="in", recursive=True, save_dataset=["yolo", "coco"])
    boxes = load_dataset()
    assert len(boxes) == len(read_output_files(DATASET / "images")) == len(names) + 1 and all(boxes.values())
    assert all(name.isprintable() and "?" not in name for name in boxes)
    assert "dataset__images__a.png" in boxes and Path("runs/detect/exp/dataset~/images/a.png").exists()


def test_class_names_round_trip_as_strings(run_in_process):
    names = ["no", "1.0", "é: #\n- x"]
    run_in_process(
        weights=checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(names)}, "named.pt"),
        source=write_image("a.png"),
        **BOTH_FORMATS,
    )
    assert yaml.safe_load((DATASET / "data.yaml").read_bytes())["names"] == dict(enumerate(names))
    assert [x["name"] for x in json.loads((DATASET / "annotations.json").read_bytes())["categories"]] == names
    assert (DATASET / "classes.txt").read_text("utf-8").splitlines() == ["no", "1.0", "é: # - x"]


def test_rerun_and_resume_match_single_run(run_in_process):
    (
        write_image("in/a.png", TWO_SQUARES),
        write_image("in/b.png", make_scene()),
        write_video("in/v.mp4", [ONE_SQUARE, TWO_SQUARES] * 2),
    )
    everything = {"source": "in", "save_sorted": True, "save_table": True, "save_report": True, **BOTH_FORMATS}
    changed = {"vid_stride": 2, "classes": "blue", **everything}
    run_in_process(name="whole", **changed)
    run_in_process(**everything), run_in_process(exist_ok=True, **changed)
    run_in_process(name="resumed", max_frames=3, **changed)
    assert run_in_process(name="resumed", resume=True, max_frames=2, **changed).complete  # only the video is left
    complete, *others = (read_output_files(f"runs/detect/{name}") for name in ("whole", "exp", "resumed"))
    for files in (complete, *others):
        files["report.html"] = files["report.html"].partition(b'id="rows"')[2]
        del files["run.json"]
    assert others == [complete, complete]


def test_runs_share_dataset_only_if_their_classes_are_same(run_in_process):
    other = checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(("x", "y", "z"))}, "other.pt")
    (
        run_in_process(source=write_image("in/a.png"), **BOTH_FORMATS),
        run_in_process(source=write_image("in/b.png"), exist_ok=True, **BOTH_FORMATS),
    )
    assert set(load_dataset()) == {"a.png", "b.png"}
    before = read_output_files()
    with pytest.raises(UsageError, match="other classes.*b.png"):
        run_in_process(weights=other, source="in/a.png", exist_ok=True, **BOTH_FORMATS)
    assert read_output_files() == before
    run_in_process(weights=other, source="in", exist_ok=True, **BOTH_FORMATS)
    assert (DATASET / "classes.txt").read_text() == "x\ny\nz\n"


def test_rerun_removes_unjournaled_frames_of_killed_run(run_in_process):
    everything = {"source": write_video("v.mp4", [ONE_SQUARE] * 4), "save_report": True, **BOTH_FORMATS}
    run_in_process(**everything)
    journal = Path("runs/detect/exp/.journal.jsonl")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:2]))  # its header and first frame
    run_in_process(vid_stride=2, exist_ok=True, **everything)
    assert set(load_dataset()) == {"v_1.jpg", "v_2.jpg"} and len(read_output_files(DATASET / "labels")) == 2


def test_live_frames_produce_dataset_and_report(run_in_process, start_http_server):
    run_in_process(
        source=start_http_server(make_mjpeg_handler()),
        max_frames=3,
        save_report=True,
        save_table=True,
        hide_window=True,
        **BOTH_FORMATS,
    )
    assert list(load_dataset().values()) == [[[0, 20, 36, 52, 68]]] * 3
    assert read_output_files()["report.html"].count(b'[["red",') == 3


@pytest.mark.parametrize("weights", ["yolov8n-seg.pt", "yolov8n-pose.pt"])
def test_masks_and_keypoints_are_same_in_both_formats(run_in_process, testdata, weights):
    run_in_process(
        weights=testdata / "trained" / weights,
        source=testdata / "coco/images/000000000785.jpg",
        imgsz=320,
        **BOTH_FORMATS,
    )
    coco = COCO(DATASET / "annotations.json")
    person, size = coco.anns[1], (coco.imgs[1]["width"], coco.imgs[1]["height"])
    line = np.array((DATASET / "labels/000000000785.txt").read_text().splitlines()[0].split(), float)
    assert line[0] == 0 and coco.cats[person["category_id"]]["supercategory"] == "person"
    if "pose" in weights:
        assert line[5:].reshape(17, 3) * [*size, 1] == pytest.approx(np.reshape(person["keypoints"], (17, 3)), abs=0.02)
        data = yaml.safe_load((DATASET / "data.yaml").read_bytes())
        points = coco.cats[1]["keypoints"]
        assert data["kpt_shape"] == [17, 3] and points[data["flip_idx"][points.index("left_hip")]] == "right_hip"
    else:
        filled = supervision.polygon_to_mask((line[1:].reshape(-1, 2) * size).round().astype(int), size)
        assert (filled & coco.annToMask(person)).sum() / (filled | coco.annToMask(person)).sum() > 0.95


def test_classification_dataset_has_one_directory_per_class(run_in_process, testdata):
    classifier = {"weights": testdata / "trained/yolo11n-cls-pets.pt", "imgsz": None, "source": write_image("a.png")}
    with pytest.raises(UsageError, match="--save-dataset coco"):
        run_in_process(**classifier, **BOTH_FORMATS)
    (best,) = run_in_process(**classifier, save_dataset="yolo", save_sorted=True).counts
    assert set(read_output_files(DATASET)) == {
        "classes.txt",
        "train.txt",
        "val.txt",
        f"images/{best}/a.png",
        f"train/{best}/a.png",
    }
    assert set(read_output_files("runs/detect/exp/sorted")) == {f"{best}/a.png"}
