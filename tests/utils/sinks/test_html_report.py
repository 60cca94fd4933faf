"""report.html, in real browsers."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from datetime import date
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from detect import UsageError, main
from tests import checkpoints
from tests.browsers import PHONE_VIEWPORT
from tests.cameras import make_mjpeg_handler
from tests.helpers import (
    BLUE,
    GREEN,
    ONE_SQUARE,
    RED,
    TWO_SQUARES,
    make_scene,
    read_output_files,
    read_records,
    write_image,
    write_video,
)
from tests.images import RGB_IMAGE
from utils.sources.images.formats import decode_image
from utils.sources.media_types import IMAGE_SUFFIXES

LOW_CONFIDENCE_IMAGE = (0, 0, 185)  # a red square that gets about 0.6
OUTPUT_DIRECTORY = "runs/detect/exp"


def open_report(browser, directory=OUTPUT_DIRECTORY, name="report.html"):
    browser.driver.get(Path(directory, name).absolute().as_uri())


def get_card_names(browser):
    return browser.get_texts(".card .name")


def set_threshold(browser, percent):
    slider = browser.find_element("#confidence")
    distance = percent - int(slider.get_property("value"))
    slider.send_keys((Keys.RIGHT if distance > 0 else Keys.LEFT) * abs(distance))


def toggle_class(browser, name):
    browser.find_all("#classes input")[browser.get_texts("#classes .clipped").index(name)].click()


def get_detection_count(browser):
    return int(browser.get_text("#counts").split()[0])


def is_viewer_open(browser):
    return browser.get_properties("#viewer", "open") == [True]


def wait_for_image(browser, selector):
    """Wait until the image has loaded, and return its natural width."""
    return browser.wait_until(lambda: browser.get_properties(selector, "naturalWidth")[0])


def run_page_command(browser, *extra_arguments):
    """Run the page's command in this process, from another directory."""
    python, script, *arguments = shlex.split(browser.get_text("#command"))
    assert python == sys.executable and Path(script).is_file()
    os.makedirs("elsewhere", exist_ok=True), os.chdir("elsewhere")
    assert main([*arguments, *extra_arguments]) in (0, 1)
    os.chdir("..")


def count_saved_detections(directory):
    return sum(len(record.get("detections", ())) for record in read_records(directory))


def test_control_counts_match_generated_command(run_in_process, browser):
    (
        write_image("in/a.png", TWO_SQUARES),
        write_image("in/faint.png", make_scene((20, 36, LOW_CONFIDENCE_IMAGE))),
        write_image("in/none.png", make_scene()),
    )
    (
        write_image("in/green.png", make_scene((20, 36, GREEN), (84, 76, LOW_CONFIDENCE_IMAGE))),
        Path("in/bad.png").write_text("not an image"),
    )
    result_options = {"roi": "it's all=-5,0,128,128", "nms_groups": "red,blue", "per_class_iou": "red=0.5"}
    run_in_process(source="in", save_report=True, save_json=True, per_class_conf="green=0.1", **result_options)
    open_report(browser)
    assert browser.get_text("#counts") == "5 detections in 3 images, and 1 with none"
    assert browser.get_text("#status") == browser.get_text("#notes") == ""
    assert get_card_names(browser)[0] == "faint.png" and get_card_names(browser)[-1] == "none.png"
    assert "bad.png: not an image" in browser.get_text("#failed")
    thumbnail, box = browser.find_element(".card img").rect, browser.find_element(".card path").rect
    assert (box["y"] - thumbnail["y"]) / thumbnail["height"] * 128 == pytest.approx(36, abs=2)

    set_threshold(browser, 90)
    assert browser.get_text("#counts") == "3 detections in 2 images, and 2 with none"
    assert len(browser.find_all(".card path")) == 3
    toggle_class(browser, "blue")
    Select(browser.find_element("#show")).select_by_value("empty")
    assert get_card_names(browser) == ["faint.png", "none.png"]
    run_page_command(browser)
    assert [record["counts"] for record in read_records("runs/detect/exp2") if record.get("counts")] == [
        {"red": 1},
        {"green": 1},
    ]


