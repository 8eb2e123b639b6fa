"""A job that has been asked for: its spec, its files, and the run folder that it belongs to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from orchestrator.dataprep.image_detection import open_sources, refuse_unreached_parts
from orchestrator.results import Run
from orchestrator.run_folder.fingerprint import content_digests, has_training_images, without_images
from orchestrator.run_folder.folder import choose_folder, read_identity
from orchestrator.run_folder.s3_lease import fenced
from workers.data.sources import Source, find_sources
from workers.errors import InputError, OrchestratorError
from workers.spec import Spec
from workers.storage import Folder

RunOutcome = Run | OrchestratorError
OnEnd = Callable[[Folder, RunOutcome], None]


@dataclass(frozen=True)
class Request:
    spec: Spec
    sources: list[Source]
    contents: dict[str, str]
    folder: Folder
    change: str | None  # why this is a new run beside an old one of the same name


def make_requests(specs: list[Spec]) -> list[Request]:
    """Checks all that can be checked without a heavy library, and writes nothing."""
    requests: dict[Folder, Request] = {}
    for given in specs:
        with naming(given, len(specs) > 1):
            spec, sources = open_sources(given)
            contents = content_digests(spec, sources)
            if spec.vision and not given.vision and _has_begun(given, without_images(contents)):
                # It began under a release that read no images, and goes on as it began.
                spec, sources, contents = (
                    given,
                    find_sources(given.data, given.dataset_type),
                    without_images(contents),
                )
            if not has_training_images(contents):
                refuse_unreached_parts(spec)
            folder, change = choose_folder(spec, contents)
            request = Request(spec, sources, contents, fenced(folder), change)
            if requests.setdefault(request.folder, request) is not request:
                raise InputError(
                    f"two specs would both run in {request.folder.path}. Give each its own name."
                )
    return list(requests.values())


def _has_begun(spec: Spec, contents: dict[str, str]) -> bool:
    return bool(read_identity(choose_folder(spec.with_params({"on_change": "new"}), contents)[0]))


@contextmanager
def naming(spec: Spec, among_several: bool) -> Iterator[None]:
    """Says which job an input error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{spec.name}: {error}") if among_several else error from None
