"""Chromium and Firefox behind one interface. Selenium drives the system's own builds of both."""

import os
import re
import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

DESKTOP_VIEWPORT, PHONE_VIEWPORT = (1280, 900), (360, 740)
TIMEOUT_SECONDS = 60
# Firefox reports a WebSocket whose server has exited through the same channel as an uncaught error.
WEBSOCKET_NOTICE = re.compile(r"The connection to ws://|Firefox can.t establish a connection to the server at ws://")


def find_executable(*names):
    return next(filter(None, map(shutil.which, names)), None)


def start_driver(name, require_dependency):
    """Explicit paths keep Selenium Manager from downloading a browser or a driver."""
    if name == "firefox":
        driver_class, options = webdriver.Firefox, webdriver.FirefoxOptions()
        options.binary_location = require_dependency(find_executable("firefox-esr", "firefox"), "firefox")
        service = webdriver.FirefoxService(require_dependency(find_executable("geckodriver"), "geckodriver"))
    else:
        driver_class, options = webdriver.Chrome, webdriver.ChromeOptions()
        options.binary_location = require_dependency(find_executable("chromium", "google-chrome"), "chromium")
        service = webdriver.ChromeService(require_dependency(find_executable("chromedriver"), "chromedriver"))
        options.add_argument("--disable-quic")
        options.add_argument("--disable-component-update")
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            options.add_argument("--no-sandbox")  # Chromium refuses to start as root otherwise
    options.add_argument("--headless")
    options.enable_bidi = True
    return driver_class(options=options, service=service)


@contextmanager
def open_tab(driver):
    """Yields a `Browser` on a new tab, and asserts afterwards that no script raised an uncaught error."""
    errors, initial_tab = [], driver.current_window_handle
    handler_id = driver.script.add_javascript_error_handler(errors.append)
    driver.switch_to.new_window("tab")
    browser = Browser(driver)
    browser.set_viewport(*DESKTOP_VIEWPORT)
    yield browser
    driver.script.remove_javascript_error_handler(handler_id)
    driver.close()
    driver.switch_to.window(initial_tab)
    script_errors = [error.text for error in errors if not WEBSOCKET_NOTICE.match(error.text)]
    assert not script_errors, script_errors


class Browser:
    """Shorthands that take CSS selectors. `driver` has the rest, such as `get`, `back` and `refresh`."""

    def __init__(self, driver):
        self.driver = driver

    def set_viewport(self, width, height):
        viewport = {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=viewport)

    def wait_until(self, predicate):
        """Returns the first truthy result of `predicate()`."""
        wait = WebDriverWait(self.driver, TIMEOUT_SECONDS, 0.05, [StaleElementReferenceException])
        return wait.until(lambda _: predicate())

    def find_all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def find_element(self, selector):
        """Waits for a match, and returns the first."""
        return self.wait_until(lambda: self.find_all(selector))[0]

    def get_properties(self, selector, name):
        script = "return [...document.querySelectorAll(arguments[0])].map((element) => element[arguments[1]])"
        return self.driver.execute_script(script, selector, name)

    def get_texts(self, selector):
        return self.get_properties(selector, "textContent")

    def get_text(self, selector):
        return self.wait_until(lambda: self.get_texts(selector))[0]

    def click_element(self, selector):
        self.find_element(selector).click()

    def move_pointer(self, element, x_fraction, y_fraction):
        """Returns pending actions that move to a point within `element`. Add to them, and call `perform`."""
        x, y = (x_fraction - 0.5) * element.rect["width"], (y_fraction - 0.5) * element.rect["height"]
        return webdriver.ActionChains(self.driver, duration=0).move_to_element_with_offset(element, round(x), round(y))

    def press_keys(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def has_horizontal_overflow(self):
        script = "return document.documentElement.scrollWidth > document.documentElement.clientWidth"
        return self.driver.execute_script(script)
