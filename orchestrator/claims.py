"""Who is running a run folder, and asking them to stop. The system frees a lock when its holder dies."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.names import IDENTITY
from workers.errors import InputError, RunError
from workers.storage import Folder

LOCK = ".lock"
GATE = ".gate"  # held by whoever holds the lock for a short while only, so that a driver knows to wait
CANCEL = ".cancel"


class Cancelled(RunError):
    """Someone ran `orchestrator cancel`."""


@contextmanager
def claim(folder: Folder) -> Iterator[None]:
    """Keeps other drivers out."""
    try:
        folder.create()
        with FileLock(folder.file(GATE)):
            lock = FileLock(folder.file(LOCK), timeout=0).acquire()
            Path(folder.file(CANCEL)).unlink(missing_ok=True)
    except Timeout:
        raise RunError(
            f"{folder.path} is being run by another process. Wait for it, or use `orchestrator cancel`."
        ) from None
    except OSError as error:
        raise InputError(f"output: cannot write to {folder.path} ({error}). Name another folder.") from None
    with lock:
        try:
            yield
        except InputError:
            discard_unstarted(folder)
            raise


def discard_unstarted(folder: Folder) -> None:
    if not folder.has(IDENTITY):
        folder.delete()


@contextmanager
def visit(folder: Folder) -> Iterator[bool | None]:
    """Yields whether no driver has the folder, and if so keeps any waiting. None if it is read-only."""
    with ExitStack() as stack:
        vacant: bool | None = True
        try:
            stack.enter_context(FileLock(folder.file(GATE)))
            stack.enter_context(FileLock(folder.file(LOCK), timeout=0))
        except Timeout:
            vacant = False
        except OSError:
            vacant = None
        yield vacant


def is_claimed(folder: Folder) -> bool:
    with visit(folder) as vacant:
        return vacant is False


def ask_to_stop(folder: Folder) -> bool:
    """Waits until the folder's driver has let the run go. Returns whether there was one."""
    with visit(folder) as vacant:
        if vacant is not False:
            return False
        folder.write(CANCEL, b"")
    while folder.has(CANCEL) and is_claimed(folder):
        time.sleep(0.2)
    return True
