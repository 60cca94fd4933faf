import json
import re
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from tests.helpers import make_scene, wait_until
from tests.scenes import make_moving_square, make_scripted_camera_handler, start_cli


def wait_for_url(process):
    wait_until(lambda: "The page is at" in Path("log").read_text() or process.poll() is not None)
    match = re.search(r"The page is at (\S+)", Path("log").read_text())
    assert match, Path("log").read_text()
    return match[1]


@contextmanager
def start_dashboard(*arguments):
    """Start the command, and yield its process and the dashboard URL."""
    with start_cli(*arguments, "--hide-window") as process:
        yield process, wait_for_url(process)


def send_get_request(url, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def get_status(url):
    return json.loads(send_get_request(url + "status")[1])


def create_walker_camera():
    camera = make_scripted_camera_handler()
    camera.show = lambda step: make_scene(make_moving_square(step))
    return camera
