"""The lock that a driver holds on its run folder, and the request that it stop.

On a disk that is a file lock, which the system frees when its holder dies. In an object store it is a lease.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock, Timeout

from orchestrator.filenames import IDENTITY
from orchestrator.run_folder.s3_lease import LEASES, RENEW_SECONDS, LeaseHeld, lease, seems_held
from workers.errors import InputError, RunError, StoreError
from workers.storage import Folder

LOCK = ".lock"
GATE = ".gate"  # held by whoever holds the lock for a short while only, so that a driver knows to wait
CANCEL = ".cancel"
_VISITOR_PATIENCE = 10  # lease lifetimes, so that `status` does not evict a driver during an outage
LOCK_FILES = {LOCK, GATE, LEASES}  # of a folder that has been locked


class Cancelled(RunError):
    """Someone ran `orchestrator cancel`."""


def cancellation(folder: Folder) -> Cancelled:
    return Cancelled(f"{folder.path} was cancelled. Run the same command to resume.")


def check_not_cancelled(folder: Folder) -> None:
    if folder.has(CANCEL):
        raise cancellation(folder)


@contextmanager
def lock_run(folder: Folder, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Keeps other drivers out of a folder, which must come from `s3_lease.fenced`."""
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
        except (Timeout, LeaseHeld):
            fix = "Wait for it, or use `orchestrator cancel`."
            raise RunError(f"{folder.path} is being run by another process. {fix}") from None
        except OSError as error:
            fix = "Name another folder."
            raise InputError(f"output: cannot write to {folder.path} ({error}). {fix}") from None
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
    """Locks the folder briefly, making any new driver wait. Yields whether it could; None if read-only."""
    with ExitStack() as stack:
        acquired: bool | None = True
        try:
            if not folder.is_remote:
                stack.enter_context(FileLock(folder.file(GATE)))
                stack.enter_context(FileLock(folder.file(LOCK), timeout=0))
            elif acquired := not seems_held(folder, _VISITOR_PATIENCE):
                stack.enter_context(lease(folder))
        except (Timeout, LeaseHeld):
            acquired = False
        except (OSError, StoreError):
            acquired = None
        yield acquired


@contextmanager
def peek_lock(folder: Folder) -> Iterator[bool]:
    """Yields whether a driver has the folder. It is for readers, and so takes no lease."""
    if folder.is_remote:
        yield seems_held(folder)
        return
    with try_lock(folder) as acquired:
        yield acquired is False


def is_locked(folder: Folder) -> bool:
    with peek_lock(folder) as locked:
        return locked


def ask_to_stop(folder: Folder) -> bool:
    """Asks the folder's driver to stop, and waits until it has. Returns whether there was one."""
    with peek_lock(folder) as locked:
        if not locked:
            return False
        folder.write(CANCEL, b"")
    while is_locked(folder) and (folder.is_remote or folder.has(CANCEL)):
        if folder.is_remote and not folder.has(CANCEL):  # cleared by a driver that awaited the lease
            folder.write(CANCEL, b"")
        time.sleep(RENEW_SECONDS if folder.is_remote else 0.2)
    return True
