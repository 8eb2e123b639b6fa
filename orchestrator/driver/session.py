"""`run`, from the top: check the specs, lock their run folders, launch what is unfinished, and push.

Heavy libraries load only once there is training to do.
"""

import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from orchestrator.dataprep.in_memory import is_ray_dataset, spec_with_rows
from orchestrator.driver.hooks import HookRunner
from orchestrator.driver.request import Request, RunOutcome, make_requests, naming_errors
from orchestrator.driver.resume import finished_result
from orchestrator.driver.shared_pool import shared_pool
from orchestrator.filenames import IDENTITY, LOG
from orchestrator.hub.pushing import check_before_training, push_at_end
from orchestrator.process import diverted_output, terminating_like_ctrl_c
from orchestrator.reporting.progress import Progress
from orchestrator.results import Run
from orchestrator.run_folder.lock import discard_unstarted, lock_run
from orchestrator.specs import SpecLike, load_spec
from orchestrator.specs.functions import keep_functions
from orchestrator.sweep.tune_objects import TuneObjects
from orchestrator.text import printable
from orchestrator.tracking import impatient_client
from workers.errors import InputError, OrchestratorError, RunError, StoreError, as_store_error
from workers.spec import Spec
from workers.storage import Folder

if TYPE_CHECKING:
    from orchestrator.sweep.tune_objects.checks import Callback, Searcher, TrialScheduler


def run(
    spec: SpecLike,
    *,
    data: Any = None,
    search_alg: "Searcher | None" = None,
    scheduler: "TrialScheduler | None" = None,
    callbacks: "Iterable[Callback] | None" = None,
    address: str | None = None,
    progress: bool = True,
) -> Run:
    """Trains, or sweeps if the spec has `sweep`. Run again, it resumes or returns the finished result.

    `data` takes the place of `data.train`: a pandas DataFrame, an Arrow table, a Ray or Hugging Face dataset,
    or a list of dicts. `search_alg`, `scheduler` and `callbacks` are Ray Tune's own objects. The first two
    take the place of `sweep.search` and `sweep.scheduler`.

    It uses this process's Ray connection if there is one, else the cluster at `address` or RAY_ADDRESS,
    else a private local cluster. Progress goes to standard error, and other output to the run's ray.log.

    Raises `InputError` if the spec or the data is wrong, and `RunError` if no trial ends well. On Ctrl-C or
    SIGTERM it checkpoints, then raises `KeyboardInterrupt`.
    """
    with Session(address, progress, keep_warm=False) as once:
        return once.run(spec, data=data, search_alg=search_alg, scheduler=scheduler, callbacks=callbacks)


def run_all(
    specs: Iterable[SpecLike], *, address: str | None = None, progress: bool = True
) -> list[RunOutcome]:
    """Checks every spec, then runs them side by side on one cluster.

    Returns a `Run` for each, or the error that ended it: one job's failure stops no other.
    """
    with Session(address, progress, keep_warm=False) as once:
        return once.run_all(specs)


def session(*, address: str | None = None, progress: bool = True) -> "Session":
    """Opens a session, whose runs share one cluster and warm workers until `close()` or the end of `with`."""
    return Session(address, progress, keep_warm=True)