@pytest.mark.linux
def test_names_are_escaped_and_viewer_works_without_original(run_in_process, browser):
    classes = ["</script><img src=x onerror=alert(1)> $rows", "__proto__", "-2"]
    name = "<b>%41 #'&amp; é\udcff.png"
    write_image(f"in $(x)/{name}", make_scene((20, 36, RED), (84, 76, BLUE), (84, 4, GREEN), size=(128, 416)))
    weights = checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(classes)}, "it's.pt")
    run_in_process(weights=weights, source="in $(x)", imgsz=416, save_report=True, save_json=True, nosave=True)
    open_report(browser)
    assert sorted(browser.get_texts("#classes .clipped")) == sorted(classes)
    assert get_card_names(browser) == [name.replace("\udcff", "\\udcff")] and not browser.find_all("b")
    toggle_class(browser, "__proto__")
    run_page_command(browser)
    assert set(read_records("runs/detect/exp2")[0]["counts"]) == {classes[0], "-2"}

    shutil.rmtree("in $(x)")
    browser.click_element(".card")
    browser.driver.refresh()
    assert wait_for_image(browser, "#viewer img") == 416
    assert {text[:-5] for text in browser.get_texts("#viewer title")} == {classes[0], "-2"}


def write_every_format(testdata):
    """Fills in/ with a file for each suffix that lookonce reads, EXIF-rotated where the format can be."""
    pillow_heif.register_heif_opener()
    os.mkdir("in")
    exif = Image.Exif()
    exif[0x0112] = 6
    formats = Image.registered_extensions() | {".dib": "BMP", ".jif": "JPEG", ".mpo": "JPEG"}
    for suffix in set(IMAGE_SUFFIXES.split()) & {suffix[1:] for suffix in formats} - {"pfm", "jxl"}:
        Image.fromarray(RGB_IMAGE).save(f"in/{suffix}.{suffix}", formats[f".{suffix}"], exif=exif.tobytes())
    Path("in/jxl.jxl").write_bytes(imagecodecs.jpegxl_encode(RGB_IMAGE))
    write_image("in/pfm.pfm", RGB_IMAGE.astype(np.float32) / 255)
    for name in ("raw_counts.png", "cutout.png", "drone.dng", "celsius.tif", "rgbnir8.tif"):
        shutil.copy(testdata / "faults" / name, "in")
    assert {path.suffix[1:] for path in Path("in").iterdir()} == set(IMAGE_SUFFIXES.split())


def capture_images(browser, selector):
    """The matching elements as the browser draws them, reduced."""
    script = "return [...document.querySelectorAll(arguments[0])].map((x) => x.getBoundingClientRect().toJSON())"
    screenshot = cv2.imdecode(np.frombuffer(browser.driver.get_screenshot_as_png(), np.uint8), cv2.IMREAD_COLOR)
    return [
        reduce_image(screenshot[round(rect["top"]) : round(rect["bottom"]), round(rect["left"]) : round(rect["right"])])
        for rect in browser.driver.execute_script(script, selector)
    ]


def reduce_image(image):
    return cv2.resize(image, (16, 16), interpolation=cv2.INTER_AREA).astype(int)


@pytest.mark.slow
def test_thumbnails_match_model_input_in_every_format(run_in_process, browser, testdata):
    write_every_format(testdata)
    run_in_process(source="in", save_report=True, nosave=True, conf_thres=1)
    expected = {path.name: decode_image(path.read_bytes())[0] for path in Path("in").iterdir()}
    for path in Path("in").iterdir():  # a different image replaces each file
        path.write_bytes(cv2.imencode(".png", TWO_SQUARES)[1].tobytes())
    browser.set_viewport(1900, 1500)  # all cards are on screen
    open_report(browser)
    names = get_card_names(browser)
    assert sorted(names) == sorted(expected) and expected["webp.webp"].shape[:2] == (128, 96)
    browser.wait_until(lambda: all(browser.get_properties(".card img", "naturalWidth")))
    cards = capture_images(browser, ".card img")
    browser.set_viewport(600, 600)
    browser.click_element(".card")
    for name, card in zip(names, cards, strict=True):
        height, width = expected[name].shape[:2]
        assert wait_for_image(browser, "#viewer img") == round(width * min(1600 / max(height, width), 1)), name
        for displayed in (card, *capture_images(browser, "#viewer img")):
            assert np.abs(displayed - reduce_image(expected[name])).mean() < 6, name
        browser.press_keys(Keys.RIGHT)


