"""A gated model and pushing, from the page in a real browser, against the stand-in Hub."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import orchestrator as orc
from tests.support import tiny as tiny_data
from tests.support.browser import CHROMIUM, browser_tab, field, press, screenshot
from tests.support.hub import READER, WRITER
from tests.support.new_run_form import preview
from tests.support.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]

AWAITED = "Your request to access this model is awaiting a review"


def test_a_visitor_is_told_how_to_open_a_gated_model_and_how_to_push(
    hub, tiny, trained, tmp_path, monkeypatch
):
    monkeypatch.setenv("GRADIO_TEMP_DIR", "")  # which the page sets
    hub.commit("team/base", {file.name: file.read_bytes() for file in Path(tiny()).iterdir()})
    hub.commit("me/open", {".gitattributes": ""})
    tiny_data.write_jsonl(tmp_path / "rows.jsonl", tiny_data.rows(20))
    shutil.copytree(trained.path, tmp_path / "runs/job")
    page = orc.ui(output=tmp_path / "runs", folders=[tmp_path], port=free_port())
    with page, browser_tab(page.url) as tab:
        _preview_a_gated_model(tab, hub)
        _push(tab, hub)


def _preview_a_gated_model(tab, hub):
    hub.gated["team/base"] = AWAITED
    field(tab, "Model").fill("team/base")
    field(tab, "Or a file").fill("rows.jsonl")
    preview(tab, AWAITED)
    expect(tab.get_by_role("alert")).to_contain_text("A gated model needs the server's Hugging Face token")
    screenshot(tab, "gated")
    del hub.gated["team/base"]
    preview(tab)


def _push(tab, hub):
    def push(expected):
        press(tab, "Push")
        expect(tab.locator("#exported")).to_contain_text(expected)

    tab.get_by_role("tab", name="Runs").click()
    tab.get_by_text("Push to the Hugging Face Hub").click()
    field(tab, "Repository").fill("me/open")
    push("needs a Hugging Face token")
    field(tab, "Token").fill(WRITER)
    push("To push there, tick “Public”")
    screenshot(tab, "push-refused")
    field(tab, "Repository").fill("me/words")
    field(tab, "Token").fill(READER)
    push("Paste a token with write access under “Token”")
    field(tab, "Token").fill(WRITER)
    push("Tick “Merge into the base model”")
    field(tab, "Merge into the base model").check()
    assert hub.messages == []
    push(f"Pushed to {hub.url}/me/words")
    screenshot(tab, "pushed")
    assert "model.safetensors" in hub.files("me/words") and "me/words" in hub.tokens  # so it is private
    assert WRITER not in tab.locator("body").inner_text()
