import json
import shutil
import struct
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests import checkpoints
from tests.helpers import BLUE, RED, ROOT, TWO_SQUARES, assert_usage_error, mark_slow, read_records, run_cli
from tests.utils.serving.helpers import TWO_SQUARES_PNG, start_server
from utils.serving.native_api import is_jpeg_preferred

JPEG_HEADERS = {"Accept": "image/jpeg"}


def list_names(response):
    assert response.status_code == 200, response.text
    return sorted(detection["name"] for detection in response.json()["detections"])


def build_png_header(width, height):
    def build_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(build_chunk, (header, b"IDAT" + zlib.compress(bytes(99)), b"IEND")))


@pytest.mark.parametrize("task", ["detect", *map(mark_slow, ("segment", "pose", "obb", "classify"))])
def test_json_and_jpeg_equal_the_command_output(task):
    model = checkpoints.build_square_detector() if task == "detect" else checkpoints.build_task_model(task)
    weights = checkpoints.save_checkpoint({"model": model}, Path("model.pt").absolute())
    arguments = "--weights", weights, "--imgsz", 128, "--device", "cpu"
    cv2.imwrite("scene.jpg", TWO_SQUARES)
    run_cli(*arguments, "--source", "scene.jpg", "--save-json")
    (expected,), image = read_records(), Path("scene.jpg").read_bytes()
    assert expected["detections"]
    with start_server(*arguments) as server:
        assert server.post(data=image).json() == expected | {"source": ""}
        assert server.post_form("/v1/detect", image, "é.jpg").json() == expected | {"source": "é.jpg"}
        assert server.post(data=image, headers=JPEG_HEADERS).content == Path("runs/detect/exp/scene.jpg").read_bytes()
        assert server.post_form("/v1/vision/detection", image).json()["count"] > 0
        assert server.post_form("/v1/object-detection/model", image).json()[0]["name"] in expected["counts"]
        assert server.post("/v1/detect?tile=96").status_code == (400 if task == "classify" else 200)


@pytest.mark.slow
def test_concurrent_requests_with_different_options_equal_the_command(yolov5n_server, yolov5n):
    cases = []
    for index, (query, flags) in enumerate(
        {
            "": "",
            "conf_thres=0.05&agnostic_nms&max_det=7": "--conf-thres 0.05 --agnostic-nms --max-det 7",
            "tile=320&imgsz=256,320&classes=person,cup": "--tile 320 --imgsz 256 320 --classes person cup",
        }.items()
    ):
        run_cli("--weights", yolov5n, "--device", "cpu", "--save-json", "--nosave", "--name", index, *flags.split())
        cases += [(query, record) for record in read_records(f"runs/detect/{index}")]

    def post_case(case):
        return yolov5n_server.post(f"/v1/detect?{case[0]}", Path(case[1]["source"]).read_bytes()).json()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(post_case, cases * 2)) == [record | {"source": ""} for _, record in cases * 2]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("classes=red", ["red"]),
        ("classes=red,2", ["blue", "red"]),
        ("classes=red&classes=blue&agnostic_nms=False", ["blue", "red"]),
        ("conf_thres=1", []),
        ("per_class_conf=red=1,green=0.5", ["blue"]),
        ("roi=left=0,0,0.5,1", ["red"]),
        ("max_det=0", []),
    ],
)
def test_query_parameters_hold_for_one_request(server, query, expected):
    assert list_names(server.post(f"/v1/detect?{query}")) == expected
    assert list_names(server.post()) == ["blue", "red"]


def test_form_fields_are_parameters(server):
    assert list_names(server.post_form("/v1/detect", fields={"classes": "blue"})) == ["blue"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("conf_thres=2", "conf_thres: expected a number from 0 to 1, got 2"),
        ("conf_thres=nan", "got nan"),
        ("conf_thres=0.1&conf_thres=0.2", "conf_thres: expected one value"),
        ("conf=0.5", "did you mean conf_thres?"),
        ("agnostic_nms=maybe", "agnostic_nms: expected true or false"),
        ("classes=purple", "classes: "),
        ("imgsz=16000", "imgsz: expected at most 2048, got 16000"),
        ("tile=32&tile_overlap=0.9&imgsz=128", None),
        ("roi=500,500,600,600", "roi"),
        ("weights=other.pt", "unknown parameter 'weights'"),
        ("source=scene.png", "unknown parameter 'source'"),
    ],
)
def test_invalid_parameter_is_named(server, query, expected):
    image = TWO_SQUARES_PNG if expected else cv2.imencode(".png", np.zeros((200, 200, 3), np.uint8))[1].tobytes()
    response = server.post(f"/v1/detect?{query}", image)
    assert response.status_code == 400
    assert (expected or "tiles, expected at most 1,024") in response.json()["error"]


@pytest.mark.parametrize("body", [b"", b"text", TWO_SQUARES_PNG[:40], bytes(ROOT / "data/images/coffee.jpg")])
def test_invalid_image_is_400(server, body):
    response = server.post(data=body)
    assert response.status_code == 400 and response.json()["error"].startswith("image: ")


