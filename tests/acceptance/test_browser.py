"""A run that is watched, cancelled and resumed from the page, in a real browser."""

import base64
import json
import re
import shutil

import psutil
import pytest
from playwright.sync_api import expect

from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_processes import RunProcesses
from tests.support import tiny as tiny_data
from tests.support.browser import CHROMIUM, browser_tab, check_state, press
from tests.support.commands import title
from tests.support.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]

RUNNING_COLOUR = b"#2f9e44"
# Notes each status that the page shows, however briefly.
WATCH_STATUSES = """() => {
  window.statuses = [];
  new MutationObserver(() => {
    const status = document.querySelector("#status .status")?.textContent;
    if (status && status !== statuses.at(-1)) statuses.push(status);
  }).observe(document.body, { childList: true, subtree: true, characterData: true });
}"""


@pytest.fixture
def url(command, tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path / "tiny")
    tiny_data.write_jsonl(tmp_path / "words.jsonl", tiny_data.rows(40))
    server = command("ui", "--port", port := free_port())
    server.until(lambda: "The page is at" in server.stdout)
    yield f"http://127.0.0.1:{port}"
    processes = RunProcesses(PathPolicy(tmp_path / "runs", ()))
    if name := processes.active():  # which would outlive the server
        processes.cancel(name)
    assert "Traceback" not in server.stderr, server.stderr


def start(folder, **sections):
    tree = {"name": "words", "output": str(folder / "runs"), "model": {"name": str(folder / "tiny")}}
    tree |= {"data": {"train": str(folder / "words.jsonl")}, "train": {"epochs": 40, "batch_size": 4}}
    RunProcesses(PathPolicy(folder / "runs", (folder,))).start(tree | sections)


def test_a_visitor_comes_back_to_a_run_and_cancels_and_resumes_it(url, tmp_path):
    with browser_tab(url) as tab:
        tab.get_by_role("tab", name="Runs").click()
        expect(tab.locator("#status")).to_contain_text("There are no runs yet")
        check_state(tab, "no-runs")
        start(tmp_path)
        tab.goto(url)
        status, log = tab.locator("#status .status"), tab.locator("#log textarea")
        expect(status).to_have_text("starting")
        check_state(tab, "starting")
        expect(tab.locator("#status .bar")).to_contain_text(re.compile(r"step [1-9]\d* of"))
        workers = _workers(tmp_path / "runs/.page/jobs/words/process.json")
        for worker in workers:  # so that the run is still under way, however slow the browser is
            worker.suspend()

        tab.goto(url)
        curves = tab.get_by_alt_text("Loss curves")
        expect(status).to_have_text("running")
        expect(curves).to_be_visible()
        assert RUNNING_COLOUR in base64.b64decode(curves.get_attribute("src").partition(",")[2])
        expect(log).to_have_value(re.compile("Before training"))
        check_state(tab, "running")

        tab.evaluate(WATCH_STATUSES)
        press(tab, "Cancel")
        expect(status).to_have_text("cancelling")
        check_state(tab, "cancelling")
        for worker in workers:
            worker.resume()
        expect(status).to_have_text("cancelled")
        expect(tab.locator(".board td").nth(1)).not_to_have_text("0")
        check_state(tab, "cancelled")
        earlier = log.input_value()
        press(tab, "Resume")
        expect(status).to_have_text("finished")
        expect(log).to_have_value(re.compile("Adapter:"))
        assert log.input_value().startswith(earlier) and "was cancelled" in earlier
        shown = [status for status in tab.evaluate("statuses") if status != "running"]
        assert shown == ["cancelling", "cancelled", "starting", "finished"]
        check_state(tab, "resumed-and-finished")


def test_a_run_that_is_cancelled_as_it_starts_or_cannot_start_says_which(url, tmp_path):
    with browser_tab(url) as tab:
        start(tmp_path)
        tab.goto(url)
        status = tab.locator("#status .status")
        expect(status).to_have_text("starting")
        tab.evaluate(WATCH_STATUSES)
        press(tab, "Cancel")
        expect(status).to_have_text("cancelled")
        assert set(tab.evaluate("statuses")) <= {"starting", "cancelling", "cancelled"}
        expect(tab.get_by_role("alert")).to_have_count(0)
        check_state(tab, "cancelled-at-the-start")

        tiny_data.write_jsonl(
            tmp_path / "words.jsonl", [{"prompt": "one", "completion": ""}, *tiny_data.rows(9)]
        )
        press(tab, "Resume")
        expect(status).to_have_text("did not start")
        expect(tab.get_by_role("alert")).to_contain_text(re.compile("line 1.*tick “Skip bad rows”"))
        check_state(tab, "did-not-start")


def test_a_failed_runs_error_names_the_pages_control(url, tmp_path):
    start(tmp_path, train={"lr": 1e30, "epochs": 2})
    with browser_tab(url) as tab:
        tab.get_by_role("tab", name="Runs").click()
        expect(tab.locator("#status .status")).to_have_text("failed")
        expect(tab.get_by_role("alert")).to_contain_text("Lower “Learning rate”")
        expect(tab.locator("#status")).to_contain_text('A trial marked "diverged"')
        expect(tab.get_by_role("button", name="Resume")).to_be_visible()
        check_state(tab, "failed")


def _workers(process_file):
    children = psutil.Process(json.loads(process_file.read_text())["pid"]).children(recursive=True)
    return [child for child in children if title(child).startswith("ray::RayTrainWorker")]
