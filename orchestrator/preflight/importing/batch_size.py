"""The examples in a step. Where the other tool packs, its batch counts packed sequences instead."""

import bisect
from collections.abc import Callable

from orchestrator.dataprep.rows import encode_records, read_within_limit
from orchestrator.dataprep.sources import resolve_sources
from orchestrator.preflight.importing.draft import Draft
from workers.data.tokenize.encode import Dropped, Kept, all_dropped_error
from workers.errors import InputError
from workers.spec import Spec

_SAMPLE_ROWS = 2000


def set_batch_size(draft: Draft, load: Callable[[], Spec | None], given: float | None) -> None:
    """`load` returns the spec so far, if it is valid. `given` is the user's own examples per sequence."""
    batch, config = draft.batch, draft.config
    size, formula = batch.micro_batch * batch.accumulation, f"{batch.micro_batch} in a micro-batch"
    formula += f" × {batch.accumulation} accumulated"
    if batch.packing_key:
        examples, source = given, "as given"
        if not given and (spec := load()):
            if measured := draft.attempt(lambda: examples_per_sequence(spec)):
                examples, source = measured[0], f"measured on {measured[1]:,} rows"
            else:
                need = "a measurement of the examples in a packed sequence, for the batch size"
                draft.refuse_unmeasured(config, batch.packing_key, need, "give --examples-per-sequence")
        size = round(size * (examples or 1))
        formula += f" × {examples or 1:.3g} examples to a packed sequence ({source})"
    elif given and not config.is_refused:
        raise InputError(
            "--examples-per-sequence has no effect, since this job packs no examples. Remove it."
        )
    if batch.rollouts > 1:
        size /= batch.rollouts
        formula += f" ÷ {batch.rollouts} rollouts of a prompt"
    one, eight = (max(1, round(size * gpus)) for gpus in (1, 8))
    draft.set("train.batch_size", one, "for one GPU")
    draft.note(
        f"train.batch_size is {one}: {formula}. That is {config.tool}'s step on one GPU. With N "
        f"data-parallel GPUs its step was N times that, so set {eight} to match 8 of them. Here the number "
        "of GPUs changes only the speed."
    )


def examples_per_sequence(spec: Spec) -> tuple[float, int]:
    """Packs a seeded sample of the rows, longest first, each where it fits best. Returns its size too."""
    from orchestrator.dataprep.inputs import open_inputs

    sample = min(spec.data.max_rows or _SAMPLE_ROWS, _SAMPLE_ROWS)
    changes = {
        "data.max_rows": sample,
        "data.bad_rows": "skip",
        "data.eval": None,
        "data.max_eval_rows": None,
    }
    spec, sources = resolve_sources(spec.with_params(changes))
    records = read_within_limit(spec.data, sources)[0]
    results = [result for _, result in encode_records(open_inputs(spec).encoder, sources, records)]
    limit = spec.data.max_length
    if not (lengths := [min(result.length, limit) for result in results if isinstance(result, Kept)]):
        raise all_dropped_error("data.train", next(drop for drop in results if isinstance(drop, Dropped)))
    room: list[int] = []  # left in each sequence, in rising order
    for length in sorted(lengths, reverse=True):
        at = bisect.bisect_left(room, length)
        bisect.insort(room, (room.pop(at) if at < len(room) else limit) - length)
    return len(lengths) / len(room), len(lengths)
