"""Safe terminal output, and counts, sizes and durations in words."""

from typing import TextIO

from rich.console import Console

UNLIMITED = 10_000  # columns


def console(file: TextIO, width: int = UNLIMITED) -> Console:
    """Makes a console that never reads users' text as markup. `width` holds unless `file` is a terminal."""
    columns = None if file.isatty() else width
    return Console(file=file, width=columns, markup=False, highlight=False, emoji=False, force_jupyter=False)


def printable(text: str) -> str:
    """Escapes the control characters in users' text, which must not reach the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02d}m"
    return f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"


def size(num_bytes: float) -> str:
    if num_bytes < 1e5:
        return f"{num_bytes / 1e3:.1f} kB"
    if num_bytes < 1e8:
        return f"{num_bytes / 1e6:.1f} MB"
    return f"{num_bytes / 1e9:,.1f} GB"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
