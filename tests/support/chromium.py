"""Chromium, through Playwright. SCREENSHOTS names a folder for pictures."""

import os
import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=program,
            args=["--disable-quic"],
            ignore_default_args=["--disable-back-forward-cache"],
        )
        yield browser
        browser.close()


@contextmanager
def new_context(browser):
    """It fails if a script of any of its pages throws, or breaks the page's CSP."""
    context, errors = browser.new_context(viewport={"width": 1280, "height": 860}), []
    context.on("weberror", lambda each: errors.append(each.error))
    context.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
    yield context
    context.close()
    assert errors == [], errors


def shoot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")
