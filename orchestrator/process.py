"""Context managers that change and restore process-wide state: the environment, signals and output."""

import contextlib
import errno
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from workers.errors import InputError
from workers.secrets import WorkerEnv

NATIVE_WINDOWS = (
    "Runs and the dashboard do not work on Windows itself, which has no POSIX signals and no NCCL. "
    "Install this package inside WSL2 (https://learn.microsoft.com/windows/wsl/install)."
)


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
    return _handling(dict.fromkeys(_ending_signals(), signal.default_int_handler))


def _ending_signals() -> list[signal.Signals]:
    """SIGTERM, and the SIGHUP of a closed terminal unless `nohup` has it ignored."""
    if not hasattr(signal, "SIGHUP"):
        raise InputError(NATIVE_WINDOWS)
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM] if is_ignored else [signal.SIGTERM, signal.SIGHUP]


@contextmanager
def keeping_handlers() -> Iterator[None]:
    """Leaves the signals to the driver, across `ray.init`, which installs a SIGTERM handler that exits.

    Ray's processes inherit a blocked SIGHUP, so they outlive the terminal for as long as a checkpoint takes.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        with _handling({signal.SIGTERM: signal.getsignal(signal.SIGTERM)}):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


@contextmanager
def first_interrupt_deferred() -> Iterator[threading.Event]:
    """Makes SIGINT, SIGTERM or SIGHUP set the event, and interrupt nothing. A further Ctrl-C is raised.

    The other two are not, since `timeout`, shells and some schedulers send them twice.
    """
    interrupted = threading.Event()

    def on_signal(number: int, _: object) -> None:
        if interrupted.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupted.set()

    with _handling(dict.fromkeys([signal.SIGINT, *_ending_signals()], on_signal)):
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


class _DiscardingFile(io.FileIO):
    """Discards what a closed terminal or pipe no longer takes."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            return len(content)


class _Unbreakable(io.TextIOWrapper):
    """A copy of a standard stream, whose reader's departure ends no run."""

    def __init__(self, stream: TextIO) -> None:
        raw = _DiscardingFile(os.dup(stream.fileno()), "w")
        super().__init__(io.BufferedWriter(raw), stream.encoding, "replace", line_buffering=True)


@contextmanager
def unbreakable_output() -> Iterator[None]:
    """Replaces the process's own standard streams, and not those that a caller has put in their place."""
    stdout, stderr = sys.__stdout__, sys.__stderr__
    with ExitStack() as stack:
        if stdout and sys.stdout is stdout:
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(_Unbreakable(stdout))))
        if stderr and sys.stderr is stderr:
            stack.enter_context(contextlib.redirect_stderr(stack.enter_context(_Unbreakable(stderr))))
        yield


@contextmanager
def diverted_output(log_path: Path) -> Iterator[TextIO]:
    """Sends output to a log, and yields the former stderr. Descriptors move too, as Ray writes from C++."""
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        log = stack.enter_context(log_path.open("a", buffering=1, encoding="utf-8", errors="replace"))
        terminal: TextIO = sys.stderr
        if terminal is sys.__stderr__:  # not so in a notebook
            terminal = stack.enter_context(_Unbreakable(terminal))
        _flush()
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(log.fileno(), descriptor)
        stack.callback(_flush)
        replaced = (sys.stdout, sys.stderr)
        # Logging handlers made meanwhile keep these streams, so they must outlive the log.
        stack.enter_context(contextlib.redirect_stdout(sys.__stdout__))
        stack.enter_context(contextlib.redirect_stderr(sys.__stderr__))
        # Those of an earlier `import ray` hold a notebook's streams, which have no descriptor to move.
        for handler in _rays_handlers():
            if handler.stream in replaced and handler.stream is not sys.stderr:
                stack.callback(handler.setStream, handler.setStream(sys.stderr))
        yield terminal


def _rays_handlers() -> "set[logging.StreamHandler[Any]]":
    names = [name for name in list(logging.root.manager.loggerDict) if name.partition(".")[0] == "ray"]
    handlers = (handler for name in names for handler in logging.getLogger(name).handlers)
    return {handler for handler in handlers if isinstance(handler, logging.StreamHandler)}


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        with suppress(OSError):  # the log's disk may be full
            stream.flush()
