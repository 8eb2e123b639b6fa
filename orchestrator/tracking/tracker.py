"""Syncs a run's numbers to MLflow in the background, and sends its files once the run has ended."""

import logging
import math
import os
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import TypeVar

from orchestrator.run_folder.folder import read_spec
from orchestrator.run_folder.result import RunResult
from orchestrator.tracking.artifacts import missing_uploads
from orchestrator.tracking.mlflow_compat import request_timeout
from orchestrator.tracking.registry import Registration, register
from orchestrator.tracking.store import OFFLINE, REQUEST_SECONDS, named_store, tracking_uri
from orchestrator.tracking.sync import PARENT, Mirror
from workers.contract.protocol import Steps
from workers.errors import StoreError, first_line
from workers.secrets import redact
from workers.spec import Spec
from workers.storage import Folder, digest

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SYNC_SECONDS = 3.0
_RETRY_SECONDS = 10.0
_UPLOAD_SECONDS = 900  # of silence: a server answers only once it has passed the file on to its own store
_FAILING_SECONDS = 60.0  # once failed uploads have taken this long, the rest are left for another time
_ANNOUNCE_SECONDS = 5.0
_STOP_CHECK_SECONDS = 2.0  # since an object store charges for each look at a run's cancel file
_BEHIND = ".mlflow-behind"  # holds a digest of the store's address, which may have a password in it


def is_behind(folder: Folder) -> bool:
    """Whether the store that the run would use now has missed some of the run."""
    try:
        marked, spec = folder.read(_BEHIND), read_spec(folder)
    except FileNotFoundError:
        return False
    by_path = digest(tracking_uri(spec.tracking.uri, spec.output)).encode()  # as earlier releases marked it
    return marked in (_store_digest(spec), by_path)


def _store_digest(spec: Spec) -> bytes:
    """Leaves out the default store's path, which changes when the output folder is moved."""
    return digest(named_store(spec.tracking.uri)).encode()


class _Stopped(Exception):
    """The run was told to stop while a file was on its way."""


