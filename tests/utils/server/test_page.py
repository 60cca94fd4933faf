"""The live page in real browsers."""

import shlex
import signal
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput

import detect as lookonce
from tests import checkpoints
from tests.browsers import PHONE_VIEWPORT
from tests.helpers import build_command, start_process, wait_until
from tests.scenes import (
    EMPTY_SCENE,
    RUN_DIRECTORY,
    make_moving_frames,
    make_moving_square,
    make_static_frames,
    read_events,
    write_scene_video,
)
from tests.utils.server.helpers import create_walker_camera, send_get_request, start_dashboard, wait_for_url
from utils.cli.parser import OptionParser
from utils.server.dashboard import RELOAD_TIMEOUT_SECONDS

pytestmark = pytest.mark.slow
CLASS_NAME = '<img src=x onerror="throw 1">\\'


def wait_for_texts(browser, selector, expected):
    browser.wait_until(lambda: browser.get_texts(selector) == expected)


def get_flags(browser):
    return shlex.split(browser.get_properties("#flags", "value")[0])


def parse_flags(flags):
    return lookonce.Options(**OptionParser("").parse_options(flags))


def drag_pointer(browser, element, start, end):
    browser.move_pointer(element, *start).click_and_hold().perform()
    browser.move_pointer(element, *end).release().perform()


