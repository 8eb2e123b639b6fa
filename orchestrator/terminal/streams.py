"""Sends everything that libraries print to a log file, and keeps the real terminal for us."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO


@contextmanager
def diverted_output(log_path: Path) -> Iterator[TextIO]:
    """Yields what standard error was. Descriptors move too, since much of Ray writes from C++."""
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        log = stack.enter_context(log_path.open("a", buffering=1, encoding="utf-8", errors="replace"))
        terminal: TextIO = sys.stderr
        if terminal is sys.__stderr__:  # not so in a notebook
            terminal = stack.enter_context(os.fdopen(os.dup(2), "w", 1, terminal.encoding, "replace"))
        _flush()
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(log.fileno(), descriptor)
        stack.callback(_flush)
        # Logging handlers made meanwhile keep these streams, so they must outlive the log.
        stack.enter_context(redirect_stdout(sys.__stdout__))
        stack.enter_context(redirect_stderr(sys.__stderr__))
        yield terminal


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream:
            with suppress(OSError):  # the log's disk may be full
                stream.flush()