def test_older_report_never_loads_thumbnail_of_newer_input(run_in_process, browser):
    run_in_process(source=write_image("a.png", ONE_SQUARE), save_report=True)
    shutil.copy(f"{OUTPUT_DIRECTORY}/report.html", f"{OUTPUT_DIRECTORY}/older.html")
    run_in_process(source=write_image("a.png", TWO_SQUARES), save_report=True, exist_ok=True)
    open_report(browser, name="older.html")
    assert "no longer" in browser.get_text(".card .missing")
    open_report(browser)
    assert wait_for_image(browser, ".card img") == 128 and len(read_output_files(f"{OUTPUT_DIRECTORY}/thumbnails")) == 1


@pytest.mark.slow
def test_settings_survive_back_and_reload_at_phone_width(run_in_process, browser):
    (
        write_image("in/a_name_that_is_too_long_for_the_width_of_a_phone_screen.png", TWO_SQUARES),
        write_image("in/b.png", ONE_SQUARE),
    )
    write_image("in/a_faint.png", make_scene((20, 36, LOW_CONFIDENCE_IMAGE))), write_video("in/v.mp4", [ONE_SQUARE] * 4)
    run_in_process(source="in", save_report=True, nosave=True)
    browser.set_viewport(*PHONE_VIEWPORT)
    open_report(browser)

    def read_state():
        values = browser.get_properties("#confidence, #order, #show, #search", "value")
        texts = browser.get_texts("#threshold, #counts, #command, .card .name")
        return values, texts, browser.get_properties("#classes input", "checked")

    set_threshold(browser, 90)
    toggle_class(browser, "blue")
    Select(browser.find_element("#order")).select_by_value("listed")
    Select(browser.find_element("#show")).select_by_value("found")
    browser.find_element("#search").send_keys("a_")
    expected = read_state()
    assert expected[0] == ["90", "listed", "found", "a_"] and len(get_card_names(browser)) == 1
    assert not browser.has_horizontal_overflow()
    browser.driver.refresh()
    assert read_state() == expected
    Path("other.html").write_text("<script>onunload = () => {}</script>")
    open_report(browser, ".", "other.html")
    browser.driver.back()
    assert read_state() == expected

    for close_viewer in (browser.driver.back, lambda: browser.press_keys(Keys.ESCAPE)):
        browser.click_element(".card")
        browser.driver.refresh()
        assert is_viewer_open(browser) and browser.find_element("#viewer img").rect["width"] > 300
        close_viewer()
        browser.wait_until(lambda: not is_viewer_open(browser) and "picture" not in browser.driver.current_url)
        assert read_state() == expected


def test_small_box_inside_large_one_can_be_hovered(run_in_process, browser):
    run_in_process(source=write_image("a.png", TWO_SQUARES), save_report=True)
    path = Path(OUTPUT_DIRECTORY, "report.html")
    detections = json.dumps(
        [["blue", 900, 60, 60, 61, 61], ["red", 950, 58, 58, 120, 120], ["red", 400, 0, 0, 128, 128]]
    )
    path.write_text(re.sub(r'"found":\[.*?\]\]', f'"found":{detections}', path.read_text()))
    open_report(browser)
    browser.click_element(".card")
    for position, expected in ((60.5, "blue 0.90"), (100, "red 0.95"), (20, "red 0.40")):
        browser.move_pointer(browser.find_element("#viewer .thumbnail"), position / 128, position / 128).perform()
        assert browser.get_text(".tag.active") == expected and browser.find_element(".tag.active").is_displayed()


