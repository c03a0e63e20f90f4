"""Headless Chromium, kept from calling home."""

import contextlib
import importlib.util
import shutil

from support.needs import require

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextlib.contextmanager
def chromium_page(width=1280, height=900):
    executable = shutil.which("chromium")
    require(
        executable and importlib.util.find_spec("playwright"), "needs Playwright and Chromium: apt install chromium"
    )
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=FLAGS)
        try:
            yield browser.new_page(viewport={"width": width, "height": height})
        finally:
            browser.close()
