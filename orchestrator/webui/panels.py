"""The page's HTML. All text is escaped by the templates, and none goes through Markdown or a toast."""

import base64
import threading
from dataclasses import replace
from typing import Any

from orchestrator.preflight.preview import PreviewExample
from orchestrator.reporting.charts import overview, render_figure
from orchestrator.reporting.formatting import load_template
from orchestrator.reporting.leaderboard import data_line, leaderboard, verdict
from orchestrator.run_folder.live_metrics import read_live
from orchestrator.webui.run_processes import PageRun
from workers.data.example import ImageFile
from workers.data.images.decode import decode, image_bytes
from workers.data.tokenize.encode import Dropped
from workers.storage import Folder

Updates = dict[Any, Any]  # from a Gradio component to its value, or to a `gr.update`

_MACROS: Any = load_template("panels.html", __package__).module
_DRAWING = threading.Lock()  # Matplotlib's settings are global
_MAX_DROPS = 3
_THUMBNAIL = (320, 160)


def message(text: str, kind: str = "note") -> str:
    return str(_MACROS.message(text, kind))


def examples(items: list[PreviewExample | Dropped]) -> str:
    drops = [item.detail for item in items if isinstance(item, Dropped)][:_MAX_DROPS]
    shown = [(item, list(map(_thumbnail, item.images))) for item in items if isinstance(item, PreviewExample)]
    return str(_MACROS.examples(shown, drops))


def _thumbnail(image: ImageFile) -> str:
    decoded = decode(image.read())
    decoded.thumbnail(_THUMBNAIL)
    return base64.b64encode(image_bytes(decoded)).decode()


def status(page_run: PageRun) -> str:
    """Renders a run's status, a bar for each running trial, and the leaderboard."""
    if not (run := page_run.run):
        return str(_MACROS.status(page_run))
    steps, lengths = read_live(Folder(run.path))
    trials = list(run.trials)
    for index, trial in enumerate(trials):
        if trial.status == "running" and steps.get(trial.id):
            trials[index] = replace(trial, steps=max(trial.steps, steps[trial.id][-1]["step"]))
    run = replace(run, trials=trials)
    lines = [data_line(run.data), *verdict(run)]
    return str(_MACROS.status(page_run, trials, lengths, *leaderboard(run), lines))


def curves(page_run: PageRun) -> str:
    if not (page_run.run and page_run.run.trials):
        return ""
    with _DRAWING:
        svg = render_figure(overview(page_run.run), "svg")
    return str(_MACROS.curves(base64.b64encode(svg).decode()))
