"""The page, from start to end in a real browser. SCREENSHOTS names a folder for pictures of its states."""

import base64
import csv
import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import psutil
import pytest
import yaml
from peft import AutoPeftModelForCausalLM
from playwright.sync_api import expect

import orchestrator as orc
from tests.support import local, tiny_vision
from tests.support import tiny as tiny_data
from tests.support.browser import CHROMIUM, browser_tab
from tests.support.commands import eventually, is_loopback, sockets, title
from tests.support.finished import finished_run
from tests.support.hub import WRITER
from tests.support.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]

MARKUP = "<img src=x onerror=alert(1)> ${alert(2)} {{7*7}} **b**"


@pytest.fixture
def url(command, tiny, hub, tmp_path):
    shutil.copytree(tiny(), tmp_path / "models/tiny")
    with (tmp_path / "words.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["<b>cue</b>", "words"], [MARKUP, "no"], *map(dict.values, tiny_data.rows(40))]
        )
    hub_only = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_DISABLE_XET": "1",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_TOKEN": "",
    }
    server = command("ui", "--port", port := free_port(), "--folder", "models", **hub_only)
    server.until(lambda: "The page is at" in server.stdout)
    assert all(is_loopback(one.laddr) for one in sockets(server.family()))
    yield f"http://127.0.0.1:{port}"
    assert "Traceback" not in server.stderr, server.stderr


def test_a_visitor_trains_tries_and_takes_an_adapter(url, hub, tmp_path):
    with browser_tab() as tab:
        requested, dialogs = [], []
        tab.on("request", lambda request: requested.append(request.url))
        tab.on("dialog", lambda dialog: dialogs.append(dialog.message) or dialog.dismiss())
        tab.goto(url)
        _fill_in_the_form(tab, tmp_path)
        _follow_the_run(tab, url, tmp_path)
        _use_the_adapter(tab, hub, tmp_path)
    assert not dialogs
    assert all(address.startswith((url, "data:", "blob:")) for address in requested)


def test_a_visitor_previews_images_and_asks_about_one(url, seeing, tmp_path):
    shutil.copytree(seeing(), tmp_path / "models/seeing")
    rows, settings = tiny_vision.coloured(8), {"vision": {}, "train.lr": 0.02}
    model = orc.open_model(finished_run(seeing(), tmp_path, settings, rows, rows))
    tiny_vision.noise(0).save(image := tmp_path / "noise.png")
    with browser_tab() as tab:
        tab.goto(url)
        tab.get_by_role("tab", name="New run").click()
        tab.locator("input[type=file]").first.set_input_files(tmp_path / "train.jsonl")
        expect(tab.get_by_label("Image column")).to_have_value("image")
        _field(tab, "Model").fill("seeing")
        _press(tab, "Preview")
        expect(tab.get_by_alt_text("The row's image").first).to_be_visible()
        expect(tab.locator(".example").first).to_contain_text("<image>×4")
        _picture(tab, "8-images")
        tab.get_by_role("tab", name="Runs").click()
        tab.locator("#images input[type=file]").set_input_files(image)
        expect(tab.locator("#images .file-preview")).to_contain_text("noise")
        _field(tab, "Prompt").fill("one")
        _press(tab, "Compare answers")
        expect(_field(tab, "Base answer")).to_have_value(
            seen := model.generate("one", images=[image], base=True)
        )
        _picture(tab, "9-asked-about-an-image")
    assert seen != model.generate("one", base=True)


