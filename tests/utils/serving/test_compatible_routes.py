"""YOLOv5's, DeepStack's and CodeProject.AI's contracts, and each client's way of sending the token."""

import io

import codeprojectai.core as codeprojectai
import deepstack.core as deepstack
import numpy as np
import pytest
import requests
from PIL import Image

from tests.helpers import ROOT, TWO_SQUARES
from tests.utils.serving.helpers import TIMEOUT_SECONDS, TWO_SQUARES_PNG, start_server

TOKEN = "0123456789abcdef-_"
YOLOV5_PATH = "/v1/object-detection/finder"
EXPECTED_BOXES = {"red": [20, 36, 52, 68], "blue": [84, 76, 116, 108]}


@pytest.fixture(scope="module")
def protected_server(model_arguments):
    with start_server(*model_arguments, environment={"LOOKONCE_WEB_TOKEN": TOKEN}) as server:
        yield server


def get_boxes(predictions):
    return {row["label"]: [row[key] for key in ("x_min", "y_min", "x_max", "y_max")] for row in predictions}


@pytest.mark.parametrize("client_class", [deepstack.DeepstackObject, codeprojectai.CodeProjectAIObject])
def test_camera_clients(server, client_class):
    def detect(**arguments):
        return client_class("127.0.0.1", server.port, timeout=TIMEOUT_SECONDS, **arguments).detect(TWO_SQUARES_PNG)

    assert get_boxes(detect()) == get_boxes(detect(custom_model="finder")) == EXPECTED_BOXES
    assert detect(min_confidence=1) == []
    with pytest.raises((deepstack.DeepstackException, codeprojectai.CodeProjectAIException), match="404"):
        detect(custom_model="other")


def test_predictions_are_sorted_integer_boxes_above_the_default_threshold(yolov5n_server):
    image = (ROOT / "data/images/coffee.jpg").read_bytes()
    predictions, default_predictions = (
        yolov5n_server.post_form("/v1/vision/detection", image, fields=fields).json()["predictions"]
        for fields in ({"min_confidence": "0,05"}, None)
    )
    scores = [prediction["confidence"] for prediction in predictions]
    assert scores == sorted(scores, reverse=True) and scores[0] > 0.4 > scores[-1]
    assert {type(value) for box in get_boxes(predictions).values() for value in box} == {int}
    assert default_predictions == [prediction for prediction in predictions if prediction["confidence"] > 0.4]


def test_deepstack_model_list_status_and_errors(server):
    assert server.post("/v1/vision/custom/list", None).json()["models"] == ["finder"]
    assert server.get("/v1/server/status/ping").json()["success"] is True
    response = server.post("/v1/vision/detection", None)
    assert (response.status_code, response.json()) == (
        400,
        {"success": False, "error": "No valid image file found", "code": 400},
    )
    response = server.post_form("/v1/vision/detection", fields={"min_confidence": "40"})
    assert response.status_code == 400 and response.json()["error"].startswith("min_confidence: ")


@pytest.mark.slow
def test_yolov5_records_equal_the_hub_model(yolov5n_server, yolov5n):
    import torch

    path = ROOT / "data/images/coffee.jpg"
    model = torch.hub.load(str(ROOT), "custom", str(yolov5n), source="local", device="cpu")
    expected = model(path, size=640).pandas().xyxy[0].to_dict("records")
    actual = yolov5n_server.post_form("/v1/object-detection/yolov5n", path.read_bytes(), "a.JPG").json()
    assert expected and actual == [pytest.approx(record, abs=1e-6) for record in expected]
    assert list(actual[0]) == ["xmin", "ymin", "xmax", "ymax", "confidence", "class", "name"]


def test_yolov5_errors(server):
    responses = [
        server.post(YOLOV5_PATH),
        server.post_form(YOLOV5_PATH, filename="scene.txt"),
        server.post_form(YOLOV5_PATH, b"text"),
        server.post_form(YOLOV5_PATH, bytes(17 << 20)),
        server.post_form("/v1/object-detection/other"),
    ]
    assert [(response.status_code, response.json()) for response in responses] == [
        (400, {"error": "No image file provided"}),
        (400, {"error": "Invalid file type. Allowed types: bmp, gif, jpeg, jpg, png, tiff, webp"}),
        (400, {"error": "Invalid image file"}),
        (413, {"error": "File too large. Maximum size is 16 MB."}),
        (404, {"error": "Model not found. Available models: finder"}),
    ]


def test_yolov5_route_uses_the_first_frame_of_an_animation(server):
    frames = [Image.fromarray(pixels) for pixels in (TWO_SQUARES[..., ::-1], np.zeros_like(TWO_SQUARES))]
    frames[0].save(animation := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:])
    records = server.post_form(YOLOV5_PATH, animation.getvalue(), "scene.gif").json()
    assert {record["name"] for record in records} == {"red", "blue"}


@pytest.mark.parametrize("token", [TOKEN, "wrong", "é", ""])
def test_every_token_carrier(protected_server, token):
    server = protected_server
    responses = [
        server.post(headers={"Authorization": f"Bearer {token}".strip()}),
        server.post(auth=("user", token)),
        server.post(params={"token": token}),
        server.post_form(YOLOV5_PATH, headers={"X-API-Key": token}),
        server.post_form("/v1/vision/detection", fields={"api_key": token}),
        server.post("/v1/vision/custom/list", {"api_key": token}),
    ]
    assert [response.status_code for response in responses] == [200 if token == TOKEN else 401] * len(responses)
    if token != TOKEN:
        assert [response.json()["error"] for response in responses[3:5]] == ["Unauthorized", "Incorrect api key"]


def test_only_health_needs_no_token(protected_server):
    statuses = [protected_server.get(path).status_code for path in ("/health", "/", "/metrics", "/openapi.json")]
    assert statuses == [200, 401, 401, 401]
    assert TOKEN not in protected_server.logged_url


def test_camera_clients_send_the_token(protected_server):
    for client in (
        deepstack.DeepstackObject("127.0.0.1", protected_server.port, TOKEN, TIMEOUT_SECONDS),
        codeprojectai.CodeProjectAIObject(f"user:{TOKEN}@127.0.0.1", protected_server.port, TIMEOUT_SECONDS),
    ):
        assert get_boxes(client.detect(TWO_SQUARES_PNG)) == EXPECTED_BOXES


def test_foreign_host_and_origin_are_403(server):
    assert server.post(headers={"Host": "site.invalid"}).status_code == 403
    assert server.post(headers={"Origin": "http://site.invalid"}).status_code == 403


def test_yolov5_api_key_variable_protects_every_route(model_arguments):
    with start_server(*model_arguments, environment={"API_KEY": "short key"}) as server:
        assert server.post_form(YOLOV5_PATH, headers={"X-API-Key": "short key"}).status_code == 200
        assert server.post_form(YOLOV5_PATH).status_code == server.post().status_code == 401


@pytest.mark.linux
def test_another_address_gets_a_generated_token(model_arguments):
    with start_server(*model_arguments, "--serve", "127.0.0.2:0") as server, requests.Session() as session:
        session.trust_env = False
        assert session.get(server.logged_url.partition("?")[0]).status_code == 401
        assert session.get(server.logged_url).status_code == 200
