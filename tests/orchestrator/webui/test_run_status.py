"""A run's status, log and messages on the page. A stand-in for its process holds each state still."""

import json
import os
import shutil
from dataclasses import replace
from functools import partial

import pytest

from orchestrator.run_folder.lock import CANCEL, lock_run
from orchestrator.webui import panels, run_log
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_messages import run_message
from orchestrator.webui.run_processes import RunProcesses
from tests.orchestrator.reporting.test_reporting import TRIALS, made_up
from tests.support.commands import eventually
from workers.storage import Folder


class PageJob:
    """A run that the page started, whose process echoes its input, and ends only when that is closed."""

    def __init__(self, folder, monkeypatch):
        self.policy = PathPolicy(folder / "runs", (folder,))
        self.processes, self.folder = RunProcesses(self.policy), folder / "runs/job"
        self._result = made_up(folder / "made-up", TRIALS[:1])
        (script := folder / "python").write_text(f"#!/bin/sh\ntrap '' TERM\nexec cat {folder}/pipe\n")
        script.chmod(0o755)
        os.mkfifo(folder / "pipe")
        monkeypatch.setattr("sys.executable", str(script))
        self._pipe_path = folder / "pipe"
        self.processes.start({"name": "job"})
        self._pipe = self._pipe_path.open("w")

    def resume(self):
        self.processes.resume("job")
        self._pipe = self._pipe_path.open("w")

    def report(self, status, error=None):
        shutil.copytree(self._result.path, self.folder, dirs_exist_ok=True)
        result = replace(self._result, status=status, error=error)
        (self.folder / "result.json").write_text(json.dumps(result.to_dict()))

    def end(self, words=""):
        if not self._pipe.closed:
            self._pipe.write(words)
        self._pipe.close()
        eventually(lambda: not self.processes.active())

    def read(self):
        return self.processes.read("job")

    def html(self):
        return panels.status(self.read(), partial(run_message, policy=self.policy))


@pytest.fixture
def job(tmp_path, monkeypatch):
    job = PageJob(tmp_path, monkeypatch)
    yield job
    job.end()


def test_a_cancelled_run_is_cancelling_until_its_process_ends_and_a_resume_keeps_its_log(job):
    statuses = [job.read().status]
    with lock_run(Folder(str(job.folder))):
        job.report("running")
        statuses.append(job.read().status)
        (job.folder / CANCEL).touch()
        statuses.append(job.read().status)
        job.report("interrupted")
    statuses.append(job.read().status)
    assert not job.read().can_resume
    job.end("the first start\n")
    statuses.append(job.read().status)
    job.resume()
    statuses.append(job.read().status)
    job.report("finished")
    job.end("the second\n")
    assert statuses == ["starting", "running", "cancelling", "cancelling", "cancelled", "starting"]
    assert (job.read().status, job.read().log) == (
        "finished",
        "the first start\n\n――― Resumed ―――\nthe second",
    )


def test_a_run_that_is_cancelled_as_it_starts_is_not_one_that_could_not_start(job):
    job.processes.cancel("job")
    assert job.read().status == "cancelling"
    job.end("Interrupted.\n")
    assert (job.read().status, job.read().can_resume) == ("cancelled", True)
    job.resume()
    job.end("[    2s] Checking the inputs\n\njob: A fault.\nRaise data.max_length.\n")
    assert job.read().status == "did not start"
    assert ">A fault.\nRaise “Length limit”.</p>" in job.html()


def test_a_killed_run_is_interrupted_and_a_resume_that_ends_at_once_says_so(job):
    job.report("running")
    job.end("An earlier error.\n")
    assert job.read().status == "interrupted"
    job.resume()
    job.end()
    assert job.read().status == "did not start"
    assert "with no message" in job.html() and "An earlier error" not in job.html()


def test_a_failed_run_is_failed_while_its_process_ends(job):
    job.report("failed", "Lower train.lr. The same command resumes it.")
    assert (job.read().status, job.read().can_resume) == ("failed", False)
    assert job.html().count("Lower “Learning rate”. Pressing “Resume” resumes it.") == 1


def test_a_long_log_says_where_its_start_is_and_keeps_its_place_as_it_grows(tmp_path):
    log, lines = tmp_path / "log.txt", [f"line {number}\n" for number in range(15_000)]
    log.write_text("".join(lines))
    before = run_log.read_end(log)
    note, first, *_, last = before.splitlines(keepends=True)
    assert str(log) in note and first in lines[1:] and last == "line 14999"
    log.write_text("".join([*lines, "one more"]))
    assert run_log.read_end(log) == before + "\none more"


def test_an_option_becomes_its_control_unless_it_is_in_the_users_text(tmp_path):
    policy = PathPolicy(tmp_path, ())
    text = f'{policy.transfers}/0a1b/a.csv: --column is "--sheet". Run the same command again.'
    reworded = run_message(text, policy, again="Go")
    assert reworded == 'a.csv: “Column to answer” is "--sheet". Press “Go” again.'


def test_the_log_names_the_pages_controls_and_leaves_a_samples_text_alone(tmp_path):
    advice = "Fill it in, or set data.bad_rows: skip."
    sample = [f"prompt     {advice}", f"           {advice}", ""]
    log = "\n".join([*sample, advice, "Interrupted. Run the same command to resume."])
    shown = run_log.reworded(log, partial(run_message, policy=PathPolicy(tmp_path, (tmp_path,))))
    reworded = ["Fill it in, or tick “Skip bad rows”.", "Stopped. Press “Resume” to go on."]
    assert shown.split("\n") == [*sample, *reworded]