class Session:
    """Keeps Ray and the workers up from one run to the next. Make one with `orchestrator.session`."""

    def __init__(self, address: str | None, progress: bool, keep_warm: bool) -> None:
        self._address, self._progress = address, progress
        self._shared = shared_pool()
        self._release = weakref.finalize(self, self._shared.release, self._shared.acquire(keep_warm))

    def run(
        self,
        spec: SpecLike,
        *,
        data: Any = None,
        search_alg: "Searcher | None" = None,
        scheduler: "TrialScheduler | None" = None,
        callbacks: "Iterable[Callback] | None" = None,
    ) -> Run:
        """Runs one spec, as `orchestrator.run` does."""
        with self._exclusive():
            tune = TuneObjects.checked(search_alg, scheduler, callbacks)
            if is_ray_dataset(data):
                self._shared.free_a_cpu()
            keys = tune.spec_keys
            loaded = load_spec(spec, keys) if data is None else spec_with_rows(spec, data, overrides=keys)
            (outcome,) = self._run_specs([tune.set_up(loaded)], tune)
        if isinstance(outcome, OrchestratorError):
            raise outcome
        return outcome

    def run_all(self, specs: Iterable[SpecLike]) -> list[RunOutcome]:
        """Checks every spec, then runs them side by side. A job that fails leaves its error in the list."""
        with self._exclusive():
            return self._run_specs([load_spec(spec) for spec in specs], TuneObjects())

    def close(self) -> None:
        """Frees the workers, and ends the Ray connection if this package opened it."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _exclusive(self) -> AbstractContextManager[object]:
        if not self._release.alive:
            raise InputError("This session is closed. Open another with orchestrator.session().")
        return self._shared.run_lock

    def _run_specs(self, specs: list[Spec], tune: TuneObjects) -> list[RunOutcome]:
        specs = list(map(keep_functions, specs))
        with terminating_like_ctrl_c(), HookRunner(specs) as hooks:
            with Progress(sys.stderr, self._progress and sys.stderr.isatty()) as progress:
                progress.stage("Reading the input files")
                requests = make_requests(specs, tune)
            hooks.follow(requests)
            for spec in specs:
                with naming_errors(spec, len(specs) > 1):
                    if warning := check_before_training(spec):
                        print(printable(warning), file=sys.stderr)
            try:
                outcomes = self._lock_and_launch(requests, hooks)
            except OSError as error:
                if store_error := as_store_error(error, specs[0].output):
                    raise store_error from error
                raise
            for request in requests:
                if request.spec.hub.repo and isinstance(finished := outcomes[request.folder], Run):
                    pushed, message = push_at_end(finished, request.spec.hub)
                    if not pushed:
                        errors = finished.publish_errors | {"hub.repo": message}
                        outcomes[request.folder] = replace(finished, publish_errors=errors)
                    if self._progress or not pushed:
                        print(printable(message), file=sys.stderr)
        return [outcomes[request.folder] for request in requests]

    def _lock_and_launch(self, requests: list[Request], hooks: HookRunner) -> dict[Folder, RunOutcome]:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        outcomes: dict[Folder, RunOutcome] = {}
        locks: dict[Folder, ExitStack] = {}

        def on_end(request: Request, outcome: RunOutcome, is_new: bool = True) -> None:
            """Unlocks the folder at once, so that it can be resumed while other jobs go on."""
            outcomes[request.folder] = outcome
            if isinstance(outcome, InputError):
                discard_unstarted(request.folder)
            locks[request.folder].close()
            hooks.end(request.spec, outcome, is_new)

        with ExitStack() as stack:
            for request in requests:
                lock = locks[request.folder] = stack.enter_context(ExitStack())
                try:
                    lock.enter_context(lock_run(request.folder, partial(self._announce_wait, request.folder)))
                except (InputError, StoreError) as error:
                    outcomes[request.folder] = error
                    hooks.end(request.spec, error)
                except RunError as error:  # another driver has it
                    outcomes[request.folder] = error
                    hooks.leave_running(request.spec)
            if not (locked := [request for request in requests if request.folder not in outcomes]):
                return outcomes

            log = (locked[0].folder if len(requests) == 1 else locked[0].folder.parent).on_disk / LOG
            for request in locked:
                if request.folder.is_remote:
                    locks[request.folder].enter_context(_uploading_log(log, request.folder))
            terminal = stack.enter_context(diverted_output(log))
            progress = stack.enter_context(Progress(terminal, self._progress, several=len(requests) > 1))
            stack.enter_context(impatient_client())

            for request in locked:
                if request.note:
                    progress.of(request.folder).note(request.note)
                if result := finished_result(request, progress.of(request.folder).note):
                    on_end(request, result, is_new=False)
            if unfinished := [request for request in locked if request.folder not in outcomes]:
                progress.stage("Checking the inputs")
                from orchestrator.driver.launch import launch

                launch(unfinished, self._address, progress, log, on_end)
        return outcomes

    def _announce_wait(self, folder: Folder) -> None:
        if self._progress:
            print(f"Waiting to see whether the last driver of {folder.path} is alive.", file=sys.stderr)


@contextmanager
def _uploading_log(log: Path, folder: Folder) -> Iterator[None]:
    """On exit, appends what the local log has gained to the log in the run's remote folder."""
    start = log.stat().st_size if log.exists() else 0
    try:
        yield
    finally:
        with suppress(OSError, StoreError):
            if folder.has(IDENTITY):
                folder.write(LOG, (folder.read(LOG) if folder.has(LOG) else b"") + log.read_bytes()[start:])
