"""`--save-geojson`, checked against GDAL's command-line tools."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.features import rasterize
from rasterio.transform import Affine
from rasterio.warp import transform_geom

from detect import Detector, UsageError
from tests import checkpoints
from tests.helpers import BLUE, RED, ROOT, make_scene, write_image, write_video
from utils.sources.images.geotiff import read_geotiff_tags

SCENE = make_scene((20, 36, RED), (84, 52, BLUE), size=(96, 128))
UTM_TRANSFORM = Affine(0.1, 0, 500_123.4, 0, -0.1, 5_400_567.8)
GCPS = [
    GroundControlPoint(y, x, *(UTM_TRANSFORM @ Affine.rotation(10) @ (x, y))) for x, y in [(0, 0), (128, 0), (0, 96)]
]
RASTERS = {
    "utm": {"crs": "EPSG:32633", "transform": UTM_TRANSFORM},
    "mercator": {"crs": "EPSG:3857", "transform": Affine(0.1, 0, 16_832_000, 0, -0.1, -4_011_000), "BIGTIFF": "YES"},
    "feet": {"crs": "EPSG:2227", "transform": Affine(0.33, 0, 6e6, 0, -0.33, 2.1e6), "ENDIANNESS": "BIG"},
    "geographic": {"crs": "EPSG:4326", "transform": Affine(1e-6, 0, -70.6, 0, -1e-6, -33.4)},
    "rotated": {"crs": "EPSG:32633", "transform": UTM_TRANSFORM @ Affine.rotation(33)},
    "point": {"crs": "EPSG:32633", "transform": UTM_TRANSFORM, "area_or_point": "Point"},
    "gcps": {"crs": "EPSG:32633", "gcps": GCPS},
}


@pytest.fixture
def run_gdal(require_dependency):
    def run(*command, stdin=None):
        require_dependency(shutil.which(command[0]), "GDAL's command-line tools")
        return subprocess.run(command, input=stdin, capture_output=True, text=True, check=True).stdout

    return run


def write_geotiff(path, area_or_point="Area", **profile):
    Path(path).parent.mkdir(exist_ok=True)
    with rasterio.open(path, "w", "GTiff", 128, 96, 3, dtype="uint8", **(profile or RASTERS["utm"])) as dataset:
        dataset.update_tags(AREA_OR_POINT=area_or_point)
        dataset.write(SCENE.transpose(2, 0, 1)[::-1])
    return path


def write_photo(path, latitude_degrees=47):
    exif = Image.Exif()
    exif[0x8825] = {1: "N", 2: (latitude_degrees, 7, 30), 3: "W", 4: (8, 22, 30)}
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(SCENE[..., ::-1]).save(path, exif=exif)


def read_features(directory="runs/detect/exp"):
    return json.loads(Path(directory, "detections.geojson").read_text())["features"]


def assert_same_corners(actual, expected, tolerance=0.01):
    distances = np.linalg.norm(np.array(actual)[:, None] - np.array(expected), axis=2)
    assert max(distances.min(0).max(), distances.min(1).max()) < tolerance


@pytest.mark.parametrize("name", RASTERS)
def test_corners_agree_with_gdal(run_in_process, run_gdal, name):
    run_in_process(source=write_geotiff("a.tif", **RASTERS[name]), save_geojson=True)
    features = {feature["properties"]["name"]: feature["geometry"] for feature in read_features()}
    (ring,) = features["red"]["coordinates"]
    x, y = (np.array(ring) - ring[0]).T
    assert ring[0] == ring[-1] and x[:-1] @ y[1:] > x[1:] @ y[:-1]  # closed and counterclockwise
    for path in ("a.tif", "runs/detect/exp/a.tif"):
        lines = "".join(f"{longitude} {latitude}\n" for longitude, latitude in ring)
        output = run_gdal("gdaltransform", "-i", "-t_srs", "EPSG:4326", "-output_xy", path, stdin=lines)
        assert_same_corners(np.loadtxt(output.splitlines()), [(20, 36), (52, 36), (52, 68), (20, 68)])
    summary = run_gdal("ogrinfo", "-so", "-al", "runs/detect/exp/detections.geojson")
    assert all(text in summary for text in ("Feature Count: 2", "Geometry: Polygon", "WGS 84", "confidence: Real"))


@pytest.mark.parametrize("task", ["segment", "obb", "classify"])
def test_task_shapes(run_in_process, task):
    weights = checkpoints.save_checkpoint({"model": checkpoints.build_task_model(task)}, "model.pt")
    run_in_process(weights=weights, source=write_geotiff("a.tif"), save_geojson=True)
    detections = Detector(weights, imgsz=128, device="cpu")("a.tif")
    assert len(read_features()) == (1 if task == "classify" else len(detections)) > 0
    geometry = transform_geom("EPSG:4326", "EPSG:32633", read_features()[0]["geometry"])
    if task == "segment":
        assert np.array_equal(rasterize([geometry], (96, 128), transform=UTM_TRANSFORM), detections.full_masks()[0])
    else:
        expected = detections.corners[0] if task == "obb" else [(0, 0), (128, 0), (128, 96), (0, 96)]
        assert_same_corners([~UTM_TRANSFORM @ point for point in geometry["coordinates"][0]], expected)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientation_tag_does_not_move_objects(run_in_process, orientation):
    with open(write_geotiff("in/a.tif"), "rb") as file:
        tags = [(*tag, True) for tag in read_geotiff_tags(file)]
    tifffile.imwrite("in/b.tif", SCENE[..., ::-1], extratags=[*tags, (274, "H", 1, orientation, True)])
    run_in_process(source="in", classes=["red"], save_geojson=True, hide_labels=True)
    expected, actual = (feature["geometry"]["coordinates"][0] for feature in read_features())
    assert_same_corners(actual, expected, 1e-8)
    annotated = tifffile.imread("runs/detect/exp/b.tif")
    assert annotated.shape == SCENE.shape and tuple(annotated[52, 36, ::-1]) == RED


def test_polygon_across_the_antimeridian_does_not_span_the_globe(run_in_process):
    path = write_geotiff("a.tif", crs="EPSG:3857", transform=Affine(1, 0, 20_037_508.34 - 36, 0, -1, 0))
    run_in_process(source=path, classes=["red"], save_geojson=True)
    longitudes = np.array(read_features()[0]["geometry"]["coordinates"][0])[:, 0]
    assert (abs(longitudes).min(), abs(longitudes).max()) == pytest.approx((179.999856, 180.000144), abs=1e-6)


@pytest.mark.parametrize("blur", [False, True])
def test_positions_stay_in_the_table_and_survive_reruns(run_in_process, blur):
    write_photo("in/a.png"), write_geotiff("in/b.tif"), write_photo("in/c.png", 48)
    options = {"source": "in", "save_geojson": True, "blur": blur}
    run_in_process(**options, max_frames=2)
    Path("runs/detect/exp/detections.geojson").unlink()  # as after SIGKILL
    run_in_process(**options, resume=True)
    expected = read_features()
    assert len(expected) == 6 and expected[0]["geometry"] == {"type": "Point", "coordinates": [-8.375, 47.125]}
    Path("in/a.png").unlink(), Path("in/b.tif").unlink()
    run_in_process(**options, exist_ok=True)
    assert read_features() == expected
    journal = Path("runs/detect/exp/.journal.jsonl").read_text()
    assert "8.375" not in journal and ("500123" in journal) != blur
    with tifffile.TiffFile("runs/detect/exp/b.tif") as tiff:
        assert tiff.is_geotiff != blur


def test_inputs_without_a_location_are_reported(run_detect_cli):
    write_image("in/a.tif"), write_video("in/v.mp4", [SCENE] * 2)
    write_geotiff("in/b.tif", crs='LOCAL_CS["site",UNIT["metre",1]]', transform=UTM_TRANSFORM)
    (line,) = run_detect_cli("--source", "in", "--save-geojson").stderr.splitlines()
    assert "omits 3 inputs" in line and "a.tif" in line and read_features() == []


@pytest.mark.parametrize("is_url", [False, True])
def test_replay(run_in_process, start_http_server, is_url):
    write_photo("a.png"), write_geotiff("b.tif")
    prefix = start_http_server() + "/" if is_url else ""
    Path("list.txt").write_text(f"{prefix}a.png\n{prefix}b.tif\n")
    run_in_process(source="list.txt", save_geojson=True, save_candidates=True, nosave=True)
    run_in_process(replay="runs/detect/exp", save_geojson=True, nosave=True)
    assert read_features("runs/detect/exp2") == read_features() and len(read_features()) == 4


def test_replay_needs_the_images(run_in_process):
    run_in_process(source=write_geotiff("a.tif"), save_candidates=True, nosave=True)
    Path("a.tif").unlink()
    with pytest.raises(UsageError, match="are missing"):
        run_in_process(replay="runs/detect/exp", save_geojson=True, nosave=True)


def test_missing_extra_is_reported_before_any_work(run_in_process, monkeypatch):
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(UsageError, match=r"--save-geojson needs rasterio.*\[geo\]"):
        run_in_process(source=write_image("a.png"), save_geojson=True)
    assert not Path("runs").exists()


def test_resume_downloads_a_photo_whose_position_was_lost(run_in_process, start_http_server):
    write_photo("a.png")
    options = {"source": start_http_server() + "/a.png", "save_geojson": True}
    run_in_process(**options)
    expected, journal = read_features(), Path("runs/detect/exp/.journal.jsonl")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-1]))  # as after SIGKILL
    Path("runs/detect/exp/detections.geojson").unlink()
    run_in_process(**options, resume=True)
    assert read_features() == expected and len(expected) == 2


@pytest.mark.slow
def test_ray(run_detect_cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_photo("in/a.png"), write_geotiff("in/b.tif")
    run_detect_cli("--source", "in", "--save-geojson")
    run_detect_cli("--source", "in", "--save-geojson", "--ray")
    assert read_features("runs/detect/exp2") == read_features() and len(read_features()) == 4


def test_stored_format(run_in_process):
    shutil.copytree(ROOT / "tests/formats/geojson-1", "runs/detect/exp")
    expected = read_features()
    run_in_process(source=write_geotiff("new.tif"), save_geojson=True, exist_ok=True)
    assert read_features()[:-2] == expected and len(expected) == 4