def drag_finger(browser, element, distance):
    """Upwards from the center of `element`, by `distance` pixels."""
    actions = ActionBuilder(browser.driver, mouse=PointerInput("touch", "finger"), duration=30)
    actions.pointer_action.move_to(element).pointer_down()
    for _ in range(5):
        actions.pointer_action.move_by(3, -distance // 5)
    actions.pointer_action.pointer_up()
    actions.perform()


def play_clip(browser, index):
    browser.find_all(".event")[index].click()
    browser.wait_until(lambda: browser.get_properties("video", "currentTime")[0] > 0)
    browser.click_element("#player button")


def is_pixel_red(browser, x, y):
    script = "return [...document.querySelector('canvas').getContext('2d').getImageData(...arguments, 1, 1).data]"
    red, green, _, _ = browser.driver.execute_script(script, x, y)
    return red > 200 and green < 60


@pytest.mark.posix
def test_eight_cameras_behind_a_token(browser, start_http_server):
    weights = checkpoints.save_checkpoint(
        {"model": checkpoints.build_square_detector([CLASS_NAME, "green", "blue"])}, Path("odd.pt")
    )
    camera = create_walker_camera()
    address = start_http_server(camera).replace("://", "://admin:hunter2@")
    Path("all.streams").write_text("\n".join(f"{address}/Streaming/Channels/{n}01?key=hunter2" for n in range(1, 9)))
    flags = ["--weights", weights, "--imgsz", 128, "--device", "cpu", "--source", "all.streams", "--save-events"]
    with start_dashboard(*flags, "--web", "127.0.0.2:0") as (process, url):
        root, token = url.split("?token=")
        authorization = {"Authorization": f"Bearer {token}"}
        browser.driver.get(url)
        wait_for_texts(browser, ".source .counts", [f"1 {CLASS_NAME}"] * 8)
        wait_for_texts(browser, ".event .event-summary", [f"1 {CLASS_NAME}"] * 8)
        browser.wait_until(lambda: len(browser.find_all('canvas[width="128"]')) == 8)
        titles = [f"Camera {n} · {n}01" for n in range(1, 9)]
        assert browser.get_texts(".name") == sorted(browser.get_texts(".event-origin")) == titles
        assert browser.driver.current_url == root and not browser.find_all('img[src="x"]')
        series = r',class="<img src=x onerror=\"throw 1\">\\"} 1'
        wait_until(lambda: send_get_request(root + "metrics", **authorization)[1].decode().count(series) == 8)
        metrics = send_get_request(root + "metrics", **authorization)[1].decode()
        assert [line[-2:] for line in metrics.splitlines() if line.startswith("lookonce_events_total")] == [" 1"] * 8

        camera.show = None
        browser.wait_until(lambda: len(browser.find_all(".source.down")) == 8)
        assert browser.get_text("#state") == "Down" and "now" not in "".join(browser.get_texts(".event-time"))
        status = send_get_request(root + "status", **authorization)[1].decode()
        assert "hunter2" not in browser.driver.page_source + metrics + status
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0


@pytest.mark.posix
def test_stale_data_is_marked_with_its_cause_and_events_survive_restarts(browser, model_arguments, start_http_server):
    camera = create_walker_camera()
    flags = [*model_arguments, "--source", start_http_server(camera), "--save-events", "--event-before", 0]

    def assert_marked_stale(state):
        wait_for_texts(browser, "#state", [state])
        assert browser.get_text(".statistics") == "" and browser.get_text(".counts").startswith("No data since")
        assert browser.get_text(".badge") == "Not live" and "now" not in browser.get_text(".event-time")

    with start_dashboard(*flags, "--web", "127.0.0.2:0") as (process, url):
        flags += ["--web", urlsplit(url).netloc]
        browser.driver.get(url)
        wait_until(lambda: list(RUN_DIRECTORY.glob("events/*.mp4")))
        browser.wait_until(lambda: browser.get_text(".event-time").endswith("now"))
        process.send_signal(signal.SIGSTOP)
        assert_marked_stale("Not responding")
        process.send_signal(signal.SIGCONT)
        wait_for_texts(browser, "#state, .badge, .counts", ["Running", "", "1 red"])
        process.kill()
        assert_marked_stale("Not connected")

    with start_dashboard(*flags, "--exist-ok") as (process, url):
        assert_marked_stale("Token expired")
        browser.driver.get(url)
        browser.wait_until(
            lambda: [text.split()[-1] for text in browser.get_texts(".event-time")][-1:] == ["interrupted"]
        )
        browser.wait_until(lambda: browser.get_text(".event-time").endswith("now"))
        play_clip(browser, -1)
        process.terminate()
        assert_marked_stale("Stopped")
        assert process.wait(60) == 0

    camera.show = lambda step: EMPTY_SCENE
    with start_dashboard(*flags) as (process, url):  # in a new run directory
        browser.driver.get(url)
        browser.wait_until(lambda: len(browser.find_all(".event:enabled")) == len(read_events()) >= 2)
        assert browser.get_text("#run-directory").endswith("exp2")
        play_clip(browser, 0)


@pytest.mark.linux
def test_a_blocked_run_is_shown_as_stalled(browser, model_arguments, start_http_server):
    """Nothing reads the output of --json, so the run's thread blocks while the server's thread responds."""
    arguments = build_command(
        *model_arguments,
        "--source",
        start_http_server(create_walker_camera()),
        "--nosave",
        "--json",
        "--hide-window",
        "--web=0",
    )
    with (
        open("log", "w") as log,
        start_process(arguments, stdout=subprocess.PIPE, stderr=log, pipesize=4096) as process,
    ):
        browser.driver.get(wait_for_url(process))
        wait_for_texts(browser, "#state", ["Stalled"])
        assert browser.get_text(".counts").startswith("Stalled: lookonce has processed no frame")
        assert "fps" not in browser.get_text(".statistics") and browser.get_text(".badge") == "Not live"
        with start_process(["cat"], stdin=process.stdout):
            wait_for_texts(browser, "#state, .counts", ["Running", "1 red"])


@pytest.mark.posix
def test_a_second_round_of_drawing_gives_the_full_set_of_flags(browser, model_arguments, start_http_server):
    address = start_http_server(create_walker_camera())
    Path("two.streams").write_text(f"{address}/101\n{address}/201")
    flags = [*model_arguments, "--source", "two.streams", "--nosave"]
    initial_flags = ["--roi", "0,0,128,100", "--count-line", "front door@2=0.5,0,0.5,1"]
    with start_dashboard(*flags, *initial_flags, "--web", 0) as (_, url):
        browser.driver.get(url)
        browser.wait_until(lambda: len(browser.find_all('canvas[width="128"]')) == 2)
        drag_pointer(browser, browser.find_element("svg"), (0.1, 0.1), (0.4, 0.4))
        first_flags = get_flags(browser)
        assert [shape.name for shape in parse_flags(first_flags).roi] == ["region1", "region2@1"]
        assert parse_flags(initial_flags + first_flags) == parse_flags(first_flags)
        drag_pointer(browser, browser.find_all("svg")[1], (0.5, 0.5), (0.9, 0.9))

    with start_dashboard(*flags, *first_flags, "--web", urlsplit(url).port):  # the open page reloads itself
        browser.wait_until(lambda: len(browser.find_all("polygon.configured")) == 4)
        browser.wait_until(lambda: len(browser.find_all('canvas[width="128"]')) == 2)
        drag_pointer(browser, browser.find_element("svg"), (0.5, 0.1), (0.9, 0.4))
        options = parse_flags(get_flags(browser))
        assert [shape.name for shape in options.roi] == ["region1", "region2@1", "region3@2", "region4@1"]
        assert options.roi[:2] == parse_flags(first_flags).roi
        assert options.count_line == parse_flags(initial_flags).count_line


@pytest.mark.posix
def test_a_vertical_drag_draws_at_phone_width(browser, model_arguments, start_http_server):
    address = start_http_server(create_walker_camera())
    Path("two.streams").write_text("\n".join(f"{address}/Streaming/Channels/{n}01" for n in (1, 2)))
    with start_dashboard(*model_arguments, "--source", "two.streams", "--save-events", "--web", 0) as (_, url):
        browser.set_viewport(*PHONE_VIEWPORT)
        browser.driver.get(url)
        browser.wait_until(lambda: len(browser.find_all('canvas[width="128"], .event')) == 4)
        browser.click_element("#line")
        drag_finger(browser, browser.find_element("svg"), 100)
        browser.wait_until(lambda: get_flags(browser))
        (line,) = parse_flags(get_flags(browser)).count_line
        expected_y = 0.5 - 100 / browser.find_element("svg").rect["height"]
        assert line.camera_number == 1 and line.points[1::2] == pytest.approx((0.5, expected_y), abs=0.02)
        assert browser.driver.execute_script("return scrollY") == 0 and not browser.has_horizontal_overflow()
        assert browser.get_properties(".name", "scrollWidth") == browser.get_properties(".name", "clientWidth")


def test_a_finished_file_can_be_drawn_on_at_any_frame_and_its_events_play(browser, model_arguments):
    write_scene_video(make_static_frames(1) + make_moving_frames(1) + make_static_frames(4) + make_moving_frames(1))
    with start_dashboard(*model_arguments, "--source", "door.mp4", "--save-events", "--web", 0) as (process, url):
        browser.driver.get(url)
        wait_for_texts(browser, "#state", ["Finished"])
        browser.wait_until(lambda: is_pixel_red(browser, make_moving_square(9)[0] + 16, 100))
        browser.find_element(".seek input").send_keys(Keys.HOME, *[Keys.RIGHT] * 10)
        wait_for_texts(browser, ".source .counts", ["Frame 11 · 0:01"])
        assert is_pixel_red(browser, make_moving_square(0)[0] + 16, 100) and not is_pixel_red(
            browser, make_moving_square(9)[0] + 16, 100
        )

        svg = browser.find_element("svg")
        drag_pointer(browser, svg, (0.1, 0.5), (0.9, 0.9))
        for corner in [(0.1, 0.1), (0.5, 0.1), (0.3, 0.4), (0.1, 0.1)]:
            browser.move_pointer(svg, *corner).click().perform()
        browser.click_element("#line")
        for end in [(0.2, 0.2), (0.3, 0.3), (0.5, 0.05), (0.5, 0.95)]:
            browser.move_pointer(svg, *end).click().perform()
            if end == (0.3, 0.3):
                browser.click_element("#undo")
        flags = get_flags(browser)
        options = parse_flags(flags)
        expected = [(0.1, 0.5, 0.9, 0.9), (0.1, 0.1, 0.5, 0.1, 0.3, 0.4), (0.5, 0.05, 0.5, 0.95)]
        assert [shape.points for shape in options.roi + options.count_line] == [
            pytest.approx(points, abs=0.005) for points in expected
        ]
        assert len(options.count_line) == 1

        assert browser.get_properties("header a", "target") == ["_blank"]
        browser.driver.get(url + "metrics")
        time.sleep(RELOAD_TIMEOUT_SECONDS + 1)
        browser.driver.back()
        wait_for_texts(browser, "#state", ["Finished"])
        assert get_flags(browser) == flags

        play_clip(browser, 0)
        (RUN_DIRECTORY / "events/door_11.mp4").unlink()
        browser.wait_until(lambda: "Clip removed" in browser.get_texts(".event")[-1])
        assert process.poll() is None
        browser.driver.get("about:blank")
        assert process.wait(50) == 0
