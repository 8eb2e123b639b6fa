"""What a run's process printed, over all the times that it was started."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

_RESUMED = "――― Resumed ―――"
_SHOWN_BYTES = 50_000  # at least, and less than twice that
_PROGRESS_LINE = re.compile(r"(?m)^\[ *\d\w+\] .*$")
# Rows of a sample answer, which are the user's text, and the lines that go on from those or from a traceback
_VERBATIM = re.compile(r"(earlier|prompt|reference|before|after)?\s")


def open_for_a_start(log: Path) -> BinaryIO:
    file = log.open("ab", buffering=0)
    if file.tell():
        file.write(f"\n{_RESUMED}\n".encode())
    return file


def read_end(log: Path) -> str:
    """A long log loses its start in large steps, so that the text seldom shifts under a reader."""
    if not log.is_file():
        return ""
    with log.open("rb") as file:
        start = file.seek(max(0, log.stat().st_size // _SHOWN_BYTES - 1) * _SHOWN_BYTES)
        text = file.read().decode(errors="replace").strip()
    return f"(The earlier lines are in {log}.)\n" + text.partition("\n")[2] if start else text


def reworded(log: str, reword: Callable[[str], str]) -> str:
    return "\n".join(line if _VERBATIM.match(line) else reword(line) for line in log.split("\n"))


def last_words(log: str) -> str:
    """What the latest start printed after its progress: the error, if it ended with one."""
    words = _PROGRESS_LINE.split(log.rpartition(_RESUMED)[2])[-1].strip()
    return words.rpartition("\n")[2] if "Traceback (most recent call last)" in words else words