@pytest.mark.slow
def test_timeline_has_ticks_and_each_bar_opens_thumbnail_of_its_class(run_in_process, browser, start_http_server):
    frames = (
        [make_scene()] * 10
        + [make_scene((20, 36, GREEN))]
        + [make_scene()] * 889
        + [make_scene((20, 36, LOW_CONFIDENCE_IMAGE))] * 60
    )
    frames[910] = ONE_SQUARE
    write_video("v.mp4", frames)
    run_in_process(source=f"{start_http_server()}/v.mp4?token=hunter2", save_report=True, nosave=True)
    assert b"hunter2" not in read_output_files()["report.html"]
    open_report(browser)
    assert browser.get_text("#counts") == "61 detections in 61 frames, and 899 with none"
    assert len(get_card_names(browser)) < 16 and browser.get_texts(".timeline .clipped") == ["red", "green"]
    assert browser.get_texts(".tick") == [f"0:{seconds:02}" for seconds in range(0, 31, 5)]
    timeline_rect, tick = browser.find_element(".timeline-slider").rect, browser.find_all(".tick")[3].rect
    assert (tick["x"] - timeline_rect["x"]) / timeline_rect["width"] == pytest.approx(15 / 32, abs=0.01)

    browser.move_pointer(
        browser.find_all(".timeline-slider")[1], 4 / 960, 0.5
    ).click().perform()  # nearer to the empty frame 0
    assert browser.get_text("#viewer-name").endswith("at 0:00.3, frame 10")
    browser.press_keys(Keys.RIGHT)
    assert browser.get_text("#viewer-body > p") == "nothing"
    browser.driver.back()
    browser.wait_until(lambda: not is_viewer_open(browser))
    browser.find_element(".timeline-slider").send_keys(Keys.END, Keys.LEFT, Keys.ENTER)
    assert is_viewer_open(browser) and browser.get_text("#viewer-body > p") == "1 red"
    browser.driver.back()
    browser.wait_until(lambda: not is_viewer_open(browser))
    set_threshold(browser, 90)
    browser.find_element(".timeline-slider").send_keys(Keys.ENTER)
    assert browser.get_text("#viewer-name").endswith("frame 910") and browser.get_text("#viewer-body > p") == "1 red"


@pytest.mark.slow
def test_live_timeline_is_continuous_across_restart(run_in_process, browser, start_http_server):
    camera = start_http_server(make_mjpeg_handler()).replace("//", "//admin:hunter2@")
    for _ in range(2):
        run_in_process(source=camera, max_frames=2, save_report=True, nosave=True, hide_window=True, exist_ok=True)
    assert b"hunter2" not in read_output_files()["report.html"]
    open_report(browser)
    assert browser.get_text(".video h2").endswith("4 frames") and browser.get_text("#status") == ""
    assert str(date.today().year) in browser.get_text(".timeline .ends")


def test_report_is_written_when_all_inputs_fail(run_in_process, browser):
    Path("bad.png").write_text("not an image")
    run_in_process(source="bad.png", save_report=True)
    open_report(browser)
    assert browser.get_texts("#failed summary, #range") == ["1 file failed", "0 pictures"]


def test_report_shows_stopped_status_until_resumed(run_in_process, browser):
    write_image("in/a.png"), write_image("in/b.png"), write_image("in/c.png")
    run_in_process(source="in", save_report=True, max_frames=1)
    open_report(browser)
    assert "stopped before its end" in browser.get_text("#status")
    run_in_process(source="in", save_report=True, resume=True)
    browser.driver.refresh()
    assert browser.get_text("#status") == "" and get_detection_count(browser) == 3


@pytest.mark.parametrize("save_candidates", [False, True])
def test_shared_directory_counts_match_command(run_in_process, browser, save_candidates):
    options = {"save_report": True, "save_json": True, "exist_ok": True, "save_candidates": save_candidates}
    (
        write_image("first/x.png", TWO_SQUARES),
        write_image("second/a.png", ONE_SQUARE),
        write_image("second/deleted.png", TWO_SQUARES),
    )
    run_in_process(source="first", **options), run_in_process(source="second", **options)
    os.remove("second/deleted.png")
    run_in_process(source="second", **options)
    open_report(browser)
    run_page_command(browser)
    assert get_detection_count(browser) == count_saved_detections("runs/detect/exp2") == 1
    assert browser.get_text("main > label").startswith("Include 2 inputs from earlier runs")
    browser.click_element("#earlier")
    assert get_detection_count(browser) == 5 and "does not repeat" in browser.get_text("#notes")


