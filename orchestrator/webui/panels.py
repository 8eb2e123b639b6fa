"""The page's HTML. All text is escaped by the templates, and none goes through Markdown or a toast."""

import base64
import threading
from dataclasses import replace
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from orchestrator.preflight.preview import ShownExample
from orchestrator.reporting import leaderboard as board
from orchestrator.reporting.charts import overview, render_figure
from orchestrator.run_folder.live_metrics import read_live
from orchestrator.webui.run_processes import PageRun
from workers.data.example import ImageFile
from workers.data.images.decode import decode, image_bytes
from workers.data.tokenize.encode import Dropped
from workers.storage import Folder

_DRAWING = threading.Lock()  # Matplotlib's settings are global
_MOST_DROPS = 3
_THUMBNAIL = (320, 160)


@cache
def _macros() -> Any:
    loader = PackageLoader(__package__)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template("panels.html").module


def message(words: str, kind: str = "note") -> str:
    return str(_macros().message(words, kind))


def examples(items: list[ShownExample | Dropped]) -> str:
    drops = [item.detail for item in items if isinstance(item, Dropped)][:_MOST_DROPS]
    shown = [(one, list(map(_thumbnail, one.images))) for one in items if isinstance(one, ShownExample)]
    return str(_macros().examples(shown, drops))


def _thumbnail(image: ImageFile) -> str:
    picture = decode(image.read())
    picture.thumbnail(_THUMBNAIL)
    return base64.b64encode(image_bytes(picture)).decode()


def standing(job: PageRun) -> str:
    """Its status, a bar for each running trial, and the leaderboard."""
    run, bars = job.run, []
    if run and run.status != "finished":
        steps, lengths = read_live(Folder(run.path))
        newest = {id_: records[-1]["step"] for id_, records in steps.items() if records}
        trials = [
            replace(one, steps=max(one.steps, newest.get(one.id, 0))) if one.status == "running" else one
            for one in run.trials
        ]
        bars = [
            (one.id, one.steps, lengths[one.id])
            for one in trials
            if one.status == "running" and one.id in lengths
        ]
        run, bars = replace(run, trials=trials), bars if job.status == "running" else []
    ending = job.log.rpartition("\n")[2] if job.status == "did not start" else ""
    board_ = (*board.leaderboard(run), [board.data_line(run.data), *board.verdict(run)]) if run else None
    return str(_macros().standing(job, bars, board_, ending))


def curves(job: PageRun) -> str:
    if not (job.run and job.run.trials):
        return ""
    with _DRAWING:
        picture = render_figure(overview(job.run), "svg")
    return str(_macros().picture(base64.b64encode(picture).decode()))