def _fill_in_the_form(tab, folder):
    _press(tab, "Start")
    expect(tab.get_by_role("alert")).to_contain_text("There is no data yet")
    _picture(tab, "1-no-data")
    tab.locator("input[type=file]").first.set_input_files(folder / "words.csv")
    expect(tab.get_by_label("Prompt column")).to_have_value("<b>cue</b>")
    _field(tab, "Model").fill(str(folder))
    _press(tab, "Preview")
    expect(tab.get_by_role("alert")).to_contain_text("is not a folder in")
    _picture(tab, "2-wrong-model")
    _field(tab, "Model").fill("tiny")
    _choose(tab, "Answer column", "<b>cue</b>")
    _press(tab, "Preview")
    expect(tab.get_by_role("alert")).to_contain_text("a column of its own")
    _choose(tab, "Answer column", "words")
    for label, value in {"Rank": 4, "Learning rate": 0.01, "Epochs": 40, "Batch size": 4}.items():
        _field(tab, label).fill(str(value))
    _press(tab, "Preview")
    expect(tab.locator(".example").first).to_contain_text(MARKUP)
    expect(tab.locator(".example mark").first).to_have_text("no<|end|>")
    _picture(tab, "3-preview")
    _press(tab, "Start")


def _follow_the_run(tab, url, folder):
    status = tab.locator("#standing .status")
    expect(status).to_have_text("starting")
    _picture(tab, "4-starting")
    expect(tab.locator("#standing .bar")).to_contain_text(re.compile(r"step [1-9]\d* of"))
    driver = psutil.Process(json.loads((folder / "runs/.page/jobs/words/process.json").read_text())["pid"])
    workers = [one for one in driver.children(recursive=True) if title(one).startswith("ray::RayTrainWorker")]
    for worker in workers:  # so that the run is still under way, however slow the browser is
        worker.suspend()
    tab.goto(url)
    expect(status).to_have_text("running")
    expect(tab.get_by_alt_text("Loss curves")).to_be_visible()
    assert (
        "#2f9e44"
        in base64.b64decode(
            tab.get_by_alt_text("Loss curves").get_attribute("src").partition(",")[2]
        ).decode()
    )
    expect(tab.locator("#log textarea")).to_have_value(re.compile("Before training"))
    _picture(tab, "5-running")
    _press(tab, "Cancel")
    eventually((folder / "runs/words/.cancel").exists)
    for worker in workers:
        worker.resume()
    expect(status).to_have_text("interrupted")
    expect(tab.locator(".board td").nth(1)).not_to_have_text("0")
    _picture(tab, "6-cancelled")
    _press(tab, "Resume")
    expect(status).to_have_text("finished")


def _use_the_adapter(tab, hub, folder):
    run = orc.open_run(folder / "runs/words")
    assert orc.load_spec(yaml.safe_load(tab.locator("#spec textarea").input_value())).lora.r == 4
    _field(tab, "Prompt").fill("3 one")
    _press(tab, "Compare answers")
    expect(_field(tab, "Tuned answer")).to_have_value(run.generate("3 one"))
    assert _field(tab, "Base answer").input_value() not in ("", run.generate("3 one"))

    _press(tab, "Prepare a download")
    with tab.expect_download() as download:
        tab.locator("#download a").click()
    zipfile.ZipFile(download.value.path()).extractall(folder / "taken")
    assert AutoPeftModelForCausalLM.from_pretrained(folder / "taken/words").active_peft_config.r == 4
    assert local.identical(local.tensors(folder / "taken/words"), local.tensors(run.best.path))

    tab.get_by_text("Push to the Hugging Face Hub").click()
    _field(tab, "Repository").fill("me/words")
    _press(tab, "Push")
    expect(tab.locator("#taken")).to_contain_text("needs a Hugging Face token")
    _picture(tab, "7-finished")
    _field(tab, "Token").fill(WRITER)
    _press(tab, "Push")
    expect(tab.locator("#taken")).to_contain_text("Pushed to")
    assert "adapter_model.safetensors" in hub.files("me/words")


def _field(tab, label):
    return tab.get_by_label(re.compile(rf"^\s*{label}\b(?! column)"))


def _press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def _choose(tab, label, option):
    tab.get_by_label(label).click()
    tab.get_by_role("option", name=option).click()


def _picture(tab, name):
    if folder := os.environ.get("SCREENSHOTS"):
        tab.screenshot(path=Path(folder, f"{name}.png"), full_page=True)
