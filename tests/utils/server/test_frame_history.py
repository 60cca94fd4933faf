import json
import threading
import urllib.request
from pathlib import Path

import cv2
import numpy as np
import pytest

import detect as lookonce
from tests.helpers import ONE_SQUARE, wait_until, write_image, write_video
from tests.scenes import make_moving_frames, make_moving_square, write_scene_video
from tests.utils.server.helpers import get_status, send_get_request, start_dashboard
from utils.concurrency.ordered_map import skip_reservation
from utils.server import dashboard, frame_history
from utils.sources.frame import InputItem
from utils.sources.video.decoder import find_frame, read_video


def get_frame(url, index):
    with urllib.request.urlopen(f"{url}frames/{index}") as response:
        image = cv2.imdecode(np.frombuffer(response.read(), np.uint8), cv2.IMREAD_COLOR)
        return image, json.loads(response.headers["X-Frame"])


def find_red_columns(image):
    return np.flatnonzero(((image[..., 2] > 200) & (image[..., 1] < 60)).any(0))


@pytest.mark.parametrize("name", ["a.mp4", "variable.mkv", "a.ts", "joined.ts", "a.h264", "a.avi"])
def test_seeking_finds_every_frame(name):
    random = np.random.default_rng(0)
    images = [np.full((32, 32, 3), 8 * index, np.uint8) for index in range(30)]
    times = np.cumsum(random.uniform(0.03, 2, 30)).tolist() if name == "variable.mkv" else None
    path = write_video(name, images, times, g="8")
    if name == "joined.ts":  # its timestamps restart
        path.write_bytes(path.read_bytes() + write_video("second.ts", images[::-1], g="8").read_bytes())
    frames = list(read_video(InputItem(name, "video"), name, 1, 1))
    assert len(frames) >= 30
    for frame in frames:
        load = find_frame(name, frame.time, threading.Event())
        assert np.array_equal(load(skip_reservation)[0], frame.load(skip_reservation)[0]), frame.time


@pytest.mark.parametrize("source_type", ["video", "url", "sequence", "images", "pages"])
def test_each_processed_frame_is_served(model_arguments, start_http_server, source_type):
    images = make_moving_frames(0.6)
    for index, image in enumerate(images):
        write_image(f"frames/{index}.png", image)
    cv2.imwritemulti("pages.tif", images)
    source_flags = {
        "video": [write_scene_video(images), "--vid-stride", 2],
        "url": [start_http_server() + "/door.mp4"],
        "sequence": ["frames", "--fps", 10],
        "images": ["frames"],
        "pages": ["pages.tif"],
    }[source_type]
    expected_indexes = [1, 3, 5] if source_type == "video" else range(6)
    with start_dashboard(*model_arguments, "--source", *source_flags, "--web", 0) as (_, url):
        wait_until(lambda: get_status(url)["finished"])
        assert get_status(url)["history_length"] == len(expected_indexes)
        for position, index in enumerate(expected_indexes):
            image, description = get_frame(url, position)
            assert find_red_columns(image)[0] == pytest.approx(make_moving_square(index)[0], abs=1)
            assert (
                description["source"].endswith(f"{index}.png")
                if source_type == "images"
                else description["index"] == index
            )
        if source_type == "video":
            Path("door.mp4").unlink()
            status, body = send_get_request(url + "frames/0")
            assert status == 404 and b"door.mp4: " in body


def test_frames_stay_blurred(model_arguments):
    with start_dashboard(
        *model_arguments, "--source", write_scene_video(make_moving_frames(1)), "--blur", "--nosave", "--web", 0
    ) as (_, url):
        wait_until(lambda: get_status(url)["finished"])
        assert [len(find_red_columns(get_frame(url, index)[0])) for index in range(10)] == [0] * 10


def test_a_full_history_keeps_evenly_spaced_frames(square_weights, monkeypatch):
    entries = []
    monkeypatch.setattr(frame_history, "MAX_HISTORY_BYTES", 8 * frame_history.ENTRY_BYTES)
    monkeypatch.setattr(
        dashboard.Dashboard, "wait_for_viewers", lambda self, signals: entries.extend(self._state.history.entries)
    )
    lookonce.run(square_weights, write_scene_video([ONE_SQUARE] * 30), imgsz=128, device="cpu", nosave=True, web=0)
    assert [entry.frame_index for entry in entries] == list(range(0, 30, 4))
