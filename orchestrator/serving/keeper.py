"""A program that cleans up after an engine, also when its parent is killed. It imports nothing of ours.

It runs the command in its input's first line, which is JSON. At an empty line or the input's end, when the
command ends, or on SIGTERM, it ends the command's process group, and removes the folders in its arguments.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

_PATIENCE = 10  # seconds between SIGTERM and SIGKILL


def keep(folders: list[str]) -> None:
    stopped: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopped.append(number))
    engine = None
    try:
        while not stopped and (engine is None or engine.poll() is None):
            if select.select([sys.stdin], [], [], 0.1)[0]:
                if not (line := sys.stdin.readline().strip()):
                    break
                engine = subprocess.Popen(json.loads(line), stdin=subprocess.DEVNULL, start_new_session=True)
    finally:
        if engine:
            for number in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(engine.pid, number)
                    engine.wait(_PATIENCE)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    keep(sys.argv[1:])
