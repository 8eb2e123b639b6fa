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
VIEWPORTS = {"desktop": {"width": 1180, "height": 820}, "phone": {"width": 390, "height": 844}}
LEAST_CONTRAST = 4.5  # WCAG's level AA
_LEGIBILITY = Path(__file__).with_name("legibility.js").read_text()
_TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


@contextmanager
def browser_tab(url):
    """Opens the page. Checks at the end that it showed no dialog, and asked only for its own open routes."""
    requested, refused, dialogs = [], [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        tab = browser.new_page(viewport=VIEWPORTS["desktop"])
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


def choose(tab, label, option, exact=True):
    expect(tab.get_by_role("option")).to_have_count(0)  # another list may still be fading out
    tab.get_by_label(label, exact=True).click()
    tab.get_by_role("option", name=option, exact=exact).click()


def screenshot(tab, name):
    """Saves NAME-desktop.png and NAME-phone.png, and each again in dark mode."""
    if folder := os.environ.get("SCREENSHOTS"):
        for view in _views(tab):
            tab.screenshot(path=Path(folder, f"{name}-{view}.png"), full_page=True, animations="disabled")


def illegible(tab):
    """Lists the texts that are too faint or are cut off, at either width, in light or dark mode."""
    return [f"{view}: {fault}" for view in _views(tab) for fault in tab.evaluate(_LEGIBILITY, LEAST_CONTRAST)]


def check_state(tab, name):
    """Takes the screenshots of a state of the page, and checks that all of its text can be read."""
    screenshot(tab, name)
    assert not (faults := illegible(tab)), "\n".join([name, *faults])


def _views(tab):
    """Shows the page in each view, and ends with the one that a tab opens in."""
    for device in ("phone", "desktop"):
        tab.set_viewport_size(VIEWPORTS[device])
        for scheme, suffix in (("dark", "-dark"), ("light", "")):
            tab.emulate_media(color_scheme=scheme)
            tab.evaluate(_TWO_FRAMES)  # for the page's scripts to follow
            yield device + suffix
