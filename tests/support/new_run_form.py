"""Steps through the page's New run tab, in a browser."""

import csv

from playwright.sync_api import expect

from tests.support.browser import press


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def upload(tab, file):
    """Gives the form a data file, in place of any that it has."""
    if tab.locator("#data .file-preview").count():
        tab.locator("#data").get_by_label("Clear").click()
        expect(tab.locator("#file-note")).to_have_text("")
    tab.locator("#data input[type=file]").set_input_files(file)
    expect(tab.locator("#file-note")).not_to_have_text("")


def dropdown(tab, label):
    return tab.get_by_label(label, exact=True)


def preview(tab, expected="Ready"):
    press(tab, "Preview")
    expect(tab.locator("#message")).to_contain_text(expected)


def start(tab):
    preview(tab)
    press(tab, "Start")
