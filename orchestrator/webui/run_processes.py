"""The page's runs. Each has a process of its own, so it outlives the tab and the server."""

import io
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from orchestrator.driver.maintenance import cancel
from orchestrator.filenames import RESULT, SPEC
from orchestrator.results import Run, open_run
from orchestrator.run_folder.folder import run_folders
from orchestrator.run_folder.lock import CANCEL
from orchestrator.specs.yaml_file import yaml
from orchestrator.webui import run_log
from orchestrator.webui.path_policy import PathPolicy
from workers.errors import InputError
from workers.sections.vision import PROCESSOR_FILE
from workers.storage import Folder

LOGIN = "ORCHESTRATOR_LOGIN"
FORMAT = 1
_PROCESS, _LOG = "process.json", "log.txt"
_NOT_RESUMABLE = ("starting", "running", "cancelling", "finished")


@dataclass(frozen=True)
class PageRun:
    name: str
    status: str  # a run's, or starting, cancelling, cancelled or "did not start"
    run: Run | None
    log: str
    spec: str
    can_resume: bool
    is_the_pages: bool = True  # and not started by a command

    @property
    def can_cancel(self) -> bool:
        return self.status in ("starting", "running")

    @property
    def weights(self) -> str | None:
        """The folder of the best trial's weights, once there are any."""
        return self.run.best.path if self.run and self.run.best else None

    @property
    def takes_images(self) -> bool:
        return bool(self.weights and Path(self.weights, PROCESSOR_FILE).is_file())


class RunProcesses:
    def __init__(self, policy: PathPolicy) -> None:
        self._output, self._home = policy.output, policy.home / "jobs"
        self._starting = threading.RLock()

    def names(self) -> list[str]:
        """Lists all runs in the output folder, however they were started, newest first."""
        files = [Path(folder.path, RESULT) for folder in run_folders(Folder(str(self._output)))]
        times = {file.parent.name: file.stat().st_mtime for file in files}
        times |= {file.parent.name: file.stat().st_mtime for file in self._home.glob(f"*/{_PROCESS}")}
        return sorted(times, key=lambda name: -times[name])

    def active(self) -> str | None:
        return next((name for name in self.names() if self._process(name)), None)

    def read(self, name: str | None) -> PageRun:
        if name is None or name not in self.names():
            raise InputError("There is no such run. Choose one from the list.")
        home, folder = self._home / name, self._output / name
        with self._starting:  # since a start changes several files
            is_alive = bool(self._process(name))
            run = open_run(folder) if (folder / RESULT).exists() else None
            status = self._status(name, run, is_alive)
        files = (home / SPEC, folder / SPEC)
        spec = next((file.read_text("utf-8") for file in files if file.is_file()), "")
        is_the_pages = (home / SPEC).is_file()
        can_resume = is_the_pages and not is_alive and status not in _NOT_RESUMABLE
        return PageRun(name, status, run, run_log.read_end(home / _LOG), spec, can_resume, is_the_pages)

    def trained(self, name: str | None) -> Run:
        page_run = self.read(name)
        if not (page_run.run and page_run.weights):
            raise InputError(f"{page_run.name} has no trained weights yet. Let it finish.")
        return page_run.run

    def _status(self, name: str, run: Run | None, is_alive: bool) -> str:
        """A process starts well before it writes a result, and takes a while to end after its last one."""
        home = Folder(str(self._home / name))
        earlier = home.read_json(_PROCESS, FORMAT).get("earlier_result") if home.has(_PROCESS) else None
        status = run.status if run else ""
        if status != "finished" and (not run or earlier == self._result_time(name)):
            if home.has(CANCEL):
                return "cancelling" if is_alive else "cancelled"
            if is_alive or status != "running":  # which a command may be
                return "starting" if is_alive else "did not start"
        if status in ("running", "interrupted") and (self._output / name / CANCEL).exists():
            return "cancelling" if is_alive or status == "running" else "cancelled"
        return status

    def _result_time(self, name: str) -> int | None:
        file = self._output / name / RESULT
        return file.stat().st_mtime_ns if file.exists() else None

    def start(self, tree: dict[str, Any]) -> str:
        """Starts a run under a name that no run has, and returns that name."""
        with self._starting:
            self._check_idle()
            name, suffixes = str(tree["name"]), count(2)
            while (self._output / name).exists() or (self._home / name).exists():
                name = f"{tree['name']}-{next(suffixes)}"
            yaml().dump(tree | {"name": name}, text := io.StringIO())
            Folder(str(self._home / name)).write(SPEC, text.getvalue().encode())
            self._launch(name)
        return name

    def resume(self, name: str | None) -> None:
        with self._starting:
            self._check_idle()
            if not (page_run := self.read(name)).can_resume:
                raise InputError(f"{page_run.name} cannot be resumed from here.")
            self._launch(page_run.name)

    def cancel(self, name: str | None) -> None:
        """Stops a run, which checkpoints first if it is training."""
        page_run = self.read(name)
        if page_run.status == "starting" and (process := self._process(page_run.name)):
            (self._home / page_run.name / CANCEL).touch()
            with suppress(psutil.Error):
                process.terminate()
        if page_run.can_cancel:  # one that was starting may have locked its folder by now
            with suppress(InputError):
                cancel(self._output / page_run.name)

    def _check_idle(self) -> None:
        if name := self.active():
            raise InputError(f"{name} is still running, and has this machine. Wait for it, or cancel it.")

    def _launch(self, name: str) -> None:
        home = self._home / name
        environment = {key: value for key, value in os.environ.items() if key != LOGIN}
        for cancellation in (home / CANCEL, self._output / name / CANCEL):
            cancellation.unlink(missing_ok=True)
        record = {"format": FORMAT, "earlier_result": self._result_time(name)}
        with run_log.open_for_a_start(home / _LOG) as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "orchestrator", "run", str(home / SPEC)],
                cwd=home,
                env=environment | {"NO_COLOR": "1", "PYTHONIOENCODING": "utf-8"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        started = psutil.Process(process.pid).create_time()
        Folder(str(home)).write_json(_PROCESS, record | {"pid": process.pid, "started": started})
        threading.Thread(target=process.wait, daemon=True).start()

    def _process(self, name: str) -> psutil.Process | None:
        """Finds a run's process, if that is alive and its PID has not been reused."""
        with suppress(OSError, psutil.Error):
            record = Folder(str(self._home / name)).read_json(_PROCESS, FORMAT)
            process = psutil.Process(record["pid"])
            is_same = abs(process.create_time() - record["started"]) < 5
            if is_same and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None
