"""How values and tables are written."""

import json
from collections.abc import Iterable
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table

from workers.sections import LOSS, REWARD, Params

UNLIMITED = 10_000
STATUS_STYLES = {"finished": "green", "stopped": "dim", "diverged": "yellow", "failed": "red"}


def console(file: TextIO, width: int = UNLIMITED, record: bool = False) -> Console:
    """Users' text is never read as markup, and `width` holds unless this is a terminal."""
    return Console(
        file=file,
        width=None if file.isatty() else width,
        record=record,
        markup=False,
        highlight=False,
        emoji=False,
        force_jupyter=False,
    )


def table(*headers: str, left: Iterable[str] = ("trial", "status")) -> Table:
    grid = Table(box=None, header_style="dim", pad_edge=False)
    for header in headers:
        grid.add_column(header, justify="left" if header in left else "right", no_wrap=True)
    return grid


def printable(text: str) -> str:
    """Control characters in users' text must not reach the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def value(setting: Any) -> str:
    return setting if isinstance(setting, str) else json.dumps(setting)


def score(number: float | None) -> str:
    return "–" if number is None else f"{number:z.4f}" if abs(number) < 1e4 else f"{number:.2e}"


def heading(metric: str) -> str:
    return "eval loss" if metric == LOSS else metric


def worth_showing(scores: dict[str, Any]) -> dict[str, Any]:
    """Without a loss that is only minus the reward."""
    is_reward = scores.get(REWARD) is not None and scores.get(LOSS) == -scores[REWARD]
    return {name: value for name, value in scores.items() if not (is_reward and name == LOSS)}


def scores_line(scores: dict[str, float | None]) -> str:
    return ", ".join(f"{heading(name)} {score(number)}" for name, number in worth_showing(scores).items())


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{rest}s"
        if not minutes
        else f"{minutes}m{rest:02d}s"
        if minutes < 60
        else f"{minutes // 60}h{minutes % 60:02d}m"
    )


def size(count: float) -> str:
    """Of bytes."""
    return f"{count / 1e9:,.1f} GB"


def searched_keys(params: Iterable[Params]) -> dict[str, str]:
    """Each key that any trial sets, with its column heading."""
    return {key: key.rpartition(".")[2] for one in params for key in one}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
