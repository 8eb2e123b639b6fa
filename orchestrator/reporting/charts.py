"""Loss curves, and the score against each searched key."""

import io
import math
from collections.abc import Mapping
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from orchestrator.reporting.formatting import format_param, score_label, searched_keys
from orchestrator.reporting.leaderboard import score_names, score_title
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.live_metrics import read_live
from orchestrator.run_folder.result import RunResult, Trial, can_win, scores_of
from workers.contract.protocol import StepRecord
from workers.sections import LOSS
from workers.sections.eval_sets import loss_name
from workers.storage import Folder

# Users' text is never read as mathematics.
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_STYLE |= {"axes.titlelocation": "left", "axes.titlesize": 10, "svg.fonttype": "none", "svg.hashsalt": "0"}
_MARGINS = {"figure.constrained_layout.w_pad": 0.1, "figure.constrained_layout.h_pad": 0.1}  # inches
_TRIAL_STYLES: dict[str, dict[str, Any]] = {
    "best": {"color": "#d9480f", "zorder": 4},
    "finished": {"color": "#1971c2", "zorder": 3},
    "running": {"color": "#2f9e44", "zorder": 3},
    "not finished": {"color": "#adb5bd", "zorder": 2},
}
_MAX_POINTS = 200
_COLUMNS = 3


class _Chart(Figure):
    def _repr_png_(self) -> bytes:
        """Draws it for a notebook, which shows a plain Figure only once pyplot has been used."""
        return render_figure(self, "png")


def render_figure(figure: Figure, kind: str) -> bytes:
    with rc_context(_STYLE), io.BytesIO() as file:
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type")) if kind == "svg" else None
        figure.savefig(file, format=kind, metadata=blank)
        return file.getvalue()


def overview(run: RunResult) -> Figure:
    names, keys = _curve_names(run), list(searched_keys(trial.params for trial in _scored(run)))
    curve_rows, rows = math.ceil(len(names) / _COLUMNS), math.ceil(len(keys) / _COLUMNS)
    height = 0.6 + 2.7 * curve_rows
    with rc_context(_STYLE):
        figure = _Chart(figsize=(9.6, height + 2.7 * rows), layout="constrained")
        panels: Any = figure.subfigures(2, height_ratios=[height, 2.7 * rows]) if keys else [figure]
        grid = panels[0].subplots(curve_rows, math.ceil(len(names) / curve_rows), sharex=True, squeeze=False)
        for axes in grid.flat[len(names) :]:
            axes.remove()
        _plot_curves(list(grid.flat), run)
        if keys:
            grid = panels[1].subplots(rows, min(len(keys), _COLUMNS), sharey=True, squeeze=False)
            for axes, key in zip(grid.flat, keys, strict=False):
                _plot_against(axes, run, key, key)
            for axes in grid.flat[len(keys) :]:
                axes.set_visible(False)
    return figure


def separate_charts(run: RunResult, names: Mapping[str, str] = {}) -> list[Figure]:
    """The panels as figures that each fit a phone, for a web page. `names` are shown in place of keys."""
    settings = [trial.params for trial in _scored(run)]
    varied = [
        key
        for key in searched_keys(settings)
        if any(own.get(key) != settings[0].get(key) for own in settings)
    ]
    curves = len(_curve_names(run))
    with rc_context(_STYLE | _MARGINS):
        figures = [Figure(figsize=(3.6, 2.7), layout="constrained") for _ in range(curves + len(varied))]
        panels = [figure.subplots() for figure in figures]
        _plot_curves(panels[:curves], run)
        for axes, key in zip(panels[curves:], varied, strict=True):
            _plot_against(axes, run, key, names.get(key, key))
    return figures


def _scored(run: RunResult) -> list[Trial]:
    return [trial for trial in run.trials if can_win(trial) and trial.eval_loss is not None]


def _kind(run: RunResult, trial: Trial) -> str:
    if trial.status == run.status == "running":
        return "running"
    if trial == run.best:
        return "best"
    return "finished" if trial.status == "finished" else "not finished"