@pytest.mark.parametrize(
    ("options", "expected_note"),
    [({}, ""), ({"max_det": 2}, ""), ({"max_det": 1}, "--max-det"), ({"agnostic_nms": True}, "--agnostic-nms")],
)
def test_counts_match_command_or_report_explains_difference(run_in_process, browser, options, expected_note):
    (
        write_image("in/a.png", make_scene((20, 36, LOW_CONFIDENCE_IMAGE), (84, 76, BLUE))),
        write_image("in/b.png", ONE_SQUARE),
    )
    run_in_process(source="in", save_report=True, save_json=True, **options)
    open_report(browser)
    assert browser.get_text("#notes") == ""
    toggle_class(browser, "blue")
    run_page_command(browser)
    if expected_note:
        assert expected_note in browser.get_text("#notes")
    else:
        assert browser.get_text("#notes") == ""
        assert get_detection_count(browser) == count_saved_detections("runs/detect/exp2") == 2


@pytest.mark.slow
def test_saved_candidates_make_command_replay_with_every_output(run_in_process, browser, square_weights):
    (
        write_image("in/a/x.jpg", TWO_SQUARES),
        write_image("in/faint.png", make_scene((20, 36, LOW_CONFIDENCE_IMAGE))),
        write_video("in/v.mp4", [ONE_SQUARE] * 4),
    )
    weights = shutil.copy(square_weights, "gone.pt")
    outputs = {"save_report": True, "save_sorted": True, "save_dataset": ["yolo", "coco"], "save_table": True}
    same = {"source": "in", "recursive": True, "vid_stride": 2, **outputs}
    run_in_process(weights=weights, save_candidates=True, **same), run_in_process(conf_thres=0.9, name="fresh", **same)
    os.remove(weights)
    expected_outputs = read_output_files("runs/detect/fresh")
    for saved, replayed in (("exp", "exp2"), ("exp2", "exp3")):
        open_report(browser, f"runs/detect/{saved}")
        set_threshold(browser, 90)
        assert {"--replay", "--source", "--weights"} & set(browser.get_text("#command").split()) == {"--replay"}
        run_page_command(browser)
        files = read_output_files(f"runs/detect/{replayed}")
        assert {name for name in files | expected_outputs if files.get(name) != expected_outputs.get(name)} == {
            "report.html",
            "run.json",
        }


@pytest.mark.slow
@pytest.mark.posix
def test_command_follows_moved_directory(run_in_process, browser, start_http_server):
    options = {"save_report": True, "save_json": True, "save_candidates": True}
    run_in_process(source=write_image("a.png", TWO_SQUARES), **options)
    run_in_process(replay=OUTPUT_DIRECTORY, weights=None, save_report=True, save_json=True)
    moved = shutil.move("runs/detect", "it's $HOME #50% é")
    run_in_process(source=write_image("other.png", ONE_SQUARE), **options)  # takes the former path
    pages = [Path(moved, name, "report.html").absolute().as_uri() for name in ("exp", "exp2")]
    os.symlink(Path(moved, "exp").absolute(), "served")
    for number, url in enumerate([*pages, f"{start_http_server()}/served/report.html"], 3):
        browser.driver.get(url)
        is_served = url.startswith("http")
        assert ("Run it in the directory" if is_served else "was saved in") in browser.get_text("#notes")
        directory = "served" if is_served else "/"
        subprocess.run(
            browser.get_text("#command"), shell=True, check=True, cwd=directory, env=os.environ | {"PATH": ""}
        )
        assert count_saved_detections(f"{moved}/exp{number}") == get_detection_count(browser) == 2


def test_replay_command_ignores_other_run_at_original_path(run_in_process):
    run_in_process(source=write_image("a.png", TWO_SQUARES), save_candidates=True)
    run_in_process(replay=OUTPUT_DIRECTORY, weights=None)
    shutil.move("runs/detect/exp2", "moved")
    assert run_in_process(replay="moved", weights=None, name="again").counts == {"red": 1, "blue": 1}
    shutil.rmtree(OUTPUT_DIRECTORY)
    run_in_process(source=write_image("other.png", ONE_SQUARE), save_candidates=True)
    with pytest.raises(UsageError, match=r"moved is a replay of .*exp, which has moved"):
        run_in_process(replay="moved", weights=None)


