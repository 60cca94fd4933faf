"""The system's Chromium, for the benchmarks of the two pages."""

import os
import shutil

from selenium import webdriver


def start_chromium() -> webdriver.Chrome:
    """Headless. Lookups of elements wait for them, and scripts may run for minutes."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("google-chrome") or ""
    options.add_argument("--headless")
    options.add_argument("--window-size=1280,860")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium refuses to start as root otherwise
    driver = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver") or "chromedriver"))
    driver.implicitly_wait(60)
    driver.set_script_timeout(600)
    return driver
