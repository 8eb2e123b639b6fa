"""Scores a model on `eval.sets`, in a way that leaves its training as it would be without them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import pyarrow as pa

from workers.contract.checkpoint import earlier_messages_column
from workers.contract.eval_sets import find_sets, scored_rows_file
from workers.data.example import Example
from workers.data.shards import SplitReader
from workers.errors import StoreError
from workers.model.precision import NotFinite
from workers.sections.eval_sets import loss_name
from workers.spec import Spec
from workers.step.runner import StepRunner
from workers.storage import Folder

_ROWS_AT_ONCE = 64


class SetEvaluator:
    """Every rank must make the same calls. `longest` is the length that the runner was planned for."""

    def __init__(self, spec: Spec, run: Folder, longest: int) -> None:
        self._spec, self._run, self._longest = spec, run, longest
        self._readers: dict[str, SplitReader] = {}

    def evaluate(self, runner: StepRunner) -> tuple[dict[str, float | None], dict[str, pa.Table]]:
        """Returns the losses by name, and each set's table of rows by its file's name.

        A loss that is not finite is left out, since None would mark the trial as diverged. Only one that
        ranks the trials does that, as the held-out loss does.
        """
        scores: dict[str, float | None] = {}
        tables = {}
        for name in self._spec.eval.sets:
            decides = loss_name(name) == self._spec.goal.metric
            try:
                table = score_set(runner, self._reader(name), self._longest)
            except NotFinite:  # which would move the trial from fp16 to fp32
                if decides:
                    raise
                continue
            if math.isfinite(loss := mean_loss(table)):
                scores[loss_name(name)], tables[scored_rows_file(name)] = loss, table
            elif decides:
                scores[loss_name(name)] = None
        return scores, tables

    def _reader(self, name: str) -> SplitReader:
        """Opens the sets at first use: a group may take its job before the driver has written them."""
        if name not in self._readers:
            self._readers = {found: SplitReader(split) for found, split in find_sets(self._run).items()}
        if name not in self._readers:
            raise StoreError(f"{self._run.path} has lost the rows of eval.sets.{name}. Run it again.")
        return self._readers[name]


def score_set(
    runner: StepRunner, reader: SplitReader, longest: int, advance: Callable[[int], None] = lambda _: None
) -> pa.Table:
    """Returns the prompt, negative log-likelihood and predicted tokens of each row.

    Memory was planned, and packing probed, for sequences of up to `longest` tokens, so a longer row goes
    alone. The runners are copies, so that running out of memory here shrinks no training step.
    """
    packed = replace(runner, finite_rows=None)
    alone = replace(packed, limits=runner.limits.within(1))
    scored, earlier = [], []
    for start in range(0, reader.rows, _ROWS_AT_ONCE):
        examples = dict(enumerate(reader.take(range(start, min(start + _ROWS_AT_ONCE, reader.rows)))))
        long = {row for row, example in examples.items() if max(map(len, example.sequences)) > longest}
        nll = _nll(packed, examples, examples.keys() - long) | _nll(alone, examples, long)
        scored += [
            {"prompt": example.prompt, "nll": nll[row], "tokens": example.trained_tokens}
            for row, example in examples.items()
        ]
        earlier += [example.earlier_messages for example in examples.values()]
        advance(len(examples))
    return pa.table(pa.Table.from_pylist(scored).to_pydict() | earlier_messages_column(earlier))


def _nll(runner: StepRunner, examples: dict[int, Example], rows: Iterable[int]) -> dict[int, float]:
    if not (ordered := sorted(rows)):
        return {}
    return dict(zip(ordered, runner.nll([examples[row] for row in ordered]), strict=True))


def mean_loss(table: pa.Table) -> float:
    return float(sum(table["nll"].to_pylist()) / sum(table["tokens"].to_pylist()))