@pytest.mark.slow
def test_command_of_installed_package_needs_no_path(installed_scripts, model_arguments, browser):
    subprocess.run(
        [installed_scripts / "lookonce", *map(str, model_arguments), "--source", write_image("a.png"), "--save-report"],
        check=True,
    )
    open_report(browser)
    subprocess.run(browser.get_text("#command"), shell=True, check=True, env=os.environ | {"PATH": ""})
    assert Path("runs/detect/exp2/a.png").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["seg", "pose"])
def test_masks_and_keypoints_are_drawn_at_their_coordinates(run_in_process, browser, testdata, task):
    skier = testdata / "coco/images/000000000785.jpg"
    run_in_process(
        weights=testdata / f"trained/yolov8n-{task}.pt", source=skier, max_det=1, save_report=True, save_json=True
    )
    (person,) = read_records()[0]["detections"]
    open_report(browser)

    def test_point(method, x, y):
        script = "const [method, x, y] = arguments; return document.querySelector('.card path')[method]({x, y})"
        return browser.driver.execute_script(script, method, x, y)

    left, top, right, bottom = person["box"]
    if task == "seg":
        assert test_point("isPointInFill", (left + right) / 2, (top + bottom) / 2)
        assert not test_point("isPointInFill", left + 5, top + 5)
    else:
        assert test_point("isPointInStroke", *np.round(person["keypoints"][13][:2]).tolist())


def test_blurred_report_has_no_original_links_and_command_keeps_blur(run_in_process, browser):
    run_in_process(source=write_image("a.png", TWO_SQUARES), save_report=True, blur=True)
    open_report(browser)
    browser.click_element(".card")
    assert wait_for_image(browser, "#viewer img") == 128
    (url,) = set(browser.get_properties("img", "src"))
    assert f"{OUTPUT_DIRECTORY}/thumbnails/" in url and b"file:/" not in read_output_files()["report.html"]
    (thumbnail,) = Path(OUTPUT_DIRECTORY, "thumbnails").iterdir()
    assert np.abs(cv2.imread(str(thumbnail)).astype(int) - TWO_SQUARES)[76:108, 84:116].mean() > 10
    browser.driver.back()
    browser.wait_until(lambda: not is_viewer_open(browser))
    toggle_class(browser, "blue")
    run_page_command(browser)
    assert read_output_files("runs/detect/exp2")["a.png"] == read_output_files()["a.png"]


def test_links_to_originals_in_earlier_releases_rows_are_dropped(run_in_process):
    run_in_process(source=write_image("a.png"), save_report=True)
    journal = Path(OUTPUT_DIRECTORY, ".journal.jsonl")
    link = r",\"original\":\"file:///a.png\""
    journal.write_text(journal.read_text().replace(r",\"found\"", link + r",\"found\""))
    run_in_process(source="a.png", save_report=True, resume=True)
    assert link in journal.read_text() and b"file:/" not in read_output_files()["report.html"]


def test_replaced_file_is_counted_once(run_in_process, browser):
    options = {"source": "card", "save_report": True, "save_sorted": True, "exist_ok": True}
    for image in (TWO_SQUARES, ONE_SQUARE):
        write_image("card/a.png", image), run_in_process(**options)
    open_report(browser)
    assert get_detection_count(browser) == 1
    browser.click_element("#earlier")
    assert get_detection_count(browser) == 3
    browser.wait_until(lambda: browser.get_properties(".card img", "naturalWidth") == [128, 128])


@pytest.mark.slow
def test_rotated_report_shows_period_notice(run_in_process, browser, start_http_server):
    options = {"save_report": True, "nosave": True, "hide_window": True, "exist_ok": True, "roll_over": 1}
    camera = start_http_server(make_mjpeg_handler())
    for _ in range(2):
        run_in_process(source=camera, duration=1.5, **options)
    open_report(browser, name=min(Path(OUTPUT_DIRECTORY).glob("report_*.html")).name)
    assert "one --roll-over period" in browser.get_text("#status") and get_card_names(browser)
