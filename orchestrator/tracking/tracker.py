"""Syncs a run to MLflow in the background, and retries for as long as the run lasts."""

import logging
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress

from orchestrator.run_folder.folder import read_spec
from orchestrator.run_folder.result import RunResult
from orchestrator.tracking.store import tracking_uri
from orchestrator.tracking.sync import PARENT, Mirror
from workers.contract.protocol import Steps
from workers.errors import StoreError, first_line
from workers.secrets import redact
from workers.spec import Spec
from workers.storage import Folder, digest

logger = logging.getLogger(__name__)

_SYNC_SECONDS = 3.0
_RETRY_SECONDS = 10.0
_BEHIND = ".mlflow-behind"  # holds a digest of the store's address, which may have a password in it


def is_behind(folder: Folder) -> bool:
    """Whether the store that the run would use now has missed some of the run."""
    try:
        return folder.read(_BEHIND) == _store_digest(read_spec(folder))
    except FileNotFoundError:
        return False


def _store_digest(spec: Spec) -> bytes:
    return digest(tracking_uri(spec.tracking.uri, spec.output)).encode()


class Tracker:
    """For a live run, call `start`, `sync_soon` and `finish`. Alone, `finish` syncs once with no thread."""

    def __init__(
        self, folder: Folder, spec: Spec, run_id: str, earlier: RunResult | None, tell: Callable[[str], None]
    ) -> None:
        self._folder, self._spec, self._run_id, self._tell = folder, spec, run_id, tell
        self.ids: dict[str, str] = {}  # MLflow's run ids: by trial, and the parent's under PARENT
        if earlier:
            self.ids = {trial.id: trial.mlflow_run_id for trial in earlier.trials if trial.mlflow_run_id}
            if earlier.mlflow_run_id:
                self.ids[PARENT] = earlier.mlflow_run_id
        self._mirror: Mirror | None = None
        self._latest: tuple[RunResult, Steps] | None = None
        self._registered: str | None = None
        self._warned = False
        self._finishing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Marks MLflow as behind the run, until `finish` succeeds, and starts the background thread."""
        self._folder.write(_BEHIND, _store_digest(self._spec))
        self._thread = threading.Thread(target=self._keep_syncing, name="tracking", daemon=True)
        self._thread.start()

    def sync_soon(self, run: RunResult, steps: Steps) -> None:
        self._latest = run, steps

    def finish(self, run: RunResult, steps: Steps) -> str | None:
        """Waits for a last sync, or for one failure. Returns the registered model's URI, if any."""
        self._latest = run, steps
        self._finishing.set()
        if self._thread:
            self._thread.join()
        else:
            self._folder.write(_BEHIND, _store_digest(self._spec))
            self._keep_syncing()  # which makes one attempt, since the run is finishing
        return self._registered

    def _keep_syncing(self) -> None:
        sent = None
        while True:
            is_last = self._finishing.is_set()  # read first, so that a last sync has the final state
            latest = self._latest
            worked = latest is None or latest is sent or self._try_sync(*latest)
            sent = latest if worked else None
            if is_last and worked:
                with suppress(StoreError):
                    self._folder.remove(_BEHIND)
            if is_last or (not worked and self._finishing.is_set()):
                return
            self._finishing.wait(_SYNC_SECONDS if worked else _RETRY_SECONDS)

    def _try_sync(self, run: RunResult, steps: Steps) -> bool:
        try:
            self._mirror = self._mirror or Mirror(self._spec, self._run_id)
            try:
                self._mirror.sync(run, steps)
            finally:
                self.ids = self.ids | self._mirror.ids
            self._registered = self._mirror.register(run)
        except Exception as error:
            logger.error("MLflow failed\n%s", redact(traceback.format_exc()))
            self._mirror = None  # its view of the store may be stale now
            if not self._warned:
                self._warned = True
                self._tell(
                    f"MLflow is not being updated ({first_line(error)[:200]}). The run folder has "
                    "everything. This run keeps trying, and so does `orchestrator status`."
                )
            return False
        if self._warned and self._finishing.is_set():
            self._tell("MLflow has caught up.")
        return True
