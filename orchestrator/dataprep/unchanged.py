"""Makes sure that the rows which are cached under a fingerprint are those that were fingerprinted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from workers.data.sources import Source
from workers.errors import InputError
from workers.storage import info, is_remote

Digests = dict[str, str]  # by spec key


@contextmanager
def unchanged(
    sources: list[Source], fingerprinted: Digests, digests: Callable[[], Digests]
) -> Iterator[None]:
    """Refuses what was read inside the block, unless the files had the fingerprinted contents throughout.

    Digests alone would miss a file that is changed and restored meanwhile, and times alone an earlier change.
    """
    before = {source.path: _stamp(source.path) for source in sources}

    def check() -> None:
        now = digests() if all(map(_stamp, before)) else {}  # before the stamps, so that they cover it too
        written = [path for path, stamp in before.items() if not stamp or _stamp(path) != stamp]
        keys = [".".join(key.split(".")[:2]) for key in now if now[key] != fingerprinted.get(key)]
        if changed := written or [f"A file of {key}" for key in keys]:
            raise InputError(f"{changed[0]} changed while the run was starting. Run it again.") from None

    try:
        yield
    except Exception:  # a half-written file is not a faulty one
        check()
        raise
    check()


def _stamp(path: str) -> tuple[int, ...] | None:
    """Returns numbers that any write changes, or None if the file is gone."""
    if not (found := info(path)).is_file:
        return None
    # A copy can keep the modification time, but not a disk's time of the last change.
    return found.size, found.mtime_ns, 0 if is_remote(path) else Path(path).stat().st_ctime_ns