def test_url_and_filename_are_never_opened(server, start_http_server, tmp_path):
    (tmp_path / "scene.png").write_bytes(TWO_SQUARES_PNG)
    assert server.post(data=f"{start_http_server()}/scene.png").status_code == 400
    assert server.post_form("/v1/detect", b"", str(tmp_path / "scene.png")).status_code == 400


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"--b\r\n\r\nunnamed\r\n--b--\r\n",
        b'--b\r\nContent-Disposition: form-data; name="image"\r\n\r\nno final boundary',
        b'--b\r\nContent-Disposition: form-data; name="image\r\n\r\nunclosed quote\r\n--b--\r\n',
        b"--b\r\nno colon\r\n\r\n\r\n--b--\r\n",
        b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n\r\n' * 100 + b"--b--\r\n",
    ],
    ids=range(6),
)
def test_malformed_multipart_is_400(server, body):
    response = server.post(data=body, headers={"Content-Type": "multipart/form-data; boundary=b"})
    assert response.status_code == 400, response.text


def test_truncated_jpeg_is_reported_on_every_route(server):
    image = (ROOT / "data/images/astronaut.jpg").read_bytes()[:20_000]
    error = server.post(data=image).json()["error"]
    assert server.post(data=image, headers=JPEG_HEADERS).headers["X-Image-Warning"] == error
    assert server.post_form("/v1/vision/detection", image).status_code == 400
    assert server.post_form("/v1/object-detection/finder", image).status_code == 400


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_too_many_pixels_is_413(server, side):
    response = server.post(data=build_png_header(side, side))
    assert response.status_code == 413 and "pixels" in response.json()["error"]


def test_too_many_bytes_is_413_with_and_without_content_length(server):
    assert server.start_request(body=bytes(65 << 20), sent_bytes=1).getresponse().status == 413
    assert server.post(data=(bytes(1 << 20) for _ in range(65))).status_code == 413


@pytest.mark.parametrize(
    ("value", "expected"),
    [("blue", [False, True]), ("0", [True, False]), ("1", [True, True]), ("true", [True, True])],
)
def test_blur_parameter(server, value, expected):
    response = server.post(f"/v1/detect?blur={value}", headers=JPEG_HEADERS)
    pixels = cv2.imdecode(np.frombuffer(response.content, np.uint8), cv2.IMREAD_COLOR).astype(int)
    differences = pixels[38:42, 22:26] - RED, pixels[78:82, 86:90] - BLUE
    assert [np.abs(difference).max() > 50 for difference in differences] == expected


def test_class_names_survive_an_edit_of_the_data_file(model_arguments, tmp_path):
    (data_path := tmp_path / "names.yaml").write_text("names: [a, b, c]")
    with start_server(*model_arguments, "--data", data_path) as server:
        data_path.write_text("names: [x, y, z]")
        assert list_names(server.post()) == list_names(server.post("/v1/detect?conf_thres=0.5")) == ["a", "c"]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("", False),
        ("*/*", False),
        ("image/*", True),
        ("image/jpeg, */*", True),
        ("application/json, image/jpeg", False),
        ("application/json;q=0.5, IMAGE/JPEG", True),
        ("image/jpeg;q=0", False),
        ("image/jpeg;q=x", False),
        ("text/html, image/gif, image/jpeg;q=0.1, */*; q=.2", False),
    ],
)
def test_accept_negotiation(header, expected):
    assert is_jpeg_preferred(header) is expected


@pytest.mark.parametrize("arguments", [["--data-binary", "@large.bmp"], ["-F", "image=@large.bmp"]])
def test_curl(server, require_dependency, arguments):
    cv2.imwrite("large.bmp", cv2.resize(TWO_SQUARES, (1024, 1024)))  # above 1 MB, curl sends Expect: 100-continue
    curl = require_dependency(shutil.which("curl"), "curl")
    output = subprocess.check_output([curl, "-sf", *arguments, f"{server.url}/v1/detect"])
    assert json.loads(output)["counts"] == {"red": 1, "blue": 1}


def test_metrics_count_requests_and_batches(server):
    def read_counts():
        return np.array(
            [
                server.read_metric("lookonce_requests_total", route="/v1/detect", status="200"),
                server.read_metric("lookonce_request_duration_seconds_count", route="/v1/detect"),
                server.read_metric("lookonce_batch_size_sum"),
                server.read_metric("lookonce_requests_total", route="other", status="404"),
            ]
        )

    previous = read_counts()
    assert [server.post(path).status_code for path in ("/v1/detect", "/v1/detect", "/missing")] == [200, 200, 404]
    assert (read_counts() - previous).tolist() == [2, 2, 2, 1]


def test_usage_errors(server, model_arguments):
    assert "--save-txt" in assert_usage_error(*model_arguments, "--serve", 0, "--save-txt")
    assert f"--serve 127.0.0.1:{server.port}" in assert_usage_error(*model_arguments, "--serve", server.port)
    assert "LOOKONCE_WEB_TOKEN" in assert_usage_error(*model_arguments, "--serve", "127.0.0.2:0", "--quiet")
