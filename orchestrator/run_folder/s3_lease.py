"""Leases on a run folder in an object store, which has no locks: a file that its holder keeps rewriting.

Ages are by the store's own clock, so the clocks of two drivers need not agree. A holder that is replaced
may only have been silent, so its lease is revoked, and a folder made by `fenced` then refuses to write.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from workers.errors import StoreError
from workers.storage import Folder

LEASES = ".leases"
RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
_REVOKED = ".revoked"
_VISITOR = "visitor-"  # holds the folder for a short while only, so a driver waits for it


class LeaseHeld(Exception):
    """Another process is renewing its lease."""


def fenced(run: Folder, visitor: bool = False) -> Folder:
    """Returns the folder with a new fence, to take a lease on and to write through."""
    name = (_VISITOR if visitor else "") + uuid.uuid4().hex + _REVOKED
    return Folder(run.path, (run / LEASES).file(name)) if run.is_remote else run


@contextmanager
def lease(run: Folder, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds a lease. Waits for a dead holder's to expire, and raises `LeaseHeld` for a live one."""
    assert run.fence
    leases, own = run / LEASES, Folder(run.fence).name.removesuffix(_REVOKED)
    released = threading.Event()

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(StoreError):
                leases.write(own, b"")

    renewing = threading.Thread(target=renew, name="lease", daemon=True)
    leases.write(own, b"")
    try:
        _wait_for_expiry(leases, own, on_wait)
        renewing.start()
        yield
    finally:
        released.set()
        if renewing.is_alive():
            renewing.join()
        with suppress(StoreError):  # it will expire
            leases.remove(own)


def seems_held(run: Folder, patience: float = 1) -> bool:
    """Whether any lease is fresh. It writes nothing, and so has only this machine's clock to go by."""
    ages = (time.time() - renewed for renewed in _renewals(run / LEASES).values())
    return any(age < EXPIRY_SECONDS * patience for age in ages)


def _wait_for_expiry(leases: Folder, own: str, on_wait: Callable[[], None]) -> None:
    """Revokes the other leases once expired. Of two that start together, the later sees the earlier."""
    first = others = _renewals(leases)
    while True:
        now = others.pop(own)
        alive = [other for other, renewed in others.items() if renewed != first.get(other)]
        if any(own.startswith(_VISITOR) or not other.startswith(_VISITOR) for other in alive):
            raise LeaseHeld
        if all(now - renewed > EXPIRY_SECONDS for renewed in others.values()):
            break
        if others is first:
            on_wait()
        time.sleep(RENEW_SECONDS)
        leases.write(own, b"")
        others = _renewals(leases)
    for other in others:
        leases.write(other + _REVOKED, b"")
        leases.remove(other)


def _renewals(leases: Folder) -> dict[str, float]:
    written = {entry.base_name: entry.mtime_ns / 1e9 for entry in leases.entries() if entry.is_file}
    leased = (name for name in written if not name.endswith(_REVOKED))
    return {name: written[name] for name in leased if name + _REVOKED not in written}
