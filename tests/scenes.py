"""Scenes with moving squares, as videos and as a camera."""

import json
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import cv2

from tests.helpers import RED, build_command, make_scene, start_process, write_video

RUN_DIRECTORY = Path("runs/detect/exp")
FRAME_RATE = 10
EMPTY_SCENE = make_scene()


def make_moving_square(step, color=RED, top=84):
    """A square that goes back and forth, 8 pixels a step."""
    return 4 + 8 * abs(step % 20 - 10), top, color


def make_static_frames(seconds, *squares):
    return [make_scene(*squares)] * round(seconds * FRAME_RATE)


def make_moving_frames(seconds, *other_squares, color=RED):
    return [make_scene(*other_squares, make_moving_square(step, color)) for step in range(round(seconds * FRAME_RATE))]


def write_scene_video(images, path="door.mp4"):
    return write_video(path, images, [n / FRAME_RATE for n in range(len(images))], qp="10", preset="ultrafast")


def read_events(directory=RUN_DIRECTORY):
    tables = sorted(Path(directory).glob("events*.jsonl"))
    return [json.loads(line) for table in tables for line in table.read_text().splitlines()]


def read_event_intervals(directory=RUN_DIRECTORY):
    return [(round(record["start"], 1), round(record["end"], 1)) for record in read_events(directory)]


def make_scripted_camera_handler():
    """A handler class for MJPEG. Set its `show` to a function from a frame's number to an image, or to None to
    disconnect."""

    class Camera(BaseHTTPRequestHandler):
        show = staticmethod(lambda step: EMPTY_SCENE)
        sent = 0

        def do_GET(self):
            self.send_response(200 if Camera.show else 503)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):
                while show := Camera.show:
                    data = cv2.imencode(".jpg", show(Camera.sent))[1].tobytes()
                    head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(data)
                    self.wfile.write(head + data + b"\r\n")
                    Camera.sent += 1
                    time.sleep(1 / FRAME_RATE)

    return Camera


@contextmanager
def start_cli(*arguments):
    """The command, with all that it prints in the file `log`."""
    with open("log", "w") as log, start_process(build_command(*arguments), stdout=log, stderr=log) as process:
        yield process
    assert "Traceback" not in Path("log").read_text()
