"""Headless Chromium for tests of HTML pages. Import `page` into the test module."""

import os
import shutil

import pytest

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    """Yield a browser tab that records its uncaught exceptions in `errors` and its request URLs in `requested`."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        if os.environ.get("CI"):
            pytest.fail("chromium is not on the PATH")
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    # Started for each test, because Playwright occupies the thread's event loop, which Dask and Zarr also need.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=[*OFFLINE_FLAGS, "--disable-gpu"])
        tab = browser.new_page(viewport={"width": 1280, "height": 800})
        tab.errors = []
        tab.requested = []
        tab.on("pageerror", lambda error: tab.errors.append(error))
        tab.on("request", lambda request: tab.requested.append(request.url))
        yield tab
        browser.close()
