"""A run as HTML: a page that needs no other file, and a fragment for notebooks. All text is escaped."""

import os
from pathlib import Path

from orchestrator.filenames import SETTINGS, SETTINGS_FORMAT
from orchestrator.reporting.classes import classification_of
from orchestrator.reporting.formatting import load_template
from orchestrator.reporting.leaderboard import data_line, leaderboard, verdict
from orchestrator.reporting.worst_rows import worst_rows
from orchestrator.run_folder.folder import read_spec, spec_text
from orchestrator.run_folder.result import RunResult
from workers.contract.checkpoint import SCORED_ROWS
from workers.data.shards import read_table
from workers.errors import InputError
from workers.storage import Folder, is_remote


def fragment(run: RunResult) -> str:
    """Renders the leaderboard and its verdict."""
    headings, rows = leaderboard(run)
    return load_template("leaderboard.html").render(headings=headings, rows=rows, verdict=verdict(run))


def write_report(run: RunResult, path: str | os.PathLike[str] | None) -> Path:
    from orchestrator.reporting.charts import render_figure, separate_charts

    target = Path(path or (f"{run.name}.html" if is_remote(run.path) else run.path)).expanduser().absolute()
    target = target / "report.html" if target.is_dir() else target
    files = (render_figure(chart, "svg").decode() for chart in separate_charts(run))
    charts = [svg[svg.index("<svg") :] for svg in files]
    parts = {"leaderboard": fragment(run), "charts": charts, "data": data_line(run.data)}
    spec = read_spec(Folder(run.path))
    page = load_template("report.html").render(
        parts, run=run, class_tables=class_tables(run), worst=worst_rows(run, spec), spec=spec_text(spec)
    )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"{target} cannot be written ({error.strerror}). Name another file.") from None
    return target


def class_tables(run: RunResult) -> dict[str, list[list[str]]]:
    """The winner's results by class, if it is a classifier."""
    folder = Folder(run.path)
    if not (
        run.best and folder.has(SETTINGS) and (trial := folder / "trials" / run.best.id).has(SCORED_ROWS)
    ):
        return {}
    labels = tuple(folder.read_json(SETTINGS, SETTINGS_FORMAT).get("labels", ()))
    return classification_of(read_table(trial, SCORED_ROWS), labels).tables() if labels else {}
