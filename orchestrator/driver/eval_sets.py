"""Takes a run's `eval.sets` from their files into its folder."""

from collections.abc import Callable
from functools import partial

from orchestrator.dataprep.eval_sets import EncodedSet, encode_sets, files_of_sets
from orchestrator.dataprep.inputs import Inputs
from orchestrator.dataprep.unchanged import unchanged
from orchestrator.driver.request import Request
from orchestrator.run_folder.fingerprint import set_digests
from orchestrator.run_folder.trained_rows import trained_on
from workers.contract.eval_sets import find_sets, write_sets
from workers.errors import InputError


def encode_missing_sets(request: Request, inputs: Inputs) -> list[EncodedSet]:
    """Encodes the sets, unless the run has them: it stays on the rows that it began with."""
    if not request.sets or request.sets.keys() <= find_sets(request.folder).keys():
        return []
    with unchanged(files_of_sets(request.sets), request.contents, partial(set_digests, request.sets)):
        encoded = encode_sets(request.spec, inputs.encoder, request.sets)
    if errors := [found.error for found in encoded if found.error]:
        raise InputError(errors[0])
    return encoded


def store_sets(
    request: Request, sets: list[EncodedSet], shared: dict[str, str], note: Callable[[str], None]
) -> None:
    """Call it once the run has recorded its training rows. `shared` is what all of those have."""
    if not sets:
        return
    trained, system, stored = trained_on(request.folder.path), shared.get("system"), {}
    for found in sets:
        summary, overlap = found.summarize(trained, system or request.spec.data.system)
        stored[found.name] = found.examples, summary
        for line in filter(None, [*found.notes(), overlap]):
            note(line)
    write_sets(request.folder, stored)
