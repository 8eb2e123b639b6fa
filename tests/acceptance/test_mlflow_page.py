"""A sweep in MLflow's own page, from the address that `dashboard` prints."""

import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from orchestrator.filenames import RESULT
from orchestrator.run_folder.folder import read_result, read_spec
from orchestrator.run_folder.result import Sample
from orchestrator.tracking import Tracker
from orchestrator.tracking.sync import PARENT
from tests.support.browser import CHROMIUM, browser_tab
from tests.support.finished import finished_run
from tests.support.processes import free_port
from workers.storage import Folder


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_opens_at_the_ranked_trials_and_shows_the_samples_as_a_table(tiny, tmp_path, command):
    folder = Folder(finished_run(tiny(), tmp_path).path)
    run, port = read_result(folder), free_port()
    losses = {"t001": 2.0, "t002": 1.0, "t003": 3.0}
    trials = [replace(run.best, id=id_, params={"lora.r": 4}, eval_loss=losses[id_]) for id_ in losses]
    run = replace(run, trials=trials, best=trials[1], samples=[Sample("<i>Asked</i>", "b", "c", "d")])
    (tracker := Tracker(folder, read_spec(folder), "id", None, pytest.fail)).finish(run, {})
    folder.write_json(RESULT, replace(run, mlflow_run_id=tracker.ids[PARENT]).to_dict())

    dashboard = command("dashboard", folder.parent.path, "--port", port)
    address = dashboard.until(lambda: re.search(r"http\S+", dashboard.stdout))[0]
    with browser_tab(f"http://127.0.0.1:{port}") as tab:
        tab.set_viewport_size({"width": 2000, "height": 900})
        tab.goto(address)
        for row, name in enumerate(["job/t002 (winner)", "job/t001", "job/t003"]):
            expect(tab.locator(f'[row-index="{row}"]').get_by_role("link", name=name)).to_be_visible()
        headers = tab.get_by_role("columnheader")
        for name in ("kept_eval_loss", "lora.r", "train.lr", "steps"):
            expect(headers.get_by_text(name, exact=True)).to_be_visible()
        expect(headers.get_by_text("Source", exact=True)).to_have_count(0)

        tab.get_by_role("link", name="job", exact=True).last.click()
        with tab.expect_popup() as samples:
            tab.get_by_role("link", name="Sample answers").click()
        expect(samples.value.get_by_role("cell", name="<i>Asked</i>")).to_be_visible()
    dashboard.process.terminate()
    dashboard.finish(130)