class Tracker:
    """For a live run, call `start`, `sync_soon` and `finish`. Alone, `finish` syncs once with no thread."""

    def __init__(
        self, folder: Folder, spec: Spec, run_id: str, earlier: RunResult | None, tell: Callable[[str], None]
    ) -> None:
        self._folder, self._spec, self._run_id, self._tell = folder, spec, run_id, tell
        self._earlier = earlier
        for name, value in OFFLINE.items():  # before MLflow is imported
            os.environ.setdefault(name, value)
        self.ids: dict[str, str] = {}  # MLflow's run ids: by trial, and the parent's under PARENT
        if earlier:
            self.ids = {trial.id: trial.mlflow_run_id for trial in earlier.trials if trial.mlflow_run_id}
            if earlier.mlflow_run_id:
                self.ids[PARENT] = earlier.mlflow_run_id
        self._mirror: Mirror | None = None  # None after a failure, since its view of the store may be stale
        self._latest: tuple[RunResult, Steps] | None = None
        self._failure: str | None = None  # the cause of the latest one
        self._is_late = False  # whether the run had finished before, and MLflow had missed that
        self._finishing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Marks MLflow as behind the run, until `finish` succeeds, and starts the background thread."""
        self._mark_behind()
        self._thread = threading.Thread(target=self._keep_syncing, name="tracking", daemon=True)
        self._thread.start()

    def sync_soon(self, run: RunResult, steps: Steps) -> None:
        self._latest = run, steps

    def finish(
        self, run: RunResult, steps: Steps, must_stop: Callable[[], bool] = lambda: False
    ) -> Registration:
        """Waits for a last sync, or for one failure. Only then registers the winner, and sends the files.

        Once `must_stop` returns true, it waits for no file. MLflow is then left marked as behind.
        """
        self._latest = run, steps
        self._finishing.set()
        if self._thread:
            self._thread.join()
        else:
            self._mark_behind()
            self._keep_syncing()  # which makes one attempt, since the run is finishing
        if run.status == "interrupted":  # it was told to stop already, and has only its spec to send
            must_stop = partial(_is_past, time.monotonic() + REQUEST_SECONDS)
        registration, has_files = self._register(run, must_stop), self._send_files(run, must_stop)
        if has_files and not registration.error:
            if self._failure:
                self._tell("MLflow has caught up.")
            with suppress(StoreError):
                self._folder.remove(_BEHIND)
        return registration

    def _mark_behind(self) -> None:
        had_finished = self._earlier is not None and self._earlier.status == "finished"
        self._is_late = had_finished and is_behind(self._folder)
        self._folder.write(_BEHIND, _store_digest(self._spec))

    def _keep_syncing(self) -> None:
        sent = None
        while True:
            is_last = self._finishing.is_set()  # read first, so that a last sync has the final state
            latest = self._latest
            worked = latest is None or latest is sent or self._try_sync(*latest)
            sent = latest if worked else None
            if is_last or (not worked and self._finishing.is_set()):
                return
            self._finishing.wait(_SYNC_SECONDS if worked else _RETRY_SECONDS)

    def _try_sync(self, run: RunResult, steps: Steps) -> bool:
        try:
            with request_timeout(REQUEST_SECONDS):
                self._mirror = self._mirror or Mirror(self._spec, self._run_id, self.ids.get(PARENT))
                try:
                    self._mirror.sync(run, steps)
                finally:
                    self.ids = self.ids | self._mirror.ids
        except Exception as error:
            is_first, self._failure, self._mirror = not self._failure, _logged_cause(error), None
            if is_first:
                self._tell(
                    f"MLflow is not being updated ({self._failure}). The run folder has "
                    "everything. This run keeps trying, and so does `orchestrator status`."
                )
            return False
        return True

    def _register(self, run: RunResult, must_stop: Callable[[], bool]) -> Registration:
        if not (self._spec.tracking.register and run.status == "finished" and run.best):
            return Registration()
        cause = self._failure
        if self._mirror:
            send = partial(register, self._mirror, self._spec, run, self._earlier, self._is_late)
            try:
                return self._upload("the model to register", send, must_stop)
            except _Stopped:
                cause = "the run was stopped"
            except Exception as error:
                cause = _logged_cause(error)
        message = (
            f"{run.name} is finished, but registering it failed ({cause}). The same command tries again."
        )
        self._tell(message)
        return Registration(error=message)

    def _send_files(self, run: RunResult, must_stop: Callable[[], bool]) -> bool:
        """Returns whether MLflow has them all. One that it refuses holds back no other."""
        if not self._mirror:
            return False
        causes, wasted = [], 0.0
        for upload in missing_uploads(self._mirror, self._spec, run):
            started = time.monotonic()
            try:
                self._upload(upload.description, upload.send, must_stop)
            except _Stopped:
                causes.append(f"{upload.description} (the run was stopped)")
                break
            except Exception as error:
                causes.append(f"{upload.description} ({_logged_cause(error)})")
                if (wasted := wasted + time.monotonic() - started) > _FAILING_SECONDS:
                    break
        if causes:
            self._tell(
                f"MLflow lacks some files, such as {causes[0]}. The run folder has them, and "
                "`orchestrator status` sends them again."
            )
        return not causes

    def _upload(self, description: str, send: Callable[[], T], must_stop: Callable[[], bool]) -> T:
        """Calls `send` on a daemon thread, since nothing can end one of MLflow's requests early."""
        sent: Future[T] = Future()

        def call() -> None:
            try:
                with request_timeout(_UPLOAD_SECONDS):
                    sent.set_result(send())
            except BaseException as error:
                sent.set_exception(error)

        if must_stop():
            raise _Stopped
        threading.Thread(target=call, name="tracking upload", daemon=True).start()
        announce_at = time.monotonic() + _ANNOUNCE_SECONDS
        while not wait([sent], _STOP_CHECK_SECONDS).done:
            if must_stop():
                raise _Stopped
            if time.monotonic() > announce_at:
                announce_at = math.inf
                self._tell(f"Sending {description} to MLflow.")
        return sent.result()


def _is_past(deadline: float) -> bool:
    return time.monotonic() > deadline


def _logged_cause(error: Exception) -> str:
    logger.error("MLflow failed\n%s", redact(traceback.format_exc()))
    return first_line(error)[:300]
