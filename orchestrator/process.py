"""Context managers that change and restore process-wide state: the environment, signals and output."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from workers.secrets import WorkerEnv


@contextmanager
def temporary_env(values: dict[str, str]) -> Iterator[None]:
    """Sets environment variables, and later restores only these, since a notebook may set others."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        WorkerEnv(before).apply()


def terminating_like_ctrl_c() -> AbstractContextManager[None]:
    return _handling({signal.SIGTERM: signal.default_int_handler})


def keeping_handlers() -> AbstractContextManager[None]:
    """Restores the SIGTERM handler afterwards, since `ray.init` installs one that exits."""
    return _handling({signal.SIGTERM: signal.getsignal(signal.SIGTERM)})


@contextmanager
def first_interrupt_deferred() -> Iterator[threading.Event]:
    """Makes SIGINT or SIGTERM set the event, and interrupt nothing. A further Ctrl-C is raised as usual.

    A further SIGTERM is not, since `timeout` and some schedulers send it twice.
    """
    interrupted = threading.Event()

    def on_signal(number: int, _: object) -> None:
        if interrupted.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupted.set()

    with _handling({signal.SIGINT: on_signal, signal.SIGTERM: on_signal}):
        yield interrupted


@contextmanager
def _handling(handlers: dict[signal.Signals, Callable[..., object] | int | None]) -> Iterator[None]:
    on_main = threading.current_thread() is threading.main_thread()
    # A handler that was installed from C reads as None, and could not be put back.
    restorable = [number for number in handlers if on_main and signal.getsignal(number) is not None]
    with ExitStack() as stack:
        for number in restorable:
            stack.callback(signal.signal, number, signal.signal(number, handlers[number]))
        yield


@contextmanager
def diverted_output(log_path: Path) -> Iterator[TextIO]:
    """Sends output to a log, and yields the former stderr. Descriptors move too, as Ray writes from C++."""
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
        stack.enter_context(contextlib.redirect_stdout(sys.__stdout__))
        stack.enter_context(contextlib.redirect_stderr(sys.__stderr__))
        yield terminal


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        with suppress(OSError):  # the log's disk may be full
            stream.flush()
