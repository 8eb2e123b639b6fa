"""Ctrl-C and SIGTERM. Only the main thread is sent them, so on any other these do nothing."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


def terminating_like_ctrl_c() -> AbstractContextManager[None]:
    return _handling({signal.SIGTERM: signal.default_int_handler})


def keeping_handlers() -> AbstractContextManager[None]:
    """`ray.init` installs one that exits on SIGTERM."""
    return _handling({signal.SIGTERM: signal.getsignal(signal.SIGTERM)})


@contextmanager
def first_interrupt_deferred() -> Iterator[threading.Event]:
    """Either sets the event, so that it cuts nothing in half. A further Ctrl-C is raised as usual.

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
    own = {number: handler for number, handler in handlers.items() if signal.getsignal(number) is not None}
    before = {number: signal.signal(number, handler) for number, handler in own.items() if on_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
