"""Who is running a run folder, and asking them to stop.

On a disk that is a lock, which the system frees when its holder dies. In an object store it is a lease.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock, Timeout

from orchestrator.filenames import IDENTITY
from orchestrator.run_folder.s3_lease import LEASES, RENEW_SECONDS, Held, lease, seems_held
from workers.errors import InputError, RunError, StoreError
from workers.storage import Folder

LOCK = ".lock"
GATE = ".gate"  # held by whoever holds the lock for a short while only, so that a driver knows to wait
CANCEL = ".cancel"
_VISITORS_PATIENCE = 10  # leases' lives; a mere look should not end a driver that is riding out an outage
MARKS = {LOCK, GATE, LEASES}  # of a folder that has been claimed


class Cancelled(RunError):
    """Someone ran `orchestrator cancel`."""


@contextmanager
def lock_run(folder: Folder, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Keeps other drivers out of a folder that `leases.fenced` made."""
    with ExitStack() as held:
        try:
            with ExitStack() as gate:
                if folder.is_remote:
                    held.enter_context(lease(folder, on_wait))
                else:
                    folder.create()
                    gate.enter_context(FileLock(folder.file(GATE)))
                    held.enter_context(FileLock(folder.file(LOCK), timeout=0))
                folder.remove(CANCEL)
        except (Timeout, Held):
            raise RunError(
                f"{folder.path} is being run by another process. Wait for it, or use `orchestrator cancel`."
            ) from None
        except OSError as error:
            raise InputError(
                f"output: cannot write to {folder.path} ({error}). Name another folder."
            ) from None
        try:
            yield
        except InputError:
            discard_unstarted(folder)
            raise


def discard_unstarted(folder: Folder) -> None:
    if not folder.has(IDENTITY):
        folder.delete()


@contextmanager
def try_lock(folder: Folder) -> Iterator[bool | None]:
    """Yields whether no driver has the folder, and if so keeps any waiting. None if it is read-only."""
    with ExitStack() as stack:
        vacant: bool | None = True
        try:
            if not folder.is_remote:
                stack.enter_context(FileLock(folder.file(GATE)))
                stack.enter_context(FileLock(folder.file(LOCK), timeout=0))
            elif vacant := not seems_held(folder, _VISITORS_PATIENCE):
                stack.enter_context(lease(folder))
        except (Timeout, Held):
            vacant = False
        except (OSError, StoreError):
            vacant = None
        yield vacant


@contextmanager
def peek_lock(folder: Folder) -> Iterator[bool]:
    """Yields whether a driver has the folder. For one who only reads, and so need take no lease."""
    if folder.is_remote:
        yield seems_held(folder)
        return
    with try_lock(folder) as vacant:
        yield vacant is False


def is_locked(folder: Folder) -> bool:
    with peek_lock(folder) as claimed:
        return claimed


def ask_to_stop(folder: Folder) -> bool:
    """Waits until the folder's driver has let the run go. Returns whether there was one."""
    with peek_lock(folder) as claimed:
        if not claimed:
            return False
        folder.write(CANCEL, b"")
    while is_locked(folder) and (folder.is_remote or folder.has(CANCEL)):
        if folder.is_remote and not folder.has(CANCEL):  # cleared by a driver that awaited the lease
            folder.write(CANCEL, b"")
        time.sleep(RENEW_SECONDS if folder.is_remote else 0.2)
    return True


claim, visit, is_claimed = lock_run, try_lock, is_locked
