"""The page's HTML. All text is escaped by the templates, and none goes through Markdown or a toast."""

import base64
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from orchestrator.inference.reports.comparison import Comparison
from orchestrator.reporting.charts import render_figure, separate_charts
from orchestrator.reporting.formatting import format_param, load_template, score_label, searched_keys
from orchestrator.reporting.html import class_tables
from orchestrator.reporting.leaderboard import data_line, leaderboard, verdict
from orchestrator.reporting.worst_rows import worst_rows
from orchestrator.run_folder.folder import read_spec
from orchestrator.run_folder.live_metrics import read_live
from orchestrator.run_folder.result import RunResult
from orchestrator.webui.messages import LABELS
from orchestrator.webui.run_log import last_words
from orchestrator.webui.run_processes import PageRun
from workers.storage import Folder

Updates = dict[Any, Any]  # from a Gradio component to its value, or to a `gr.update`
Reword = Callable[[str], str]  # a message, so that it names the page's controls

_MACROS: Any = load_template("panels.html", __package__).module
_DRAWING = threading.Lock()  # Matplotlib's settings are global
_STATUSES = {
    "starting": "It is loading the model and preparing the data, which can take a few minutes.",
    "running": "It is training, and goes on if you close this page.",
    "cancelling": "It is saving its work and shutting down.",
    "cancelled": "It was cancelled before its end.",
    "interrupted": "Its process was ended from outside, as by a restart of the machine.",
    "finished": "Training is done, and the tuned model is ready to use.",
    "failed": "An error ended it.",
    "did not start": "It ended before any training.",
}
_SETTINGS = {key: label.lower() for key, label in LABELS.items()}
_NO_LAST_WORDS = "Its process ended with no message, as when the machine restarts or runs out of memory."


def message(text: str, kind: str = "note") -> str:
    return str(_MACROS.message(text, kind))


def legend(text: str) -> str:
    return str(_MACROS.legend(text))


def progress(stage: str) -> str:
    """Renders a stage of work, with a bar that is filled as far as its count of rows."""
    found = re.search(r": (\d+) of (\d+) row", stage.replace(",", ""))
    return str(_MACROS.progress(stage, *(found.groups() if found else ())))


def status(page_run: PageRun, reword: Reword) -> str:
    """Renders a run's status and error, a bar for each running trial, and the leaderboard."""
    run, problem = page_run.run, ""
    if page_run.status == "did not start":
        problem = last_words(page_run.log).removeprefix(f"{page_run.name}: ") or _NO_LAST_WORDS
    elif run and page_run.status == "failed":
        problem = run.error or ""
    heading = _MACROS.heading(page_run, _meaning(page_run), reword(problem))
    if not run:
        return str(heading)
    steps, lengths = read_live(Folder(run.path))
    trials = list(run.trials)
    for index, trial in enumerate(trials):
        if trial.status == "running" and steps.get(trial.id):
            trials[index] = replace(trial, steps=max(trial.steps, steps[trial.id][-1]["step"]))
    run = replace(run, trials=trials, status=page_run.status)
    running = [trial for trial in trials if run.status == trial.status == "running" and trial.id in lengths]
    lines = [reword(line) for line in (data_line(run.data), *verdict(run)) if line != run.error]
    headings, rows = leaderboard(run)
    for column, key in enumerate(searched_keys(trial.params for trial in trials), 1):
        headings[column] = _SETTINGS.get(key, headings[column])
    return str(heading + _MACROS.trials(running, lengths, headings, rows, _key(run), lines))


def _meaning(page_run: PageRun) -> str:
    meaning = _STATUSES[page_run.status]
    if not page_run.is_the_pages and page_run.status in ("cancelled", "interrupted", "failed"):
        return f"{meaning} It was started by a command, and that command resumes it."
    if not page_run.can_resume:
        return meaning
    if page_run.status in ("failed", "did not start"):
        return f"{meaning} “Resume” tries again with the same settings. To change them, start a new run."
    return f"{meaning} “Resume” goes on from where it was."


def _key(run: RunResult) -> str:
    """Says how to read the leaderboard."""
    direction = "lower" if run.mode == "min" else "higher"
    key = "Each trial is one training of the model, and “base” is the model before it."
    if run.data.eval_rows:
        key += f" Scores are on held-out rows, and a {direction} {score_label(run.metric)} is better."
    return key


def curves(page_run: PageRun) -> str:
    if not (page_run.run and page_run.run.trials):
        return ""
    with _DRAWING:
        charts = separate_charts(page_run.run, _SETTINGS)
        files = [base64.b64encode(render_figure(chart, "svg")).decode() for chart in charts]
    titles = ["Loss curves", *(chart.axes[0].get_title("left") for chart in charts[1:])]
    return str(_MACROS.curves(zip(titles, files, strict=True)))


def mistakes(run: RunResult) -> str:
    """Renders the winner's worst held-out rows, and a classifier's results by class."""
    return str(_MACROS.mistakes(worst_rows(run, read_spec(Folder(run.path))), class_tables(run)))


def answers(summary: str, notes: list[str], rows: list[dict[str, Any]]) -> str:
    return str(_MACROS.answers(summary, notes, rows))


def comparison(found: Comparison, a: str, b: str, reword: Reword) -> str:
    """`a` and `b` are the runs' names."""
    lines = [reword(line) for line in (*found.row_lines(), *found.notes, *found.interval_lines())]
    settings = [["setting", "A", "B"]]
    for key, values in found.settings.items():
        shown = ("–" if value is None else format_param(value) for value in values.values())
        settings.append([_SETTINGS.get(key, key), *map(reword, shown)])
    examples = {side: [row for row in found.changes.rows if row["better"] == side] for side in "AB"}
    return str(_MACROS.comparison(found, a, b, reword(found.verdict.text), lines, settings, examples))
