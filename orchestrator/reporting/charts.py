"""Loss curves, and the score against each searched key."""

import io
import math
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from orchestrator import text
from orchestrator.reporting.leaderboard import score_names
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.live_metrics import read_live
from orchestrator.run_folder.result import RunResult, Trial, can_win, scores_of
from workers.contract.protocol import StepRecord
from workers.sections import LOSS
from workers.storage import Folder

# Users' text is never read as mathematics.
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_STYLE |= {"axes.titlelocation": "left", "axes.titlesize": 10, "svg.fonttype": "none", "svg.hashsalt": "0"}
_LOOKS: dict[str, dict[str, Any]] = {
    "best": {"color": "#d9480f", "zorder": 4},
    "finished": {"color": "#1971c2", "zorder": 3},
    "running": {"color": "#2f9e44", "zorder": 3},
    "not finished": {"color": "#adb5bd", "zorder": 2},
}
_MOST_POINTS = 200
_COLUMNS = 3


class _Chart(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a plain Figure only once pyplot has been used."""
        return drawn(self, "png")


def drawn(figure: Figure, kind: str) -> bytes:
    with rc_context(_STYLE), io.BytesIO() as file:
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type")) if kind == "svg" else None
        figure.savefig(file, format=kind, metadata=blank)
        return file.getvalue()


def overview(run: RunResult) -> Figure:
    scored = [trial for trial in run.trials if can_win(trial) and trial.eval_loss is not None]
    keys = list(text.searched_keys(trial.params for trial in scored))
    rows = math.ceil(len(keys) / _COLUMNS)
    with rc_context(_STYLE):
        figure = _Chart(figsize=(9.6, 3.3 + 2.7 * rows), layout="constrained")
        panels: Any = figure.subfigures(2, height_ratios=[3.3, 2.7 * rows]) if keys else [figure]
        _curves(panels[0], run)
        if keys:
            grid = panels[1].subplots(rows, min(len(keys), _COLUMNS), sharey=True, squeeze=False)
            for axes, key in zip(grid.flat, keys, strict=False):
                _against(axes, run, [trial for trial in scored if key in trial.params], key)
            for axes in grid.flat[len(keys) :]:
                axes.set_visible(False)
    return figure


def _kind(run: RunResult, trial: Trial) -> str:
    if trial.status == run.status == "running":
        return "running"
    return "best" if trial == run.best else "finished" if trial.status == "finished" else "not finished"


def _curves(panel: Any, run: RunResult) -> None:
    histories = {trial: state.history for trial, state in Journal(Folder(run.path)).trials.items()}
    for id_, steps in read_live(Folder(run.path))[0].items() if run.status != "finished" else []:
        recorded = histories.get(id_, [])
        histories[id_] = recorded + [record for record in steps if record["step"] > len(recorded)]
    # A diverged trial's curve would flatten all the others.
    shown = [trial for trial in run.trials if trial.status != "diverged" or not run.best]
    names = [
        "loss",
        *dict.fromkeys([LOSS] * (LOSS in score_names(run)) + [run.metric] if run.data.eval_rows else []),
    ]
    for axes, name in zip(panel.subplots(1, len(names), sharex=True, squeeze=False).flat, names, strict=True):
        base = scores_of(run.base).get(name)
        for trial in shown:
            points = _points(histories[trial.id], name)
            if points := [(0.0, base)] * (base is not None) + points:
                marker = "o" if name != "loss" or len(points) == 1 else None
                axes.plot(
                    *zip(*points, strict=True), marker=marker, ms=3, lw=1.3, **_LOOKS[_kind(run, trial)]
                )
        titles = {"loss": "Training loss", LOSS: "Held-out loss"}
        axes.set(title=titles.get(name, f"Held-out {name}"), xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.25)
    kinds = [kind for kind in _LOOKS if any(_kind(run, trial) == kind for trial in shown)]
    if len(kinds) > 1 and run.best:
        labels = [f"{run.best.id}, best" if kind == "best" else kind for kind in kinds]
        panel.axes[0].legend([Line2D([], [], **_LOOKS[kind]) for kind in kinds], labels, frameon=False)


def _points(history: list[StepRecord], name: str) -> list[tuple[float, Any]]:
    """A long curve is averaged over windows."""
    points = [(record["step"], record[name]) for record in history if record.get(name) is not None]
    size = max(1, math.ceil(len(points) / _MOST_POINTS))
    windows = [points[start : start + size] for start in range(0, len(points), size)]
    return [(window[-1][0], sum(value for _, value in window) / len(window)) for window in windows]


def _against(axes: Any, run: RunResult, trials: list[Trial], key: str) -> None:
    values = [trial.params[key] for trial in trials]
    if all(type(value) in (int, float) for value in values):
        places, distinct = values, sorted(set(values))
        if distinct[0] > 0 and distinct[-1] / distinct[0] >= 8:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(
                LogLocator(subs=(1, 2, 5) if distinct[-1] < 100 * distinct[0] else (1,))
            )
            axes.xaxis.set_major_formatter(FuncFormatter(lambda number, _: f"{number:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        if len(distinct) <= 4:
            axes.set_xticks(distinct, [f"{value:g}" for value in distinct])
            axes.set_xticks([], minor=True)
    else:
        labels = list(dict.fromkeys(map(text.value, values)))
        places = [labels.index(text.value(value)) for value in values]
        axes.set_xticks(range(len(labels)), [label[:24] for label in labels], rotation=20, ha="right")
    for place, trial in zip(places, trials, strict=True):
        axes.scatter(place, scores_of(trial)[run.metric], s=30, **_LOOKS[_kind(run, trial)])
    axes.set(title=f"{text.heading(run.metric)} by {key}", xlabel=key)
    axes.margins(0.12)
    axes.grid(alpha=0.25)
