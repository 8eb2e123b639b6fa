"""Scores each model by measures that mean the same for both."""

import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from orchestrator.inference.comparison.metrics import BITS_PER_BYTE, has_same_rewards, with_shared_metrics
from orchestrator.inference.comparison.rows import PairedRows
from orchestrator.inference.comparison.sides import Side, Sides
from orchestrator.inference.eval_data import EvalData
from orchestrator.inference.evaluation import with_fp32_fallback
from orchestrator.inference.model_source import ModelSource, Overrides
from orchestrator.inference.scoring import RowScorer
from workers.data.example import Example
from workers.data.shards import SplitReader
from workers.data.tokenize.encode import is_answerable
from workers.errors import InputError
from workers.generation.metric_set import MetricSet
from workers.metrics.classification import ACCURACY, MACRO_F1
from workers.sections import LOSS, REWARD, Params
from workers.spec import Spec
from workers.storage import Folder
from workers.tasks import dpo

# With no reference model: how often, and by how much, the chosen answer is the more likely.
_WITHOUT_REFERENCE = {dpo.ACCURACY: "preference_accuracy", dpo.LOG_RATIO: "logprob_margin"}


@dataclass(frozen=True)
class Scoring:
    """What both models are scored by. It is settled before either is loaded."""

    specs: list[Spec]
    names: list[str]  # the first decides, unless a run was ranked by another
    notes: list[str] = field(default_factory=list)
    reference: str | None = None  # of preference pairs: start or base, if both have the same


def choose_scoring(sides: Sides, paired: PairedRows) -> Scoring:
    specs, kind = with_shared_metrics(paired.specs), paired.specs[0].dataset_type
    has_prompts = any(is_answerable(row[0].examples[0], kind) for row in paired.rows)
    scoring = _of_pairs(sides, specs) if kind.takes_pairs else _of_losses(paired, specs)
    names = list(scoring.names)
    changes: Params = {}
    if any(spec.dataset_type.has_labels for spec in specs):
        names += [ACCURACY, MACRO_F1]
    if not has_prompts:
        changes = {"eval.metrics": [], "objective.rewards": []}
    elif not (names or specs[0].metrics):
        changes = {"eval.metrics": ["exact_match"]}
    elif specs[0].objective.rewards and has_same_rewards(paired.specs):
        names.append(REWARD)
    specs = [spec.with_params(changes) for spec in specs]
    if not (names := list(dict.fromkeys([*names, *(metric.name for metric in specs[0].metrics)]))):
        raise InputError(f"{scoring.notes[0]} Set data.columns.text, for a file that --data names.")
    metrics = MetricSet(specs[0].metrics)  # so that a faulty one is reported before any model loads
    if kind.is_prompt_only:
        metrics.check([row[0].examples[0] for row in paired.rows])
    return replace(scoring, specs=specs, names=names)


def _of_losses(paired: PairedRows, specs: list[Spec]) -> Scoring:
    if not specs[0].task_definition.has_eval_loss:
        return Scoring(specs, [])
    if paired.has_same_tokens:
        return Scoring(specs, [LOSS])
    if all(a.text and a.text == b.text for a, b in paired.rows):
        note = "The two have different tokens for the same text, so the loss is given in bits per byte."
        return Scoring(specs, [BITS_PER_BYTE], [note])
    return Scoring(specs, [], ["The loss is left out, since the two are to predict different texts."])


def _of_pairs(sides: Sides, specs: list[Spec]) -> Scoring:
    """DPO's loss and reward margin are left out, since each run may scale them by another beta."""
    keys = {"name", "revision", "adapter", "quantization"}
    for reference in ("start", "base"):
        first, second = (_reference_spec(side.source, reference, {}) for side in sides)
        if first and second and first.model.model_dump(include=keys) == second.model.model_dump(include=keys):
            model = "the adapter that both began from" if reference == "start" else "the base of both"
            return Scoring(specs, [*_WITHOUT_REFERENCE], [f"The reference model is {model}."], reference)
    note = "The two have no reference model in common, so pairs are ranked by their own logprobs."
    return Scoring(specs, [*_WITHOUT_REFERENCE.values()], [note])


def _reference_spec(source: ModelSource, reference: str, overrides: Overrides) -> Spec | None:
    return source.start_spec(overrides) if reference == "start" else source.base_spec(overrides)


def score_side(
    side: Side, index: int, paired: PairedRows, scoring: Scoring, overrides: Overrides
) -> pa.Table:
    """Returns an evaluation's table, with a row for each of the paired rows."""
    rendered = [row[index] for row in paired.rows]
    with tempfile.TemporaryDirectory() as scratch:

        def score(spec: Spec, keys: Overrides) -> pa.Table:
            examples = chain.from_iterable(row.examples for row in rendered)
            data = EvalData(Folder(tempfile.mkdtemp(dir=scratch)) / "rows", examples, None, spec)
            scorer = RowScorer(spec, data, side.source.saved.labels, with_answers=True)
            if scoring.reference:
                reference = _reference_spec(side.source, scoring.reference, keys)
                assert reference
                scorer.precompute_reference(reference)
            elif spec.task_definition.precomputes_reference:
                scorer.reader = _NoReference(data.split)
            return scorer.score(side.label, spec)

        table = with_fp32_fallback(scoring.specs[index], overrides, score)
    if table.num_rows > len(rendered):  # a document's blocks are summed
        row = np.repeat(np.arange(len(rendered)), [len(each.examples) for each in rendered])
        sums = {name: np.bincount(row, table[name].to_numpy()) for name in ("nll", "tokens")}
        firsts = table.take(np.unique(row, return_index=True)[1]).to_pydict()
        table = pa.table(firsts | sums | {"tokens": sums["tokens"].astype(int)})
    columns = table.to_pydict()
    if BITS_PER_BYTE in scoring.names:
        columns["nll"] = [nll / math.log(2) for nll in columns["nll"]]
        columns["tokens"] = [len(row.text.encode(errors="replace")) for row in rendered]
    if MACRO_F1 in scoring.names and ACCURACY not in columns:  # beside a classifier, an answer is a label
        columns["reference"] = [row.examples[0].reply.strip() for row in rendered]
        columns["answer"] = [answer and answer.strip() for answer in columns["answer"]]
        pairs = zip(columns["reference"], columns["answer"], strict=True)
        columns[ACCURACY] = [None if answer is None else float(answer == label) for label, answer in pairs]
    if not scoring.reference and scoring.specs[index].dataset_type.takes_pairs:
        columns = {_WITHOUT_REFERENCE.get(name, name): values for name, values in columns.items()}
    return pa.table(columns)


class _NoReference(SplitReader):
    def take(self, positions: Iterable[int]) -> list[Example]:
        return [replace(pair, reference_logprobs=(0.0, 0.0)) for pair in super().take(positions)]
