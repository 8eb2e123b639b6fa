"""The peak resident memory of processes."""

import re
from contextlib import suppress
from pathlib import Path


def peak_bytes(pid: int) -> int:
    """Reads the peak, which Linux keeps. Elsewhere this is the present size, so ask often."""
    status = Path(f"/proc/{pid}/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(found[1]) * 1024
    import psutil

    return int(psutil.Process(pid).memory_info().rss)


class Peaks:
    """The peak memory of a process and each of its descendants."""

    def __init__(self, pid: int | None) -> None:
        self._pid = pid
        self._seen: dict[int, tuple[str, int]] = {}

    def look(self) -> None:
        import psutil

        with suppress(psutil.Error):
            root = psutil.Process(self._pid)
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error, OSError):
                    if (size := peak_bytes(process.pid)) > self._seen.get(process.pid, ("", 0))[1]:
                        self._seen[process.pid] = "the driver" if process is root else process.name(), size

    def largest(self) -> tuple[str, int]:
        return max(self._seen.values(), key=lambda found: found[1])
