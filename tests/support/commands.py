"""Runs the command line as a shell would, and watches processes."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

PATIENCE = 400  # seconds after which a wait is taken for a hang


class Command:
    """`orchestrator …` in a process group of its own, as a shell starts it."""

    def __init__(self, folder, *arguments, **environment):
        self._out, self._err = folder / f"{id(self)}.out", folder / f"{id(self)}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "orchestrator", *map(str, arguments)],
                cwd=folder,
                env=os.environ | environment,
                **self._streams(out, err),
            )

    def _streams(self, out, err):
        return {"stdout": out, "stderr": err, "start_new_session": True}

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def until(self, condition):
        def checked():
            assert self.process.poll() is None, self.stderr
            return condition()

        return eventually(checked)

    def finish(self, status=0):
        assert self.process.wait() == status, self.stderr
        return self


class OnTerminal(Command):
    """A command on a terminal of its own. All that it shows is its `stderr`."""

    def __init__(self, *arguments, **environment):
        self._window, self._tty = os.openpty()
        super().__init__(*arguments, **environment)
        os.close(self._tty)
        self._closing = threading.Event()
        self._showing = threading.Thread(target=self._show, daemon=True)
        self._showing.start()

    def _streams(self, out, err):
        return {"preexec_fn": self._log_in, "pass_fds": [self._tty]}

    def _log_in(self):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
        os.login_tty(self._tty)

    def _show(self):
        with self._err.open("ab", buffering=0) as shown, suppress(OSError):
            while not self._closing.is_set():
                if select.select([self._window], [], [], 0.05)[0]:
                    shown.write(os.read(self._window, 2**16))
        os.close(self._window)

    def close_terminal(self):
        self._closing.set()
        self._showing.join()
        os.killpg(self.process.pid, signal.SIGHUP)  # as the shell does, after the system's own


def eventually(condition, seconds=PATIENCE, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return found


@contextmanager
def meanwhile(condition, action):
    """Acts from another thread once the condition holds."""
    with ThreadPoolExecutor(1) as threads:
        acted = threads.submit(lambda: eventually(condition, pause=0.2) and action())
        yield
        acted.result()


def train_workers():
    """The worker processes of the shared cluster."""
    ours = filter(is_alive, psutil.Process().children(recursive=True))
    return {process for process in ours if title(process).startswith("ray::RayTrainWorker")}


def title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


def sockets(processes):
    found = []
    for process in processes:
        try:
            found += process.net_connections("inet")
        except psutil.NoSuchProcess:
            continue
    return found


def is_loopback(address):
    return address.ip in ("127.0.0.1", "::1", "::ffff:127.0.0.1")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def everything_is_free():
    """Whether no group or task holds any of the shared cluster."""
    import ray

    free, total = ray.available_resources(), ray.cluster_resources()
    return all(free.get(name) == total[name] for name in ("CPU", "memory"))
