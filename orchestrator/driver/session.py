"""`run` and sessions: from specs to finished run folders. Heavy libraries load once there is work."""

import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from orchestrator.dataprep.in_memory import is_ray_dataset, save_rows
from orchestrator.driver import shared_pool
from orchestrator.driver.hooks import HookRunner
from orchestrator.driver.recorder import finished_result
from orchestrator.driver.request import OnEnd, Request, RunOutcome, make_requests, naming
from orchestrator.filenames import IDENTITY, LOG
from orchestrator.hub.pushing import check_before_training, push_at_end
from orchestrator.process import diverted_output, terminating_like_ctrl_c
from orchestrator.reporting.progress import Progress
from orchestrator.results import Run
from orchestrator.run_folder.lock import discard_unstarted, lock_run
from orchestrator.specs import SpecLike, load_spec
from orchestrator.text import printable
from orchestrator.tracking import impatient_client
from workers.errors import InputError, OrchestratorError, RunError, StoreError, store_fault
from workers.spec import Spec
from workers.storage import Folder


class Session:
    """Keeps Ray and the workers up from one run to the next. Make one with `orchestrator.session`."""

    def __init__(self, address: str | None, progress: bool, keep_warm: bool) -> None:
        self._address, self._progress = address, progress
        self._backend = shared_pool.shared()
        self._leave = weakref.finalize(self, self._backend.leave, self._backend.join(keep_warm))

    def run(self, spec: SpecLike, *, data: Any = None) -> Run:
        """As `orchestrator.run`."""
        with self._turn():
            (ending,) = self._execute([load_spec(spec) if data is None else self._with_data(spec, data)])
        if isinstance(ending, OrchestratorError):
            raise ending
        return ending

    def run_all(self, specs: Iterable[SpecLike]) -> list[RunOutcome]:
        """Checks every spec, then runs them side by side. A job that fails leaves its error in the list."""
        with self._turn():
            return self._execute([load_spec(spec) for spec in specs])

    def close(self) -> None:
        """Frees the workers, and ends the Ray connection if this package opened it."""
        self._leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._leave.alive:
            raise InputError("This session is closed. Open another with orchestrator.session().")
        with self._backend.turn:
            yield

    def _with_data(self, spec: SpecLike, data: Any) -> Spec:
        checked = load_spec(spec, {"data.train": "data.jsonl"})
        if is_ray_dataset(data):
            self._backend.free_a_cpu()
        return load_spec(checked, {"data.train": save_rows(data, checked.output, checked.data.columns)})

    def _execute(self, specs: list[Spec]) -> list[RunOutcome]:
        with terminating_like_ctrl_c(), HookRunner(specs) as hooks:
            requests = make_requests(specs)
            hooks.follow(requests)
            for spec in specs:
                with naming(spec, len(specs) > 1):
                    if warning := check_before_training(spec):
                        print(printable(warning), file=sys.stderr)
            try:
                endings = self._claim_and_run(requests, hooks)
            except OSError as error:
                if fault := store_fault(error, specs[0].output):
                    raise fault from error
                raise
            for request in requests:
                if request.spec.hub.repo and isinstance(run := endings[request.folder], Run):
                    self._push(run, request.spec, hooks)
        return [endings[request.folder] for request in requests]

    def _push(self, run: Run, spec: Spec, hooks: HookRunner) -> None:
        arrived, news = push_at_end(run, spec.hub)
        if arrived:
            hooks.pushed(spec)
        if self._progress or not arrived:
            print(printable(news), file=sys.stderr)

    def _claim_and_run(self, requests: list[Request], hooks: HookRunner) -> dict[Folder, RunOutcome]:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        specs = {request.folder: request.spec for request in requests}
        endings: dict[Folder, RunOutcome] = {}
        claims: dict[Folder, ExitStack] = {}

        def end(folder: Folder, ending: RunOutcome, is_new: bool = True) -> None:
            """Gives the folder up at once, so that it can be resumed while other jobs go on."""
            endings[folder] = ending
            if isinstance(ending, InputError):
                discard_unstarted(folder)
            claims[folder].close()
            hooks.end(specs[folder], ending, is_new)

        with ExitStack() as stack:
            for request in requests:
                try:
                    claims[request.folder] = stack.enter_context(ExitStack())
                    claims[request.folder].enter_context(
                        lock_run(request.folder, partial(self._announce_wait, request.folder))
                    )
                except (InputError, StoreError) as error:
                    endings[request.folder] = error
                    hooks.end(request.spec, error)
                except RunError as error:
                    endings[request.folder] = error
                    hooks.leave_running(request.spec)
            if claimed := [request for request in requests if request.folder not in endings]:
                log = (claimed[0].folder if len(requests) == 1 else claimed[0].folder.parent).on_disk / LOG
                for request in claimed:
                    if request.folder.is_remote:
                        claims[request.folder].enter_context(_uploading(log, request.folder))
                terminal = stack.enter_context(diverted_output(log))
                display = stack.enter_context(Progress(terminal, self._progress, several=len(requests) > 1))
                stack.enter_context(impatient_client())
                self._advance(claimed, display, log, end, partial(end, is_new=False))
        return endings

    def _announce_wait(self, folder: Folder) -> None:
        if self._progress:
            print(f"Waiting to see whether the last driver of {folder.path} is alive.", file=sys.stderr)

    def _advance(
        self, requests: list[Request], display: Progress, log: Path, end: OnEnd, ended_before: OnEnd
    ) -> None:
        pending = []
        for request in requests:
            if request.change:
                display.of(request.folder).note(request.change)
            if result := finished_result(request, display.of(request.folder)):
                ended_before(request.folder, result)
            else:
                pending.append(request)
        if pending:
            display.stage("Checking the inputs")
            from orchestrator.driver.launch import launch

            launch(pending, self._backend, self._address, display, log, end)


@contextmanager
def _uploading(log: Path, folder: Folder) -> Iterator[None]:
    """Afterwards, adds what the log has gained to the one in the run's folder."""
    start = log.stat().st_size if log.exists() else 0
    try:
        yield
    finally:
        with suppress(OSError, StoreError):
            if folder.has(IDENTITY):
                folder.write(LOG, (folder.read(LOG) if folder.has(LOG) else b"") + log.read_bytes()[start:])


def session(*, address: str | None = None, progress: bool = True) -> Session:
    """Opens a session, whose runs share one cluster and warm workers until `close()` or the end of `with`."""
    return Session(address, progress, keep_warm=True)


def run(spec: SpecLike, *, data: Any = None, address: str | None = None, progress: bool = True) -> Run:
    """Trains, or sweeps if the spec has `sweep`. Run again, it resumes or returns the finished result.

    `data` takes the place of `data.train`: a pandas DataFrame, an Arrow table, a Ray or Hugging Face dataset,
    or a list of dicts.

    It uses this process's Ray connection if there is one, else the cluster at `address` or RAY_ADDRESS,
    else a private local cluster. Progress goes to standard error, and other output to the run's ray.log.

    Raises `InputError` if the spec or the data is wrong, and `RunError` if no trial ends well. On Ctrl-C or
    SIGTERM it checkpoints, then raises `KeyboardInterrupt`.
    """
    with Session(address, progress, keep_warm=False) as once:
        return once.run(spec, data=data)


def run_all(
    specs: Iterable[SpecLike], *, address: str | None = None, progress: bool = True
) -> list[RunOutcome]:
    """Checks every spec, then runs them side by side on one cluster.

    Returns a `Run` for each, or the error that ended it: one job's failure stops no other.
    """
    with Session(address, progress, keep_warm=False) as once:
        return once.run_all(specs)