def _curve_names(run: RunResult) -> list[str]:
    scores = dict.fromkeys([LOSS, run.metric, *map(loss_name, run.sets)])
    return ["loss", *(name for name in scores if run.data.eval_rows and name in score_names(run))]


def _plot_curves(panels: list[Axes], run: RunResult) -> None:
    histories = {trial: state.history for trial, state in Journal(Folder(run.path)).trials.items()}
    if run.status != "finished":
        for trial_id, steps in read_live(Folder(run.path))[0].items():
            recorded = histories.get(trial_id, [])
            histories[trial_id] = recorded + [record for record in steps if record["step"] > len(recorded)]
    # A diverged trial's curve would flatten all the others.
    shown = [trial for trial in run.trials if trial.status != "diverged" or not run.best]
    last_step = max((record["step"] for trial in shown for record in histories[trial.id]), default=1)
    for axes, name in zip(panels, _curve_names(run), strict=False):
        first = scores_of(run.start or run.base).get(name)
        start = [] if first is None else [(0.0, first)]
        if run.start and (base := scores_of(run.base).get(name)) is not None:
            axes.axhline(base, label="base", color="#6c757d", ls="--", lw=1)
            axes.legend(frameon=False)
        for trial in shown:
            if points := start + _points(histories[trial.id], name):
                marker = "o" if name != "loss" or len(points) == 1 else None
                style = _TRIAL_STYLES[_kind(run, trial)]
                axes.plot(*zip(*points, strict=True), marker=marker, ms=3, lw=1.3, **style)
        axes.set(title="Training loss" if name == "loss" else score_title(run, name), xlabel="step")
        axes.set_xlim(-0.05 * last_step, 1.05 * last_step)
        axes.tick_params(labelbottom=True)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.25)
    kinds = [kind for kind in _TRIAL_STYLES if any(_kind(run, trial) == kind for trial in shown)]
    if len(kinds) > 1 and run.best:
        labels = [f"{run.best.id}, best" if kind == "best" else kind for kind in kinds]
        handles = [Line2D([], [], **_TRIAL_STYLES[kind]) for kind in kinds]
        panels[0].legend(handles, labels, frameon=False)


def _points(history: list[StepRecord], name: str) -> list[tuple[float, Any]]:
    """Returns a score's (step, value) points, averaged over windows if there are many."""
    points = [(record["step"], record[name]) for record in history if record.get(name) is not None]
    size = max(1, math.ceil(len(points) / _MAX_POINTS))
    windows = [points[start : start + size] for start in range(0, len(points), size)]
    return [(window[-1][0], sum(value for _, value in window) / len(window)) for window in windows]


def _plot_against(axes: Axes, run: RunResult, key: str, name: str) -> None:
    trials = [trial for trial in _scored(run) if key in trial.params]
    values = [trial.params[key] for trial in trials]
    if all(type(value) in (int, float) for value in values):
        positions, distinct = values, sorted(set(values))
        if distinct[0] > 0 and distinct[-1] / distinct[0] >= 8:
            axes.set_xscale("log")
            multiples = (1, 2, 5) if distinct[-1] < 100 * distinct[0] else (1,)
            axes.xaxis.set_major_locator(LogLocator(subs=multiples))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda number, _: f"{number:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        if len(distinct) <= 4:
            axes.set_xticks(distinct, [f"{value:g}" for value in distinct])
            axes.set_xticks([], minor=True)
    else:
        labels = list(dict.fromkeys(map(format_param, values)))
        positions = [labels.index(format_param(value)) for value in values]
        axes.set_xticks(range(len(labels)), [label[:24] for label in labels], rotation=20, ha="right")
    for position, trial in zip(positions, trials, strict=True):
        axes.scatter(position, scores_of(trial)[run.metric], s=30, **_TRIAL_STYLES[_kind(run, trial)])
    axes.set(title=f"{score_label(run.metric)} by {name}", xlabel=name)
    axes.margins(0.12)
    axes.grid(alpha=0.25)
