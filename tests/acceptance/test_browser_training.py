"""The page, from an upload to a pushed adapter, in a real browser."""

import csv
import re
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pytest
import yaml
from peft import AutoPeftModelForCausalLM
from playwright.sync_api import expect

import orchestrator as orc
from tests.support import local
from tests.support import tiny as tiny_data
from tests.support.browser import CHROMIUM, browser_tab, choose, field, press, screenshot
from tests.support.commands import is_loopback, sockets
from tests.support.hub import READER, WRITER
from tests.support.new_run_form import dropdown, preview, start, upload
from tests.support.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]

MARKUP = "<img src=x onerror=alert(1)> ${alert(2)} {{7*7}} **b**"


def _hub_only(hub, folder, token):
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_DISABLE_XET": "1",
        "HF_HOME": str(folder / "hf"),
        "HF_TOKEN": token,
    }


@pytest.fixture
def url(command, tiny, hub, tmp_path):
    shutil.copytree(tiny(), tmp_path / "models/tiny")
    with (tmp_path / "words.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["<b>cue</b>", "words"], [MARKUP, "no"], *map(dict.values, tiny_data.rows(40))]
        )
    hub_only = _hub_only(hub, tmp_path, token="")
    server = command(
        "ui", "--port", port := free_port(), "--folder", "models", ORCHESTRATOR_LOGIN="ada:sesame", **hub_only
    )
    server.until(lambda: "The page is at" in server.stdout)
    assert all(is_loopback(connection.laddr) for connection in sockets(server.family()))
    yield f"http://127.0.0.1:{port}"
    assert "Traceback" not in server.stderr, server.stderr


def test_a_visitor_trains_tries_and_takes_an_adapter(url, hub, tmp_path):
    with browser_tab(url) as tab:
        tab.locator("input[type=text]").fill("ada")
        tab.locator("input[type=password]").fill("sesame")
        press(tab, "Login")
        _fill_in_the_form(tab, tmp_path)
        _follow_the_run(tab)
        _use_the_adapter(tab, hub, tmp_path)


def _fill_in_the_form(tab, folder):
    press(tab, "Start")
    expect(tab.get_by_role("alert")).to_contain_text("There is no data yet")
    screenshot(tab, "1-no-data")
    tab.locator("input[type=file]").first.set_input_files(folder / "words.csv")
    expect(tab.get_by_label("Prompt column")).to_have_value("<b>cue</b>")
    field(tab, "Model").fill(str(folder))
    press(tab, "Preview")
    expect(tab.get_by_role("alert")).to_contain_text("is not a folder in")
    screenshot(tab, "2-wrong-model")
    field(tab, "Model").fill("tiny")
    choose(tab, "Answer column", "<b>cue</b>")
    press(tab, "Preview")
    expect(tab.get_by_role("alert")).to_contain_text("a column of its own")
    choose(tab, "Answer column", "words")
    for label, value in {"Rank": 4, "Learning rate": 0.01, "Epochs": 4, "Batch size": 4}.items():
        field(tab, label).fill(str(value))
    preview(tab)
    expect(tab.locator(".example").first).to_contain_text(MARKUP)
    expect(tab.locator(".example mark").first).to_have_text("no<|end|>")
    screenshot(tab, "3-preview")
    press(tab, "Start")


def _follow_the_run(tab):
    status = tab.locator("#status .status")
    expect(status).to_have_text("starting")
    screenshot(tab, "4-starting")
    expect(status).to_have_text("finished")
    expect(tab.get_by_alt_text("Loss curves")).to_be_visible()
    expect(tab.locator("#log textarea")).to_have_value(re.compile("Before training"))


def _use_the_adapter(tab, hub, folder):
    run = orc.open_run(folder / "runs/words")
    assert orc.load_spec(yaml.safe_load(tab.locator("#spec textarea").input_value())).lora.r == 4
    field(tab, "Prompt").fill("3 one")
    press(tab, "Compare answers")
    expect(field(tab, "Tuned answer")).to_have_value(run.generate("3 one"))
    assert field(tab, "Base answer").input_value() not in ("", run.generate("3 one"))

    press(tab, "Prepare a download")
    with tab.expect_download() as download:
        tab.locator("#download a").click()
    zipfile.ZipFile(download.value.path()).extractall(folder / "taken")
    assert AutoPeftModelForCausalLM.from_pretrained(folder / "taken/words").active_peft_config.r == 4
    assert local.identical(local.tensors(folder / "taken/words"), local.tensors(run.best.path))

    tab.get_by_text("Push to the Hugging Face Hub").click()
    field(tab, "Repository").fill("me/words")
    press(tab, "Push")
    expect(tab.locator("#exported")).to_contain_text("needs a Hugging Face token")
    screenshot(tab, "7-finished")
    field(tab, "Token").fill(WRITER)
    tab.get_by_label("Merge into the base model").check()
    press(tab, "Push")
    expect(tab.locator("#exported")).to_contain_text("Pushed to")
    assert "model.safetensors" in hub.files("me/words")


@pytest.mark.parametrize(("task", "label"), [("dpo", "DPO"), ("grpo", "GRPO"), ("pretrain", "pretraining")])
def test_each_task_trains_a_hub_model_on_a_sheet_with_a_bad_row(command, tiny, hub, tmp_path, task, label):
    hub.commit("team/base", {file.name: file.read_bytes() for file in Path(tiny()).iterdir()})
    hub.tokens["team/base"] = READER  # so the run's process needs the server's token too
    book = openpyxl.Workbook()
    rows = [[*row.values(), "sun sun"] for row in tiny_data.rows(12)]
    for sheet, own in ((book.active, rows[:3]), (book.create_sheet("wanted"), [*rows, ["", "yes", "no"]])):
        for row in [["prompt", "chosen", "rejected"], *own]:
            sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    server = command("ui", "--port", port := free_port(), **_hub_only(hub, tmp_path, READER))
    server.until(lambda: "The page is at" in server.stdout)
    with browser_tab(f"http://127.0.0.1:{port}") as tab:
        upload(tab, tmp_path / "book.xlsx")
        choose(tab, "Sheet", "wanted")
        expect(dropdown(tab, "Chosen column")).to_have_value("chosen")
        choose(tab, "Task", label, exact=False)
        if task == "grpo":
            choose(tab, "Answer column", "chosen")
        for name, value in {"Model": "team/base", "Epochs": "1", "Batch size": "4"}.items():
            field(tab, name).fill(value)
        preview(tab, "row 14")
        field(tab, "Skip bad rows").check()
        start(tab)
        expect(tab.locator("#status .status")).to_have_text("finished")
    run = orc.open_run(tmp_path / "runs/book")
    assert orc.load_spec(tmp_path / "runs/book/spec.yaml").task == task
    assert (run.data.rows_read, sum(run.data.dropped.values())) == (13, 1)
    assert "Traceback" not in server.stderr, server.stderr
