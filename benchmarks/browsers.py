"""The system's Chromium, driven by Playwright, for the web page's tests, benchmark and pictures."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[*_QUIET, "--disable-sync"])
        yield browser
        browser.close()


def charts_drawn(page):
    page.locator("rota-chart:not(:has(.main-svg))").first.wait_for(state="detached")
