"""The page in a real browser. The tests that train from it are in acceptance."""

import shutil

import pytest
from playwright.sync_api import expect

import orchestrator as orc
from tests.support import tiny_vision
from tests.support.browser import CHROMIUM, browser_tab, field, press, screenshot
from tests.support.finished import finished_run
from tests.support.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]


def test_a_visitor_previews_images_and_asks_about_one(seeing, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("GRADIO_TEMP_DIR", "")  # which the page sets
    shutil.copytree(seeing(), tmp_path / "models/seeing")
    rows, settings = tiny_vision.coloured(8), {"vision": {}, "train.lr": 0.02}
    model = orc.open_model(finished_run(seeing(), tmp_path, settings, rows, rows))
    tiny_vision.noise(0).save(image := tmp_path / "noise.png")
    page = orc.ui(output=tmp_path / "runs", folders=[tmp_path / "models"], port=free_port())
    with page, browser_tab(page.url) as tab:
        tab.get_by_role("tab", name="New run").click()
        tab.locator("input[type=file]").first.set_input_files(tmp_path / "train.jsonl")
        expect(tab.get_by_label("Image column")).to_have_value("image")
        field(tab, "Model").fill("seeing")
        press(tab, "Preview")
        expect(tab.get_by_alt_text("The row's image").first).to_be_visible()
        expect(tab.locator(".example").first).to_contain_text("<image>×4")
        screenshot(tab, "8-images")
        tab.get_by_role("tab", name="Runs").click()
        tab.locator("#images input[type=file]").set_input_files(image)
        expect(tab.locator("#images .file-preview")).to_contain_text("noise")
        field(tab, "Prompt").fill("one")
        press(tab, "Compare answers")
        expect(field(tab, "Base answer")).to_have_value(
            answer := model.generate("one", images=[image], base=True)
        )
        screenshot(tab, "9-asked-about-an-image")
    assert answer != model.generate("one", base=True)
    assert "Traceback" not in capfd.readouterr().err
