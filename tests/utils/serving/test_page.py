import json
import shutil
import subprocess
from pathlib import Path

from selenium.webdriver.common.keys import Keys

from tests.browsers import PHONE_VIEWPORT
from tests.helpers import ROOT
from tests.utils.serving.helpers import TWO_SQUARES_PNG, start_server

DROP_SCRIPT = """
const dataTransfer = new DataTransfer();
dataTransfer.items.add(new File([new Uint8Array(arguments[0])], arguments[1]));
document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
"""
READ_PREVIEW_SCRIPT = "return document.getElementById('preview').toDataURL()"


def test_controls_update_the_preview_and_the_curl_command(browser, yolov5n_server, require_dependency):
    require_dependency(shutil.which("curl"), "curl")
    path = Path(shutil.copy(ROOT / "data/images/coffee.jpg", "it's a $cup.jpg")).absolute()

    def wait_for_command_output():
        """Run the displayed command, and wait until the table shows its detections."""
        output = subprocess.run(["sh", "-c", browser.get_text("#command")], capture_output=True, check=True).stdout
        names = [detection["name"] for detection in json.loads(output)["detections"]]
        browser.wait_until(lambda: browser.get_texts("td:first-child") == names)
        return names

    browser.driver.get(yolov5n_server.url)
    browser.wait_until(lambda: browser.get_texts("output") == ["0.25", "0.45"])
    browser.find_element("#file").send_keys(str(path))
    browser.find_element("td")
    default_names, default_preview = wait_for_command_output(), browser.driver.execute_script(READ_PREVIEW_SCRIPT)

    browser.find_element("[name=conf_thres]").send_keys(Keys.HOME)
    low_threshold_names = wait_for_command_output()
    assert browser.driver.execute_script(READ_PREVIEW_SCRIPT) != default_preview
    browser.click_element("[name=agnostic_nms]")
    assert browser.get_text("#command").endswith("/v1/detect?conf_thres=0.01&agnostic_nms=true'")
    assert len(default_names) < len(wait_for_command_output()) < len(low_threshold_names)
    browser.set_viewport(*PHONE_VIEWPORT)
    assert not browser.has_horizontal_overflow()


def test_dropped_files_with_a_token(browser, model_arguments):
    token = "0123456789abcdef"
    with start_server(*model_arguments, environment={"LOOKONCE_WEB_TOKEN": token}) as server:
        browser.driver.get(f"{server.url}/?token={token}")
        assert "Bearer $LOOKONCE_WEB_TOKEN" in browser.wait_until(lambda: browser.get_text("#command"))
        browser.driver.execute_script(DROP_SCRIPT, list(TWO_SQUARES_PNG), "scene.png")
        browser.wait_until(lambda: browser.get_text("#status") == "2 detections")
        browser.driver.execute_script(DROP_SCRIPT, list(b"text"), "<b>notes</b>.txt")
        browser.wait_until(lambda: browser.get_text("#status").startswith("<b>notes</b>.txt: image: "))
        assert browser.get_properties("#preview", "hidden") == [True] and not browser.find_all("td")
