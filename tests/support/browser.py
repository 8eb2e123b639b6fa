"""Headless Chromium, which reaches nothing but the page that it is shown.

SCREENSHOTS names a folder for pictures of the page's states.
"""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.support.commands import PATIENCE

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_FLAGS += [
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_MILLISECONDS = PATIENCE * 1000


@contextmanager
def browser_tab(url):
    """Opens the page. Checks at the end that it showed no dialog, and asked only for its own open routes."""
    requested, refused, dialogs = [], [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        tab = browser.new_page(viewport={"width": 1180, "height": 820})
        tab.set_default_timeout(_MILLISECONDS)
        expect.set_options(timeout=_MILLISECONDS)
        tab.on("request", lambda request: requested.append(request.url))
        tab.on("response", lambda response: refused.append(response.url) if response.status == 403 else None)
        tab.on("dialog", lambda dialog: dialogs.append(dialog.message) or dialog.dismiss())
        tab.goto(url)
        yield tab
        browser.close()
    assert (dialogs, refused) == ([], [])
    assert all(address.startswith((url, "data:", "blob:")) for address in requested)


def field(tab, label):
    return tab.get_by_label(re.compile(rf"^\s*{label}\b(?! column)"))


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def screenshot(tab, name):
    if folder := os.environ.get("SCREENSHOTS"):
        tab.screenshot(path=Path(folder, f"{name}.png"), full_page=True)
