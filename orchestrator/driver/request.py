"""A job that has been asked for: its spec, its files, and the run folder that it belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from orchestrator.dataprep.eval_sets import SetSources, files_of_sets
from orchestrator.dataprep.image_detection import refuse_unreached_parts
from orchestrator.results import Run
from orchestrator.run_folder.fingerprint import has_training_images
from orchestrator.run_folder.folder import choose_folder
from orchestrator.run_folder.s3_lease import fenced
from orchestrator.run_folder.stored_data import resolve_data
from orchestrator.sweep.tune_objects import TuneObjects
from workers.data.sources import Commits, Source, commits_of
from workers.errors import InputError, OrchestratorError
from workers.spec import Spec
from workers.storage import Folder

RunOutcome = Run | OrchestratorError


@dataclass(frozen=True)
class Request:
    spec: Spec
    sources: list[Source]
    contents: dict[str, str]  # digests of its files, by spec key
    folder: Folder
    note: str | None  # why this is a new run beside an old one of the same name, or has an old one's defaults
    refusal: InputError | None = None  # to raise if the run has work left
    sets: SetSources = field(default_factory=dict)
    tune: TuneObjects = field(default_factory=TuneObjects)

    @property
    def commits(self) -> Commits:
        """Those of its Hub data sets."""
        return commits_of([*self.sources, *files_of_sets(self.sets)])


def make_requests(specs: list[Spec], tune: TuneObjects | None = None) -> list[Request]:
    """Checks all that can be checked without a heavy library, and writes nothing."""
    tune = tune or TuneObjects()
    requests: dict[Folder, Request] = {}
    for given in specs:
        with naming_errors(given, len(specs) > 1):
            data = resolve_data(given)
            if not has_training_images(data.contents):
                refuse_unreached_parts(data.spec)
            folder, spec, note = choose_folder(data.spec, data.contents)
            if folder in requests:
                raise InputError(f"two specs would both run in {folder.path}. Give each its own name.")
            refusal = data.refusal or tune.refusal(spec, folder)
            requests[folder] = Request(
                spec, data.sources, data.contents, fenced(folder), note, refusal, data.sets, tune
            )
    return list(requests.values())


@contextmanager
def naming_errors(spec: Spec, among_several: bool) -> Iterator[None]:
    """Puts the job's name before an input error, if there are several jobs."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{spec.name}: {error}") if among_several else error from None
