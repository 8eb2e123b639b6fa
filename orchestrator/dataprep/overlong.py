"""Refuses a job that would lose many rows to a length limit which nobody chose."""

import numpy as np

from orchestrator.dataprep.row_counts import RowCounts
from orchestrator.dataprep.subsample import pool_of
from workers.data.sources import Source
from workers.data.tokenize.encode import Encoder

MANY_OVERLONG = 0.05  # of the rows


def overlong_refusal(counts: RowCounts, encoder: Encoder, sources: list[Source]) -> str | None:
    """Judges the training rows, those of data.eval and each entry that has a share by themselves."""
    if not encoder.data.refuses_many_overlong:
        return None
    pools = np.array([pool_of(source) for source in sources])
    firsts = {
        pools[number]: (number, drop) for number, drop in reversed(counts.drops) if drop.reason == "overlong"
    }
    for number, first in sorted(firsts.values(), key=lambda item: item[0]):
        lost = sum(len(lengths) for at, lengths in counts.overlong.items() if pools[at] == pools[number])
        rows = lost + int((pools[counts["source"]] == pools[number]).sum())
        if lost > max(1, MANY_OVERLONG * rows):
            key = "data.eval" if sources[number].held_out else "data.train"
            cause = f"{lost:,} of {rows:,} rows are too long, first {first.detail}"
            fix = _way_to_keep(np.concatenate(list(counts.overlong.values())).tolist(), encoder)
            return f"{key}: {cause}. {fix}, or set data.overlong: drop to go on without them."
    return None


def _way_to_keep(lengths: list[int], encoder: Encoder) -> str:
    room = encoder.context - encoder.dataset_type.is_prompt_only if encoder.context else max(lengths)
    if not (fitting := [length for length in lengths if length <= room]):
        return f"Use a model with a context of {max(lengths)} tokens, shorten the rows"
    if beyond := len(lengths) - len(fitting):
        return (
            f"Set data.max_length: {max(fitting)} to keep all but {beyond:,} that exceed the model's context"
        )
    return f"Set data.max_length: {max(fitting)} to keep them"
