"""Scores, hyperparameters, tables and templates, written the same way in every report."""

import html
import json
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template, select_autoescape
from rich.table import Table

from workers.sections import LOSS, REWARD, Params

STATUS_STYLES = {"finished": "green", "stopped": "dim", "diverged": "yellow", "failed": "red"}
# An underscore inside a word is plain text, and so is a list marker that has no space after it.
_MARKDOWN = re.compile(r"[\\`*~|$#\[\]]|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )")


@cache
def load_template(name: str, package: str = __package__) -> Template:
    """Loads a file from a package's `templates` folder. Values are escaped if its name ends in .html."""
    loader, escape = PackageLoader(package), select_autoescape()
    environment = Environment(loader=loader, autoescape=escape, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["markdown"] = markdown_text
    return environment.get_template(name)


def markdown_text(value: object) -> str:
    """Escapes a value so that Markdown shows it as it is, on one line, with no HTML, link or formula."""
    return html.escape(_MARKDOWN.sub(r"\\\g<0>", " ".join(str(value).split())), quote=False)


def plain_table(*headers: str, left: Iterable[str] = ("trial", "status")) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for header in headers:
        table.add_column(header, justify="left" if header in left else "right", no_wrap=True)
    return table


def format_param(value: Any) -> str:
    if isinstance(value, float):  # which a searcher of the user's does not round
        value = float(f"{value:.6g}")
    return value if isinstance(value, str) else json.dumps(value)


def format_score(score: float | None) -> str:
    if score is None:
        return "–"
    return f"{score:z.4f}" if abs(score) < 1e4 else f"{score:.2e}"


def status_label(status: str) -> str:
    """A stopped trial has not lost to the finished ones: it had fewer steps."""
    return "set aside" if status == "stopped" else status


def score_label(name: str) -> str:
    return "eval loss" if name == LOSS else name


def distinct_scores(scores: dict[str, Any]) -> dict[str, Any]:
    """Drops an `eval_loss` that only repeats the reward, as a prompt-only task's does.

    That loss is stored as the exact negation. The values decide because result.json names no task, and a
    submitted job's result arrives without its spec.
    """
    if scores.get(REWARD) is not None and scores.get(LOSS) == -scores[REWARD]:
        return {name: score for name, score in scores.items() if name != LOSS}
    return scores


def scores_line(scores: dict[str, float | None]) -> str:
    shown = distinct_scores(scores)
    return ", ".join(f"{score_label(name)} {format_score(score)}" for name, score in shown.items())


def searched_keys(trial_params: Iterable[Params]) -> dict[str, str]:
    """Maps each spec key that any trial sets to its column heading."""
    return {key: key.rpartition(".")[2] for params in trial_params for key in params}
