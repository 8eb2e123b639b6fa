"""A run that is watched, cancelled and resumed from the page, in a real browser."""

import base64
import json
import re
import shutil

import psutil
import pytest
from playwright.sync_api import expect

from tests.support import tiny as tiny_data
from tests.support.browser import CHROMIUM, browser_tab, field, press, screenshot
from tests.support.commands import eventually, title
from tests.support.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]

RUNNING_COLOUR = b"#2f9e44"


def test_a_visitor_comes_back_to_a_run_and_cancels_and_resumes_it(command, tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path / "tiny")
    tiny_data.write_jsonl(tmp_path / "words.jsonl", tiny_data.rows(40))
    server = command("ui", "--port", port := free_port())
    server.until(lambda: "The page is at" in server.stdout)
    with browser_tab(url := f"http://127.0.0.1:{port}") as tab:
        settings = {"Or a file": "words.jsonl", "Model": "tiny", "Epochs": "40", "Batch size": "4"}
        for label, value in settings.items():
            field(tab, label).fill(value)
        expect(tab.get_by_label("Prompt column")).to_have_value("prompt")
        press(tab, "Start")
        expect(tab.locator("#status .bar")).to_contain_text(re.compile(r"step [1-9]\d* of"))
        workers = _workers(tmp_path / "runs/.page/jobs/words/process.json")
        for worker in workers:  # so that the run is still under way, however slow the browser is
            worker.suspend()

        tab.goto(url)
        status, curves = tab.locator("#status .status"), tab.get_by_alt_text("Loss curves")
        expect(status).to_have_text("running")
        expect(curves).to_be_visible()
        assert RUNNING_COLOUR in base64.b64decode(curves.get_attribute("src").partition(",")[2])
        expect(tab.locator("#log textarea")).to_have_value(re.compile("Before training"))
        screenshot(tab, "5-running")

        press(tab, "Cancel")
        eventually((tmp_path / "runs/words/.cancel").exists)
        for worker in workers:
            worker.resume()
        expect(status).to_have_text("interrupted")
        expect(tab.locator(".board td").nth(1)).not_to_have_text("0")
        screenshot(tab, "6-cancelled")
        press(tab, "Resume")
        expect(status).to_have_text("finished")
    assert "Traceback" not in server.stderr, server.stderr


def _workers(process_file):
    children = psutil.Process(json.loads(process_file.read_text())["pid"]).children(recursive=True)
    return [child for child in children if title(child).startswith("ray::RayTrainWorker")]
