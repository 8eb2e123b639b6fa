"""The held-out rows that a run's winner did worst on. Being the user's data, they are only in the report."""

from dataclasses import dataclass
from typing import Any

from orchestrator.dataprep.cache import ShardCache
from orchestrator.reporting.formatting import format_score, score_label
from orchestrator.run_folder.result import RunResult
from workers.contract.checkpoint import EARLIER_MESSAGES, SCORED_ROWS
from workers.data.example import Example
from workers.data.shards import SplitReader, read_table
from workers.sections import LOSS
from workers.spec import Spec
from workers.storage import Folder

_ROWS = 10
_CHARACTERS = 2000  # of a text
_TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class WorstRow:
    place: str  # empty if it is not known
    scores: str
    texts: dict[str, str]  # by label


@dataclass(frozen=True)
class WorstRows:
    metric: str  # that orders them, before the loss
    total: int
    rows: list[WorstRow]


def worst_rows(run: RunResult, spec: Spec) -> WorstRows | None:
    """Reads the winner's stored scores. The run's shards, while they last, add what those lack."""
    if not run.best or not (folder := Folder(run.path) / "trials" / run.best.id).has(SCORED_ROWS):
        return None
    if not (rows := read_table(folder, SCORED_ROWS).to_pylist()):
        return None
    for row in rows:
        row[LOSS] = row["nll"] / row["tokens"] if "nll" in row else row["loss"]
    # A row has no macro F1, and a classifier's mistakes come before its doubts.
    metric = next((name for name in (run.metric, "accuracy") if name != LOSS and name in rows[0]), LOSS)
    sign = -1 if metric == LOSS or (metric == run.metric and run.mode == "min") else 1
    scored = [position for position, row in enumerate(rows) if row[metric] is not None]
    worst = sorted(scored, key=lambda at: (sign * rows[at][metric], -rows[at][LOSS]))[:_ROWS]

    cached = ShardCache(spec.output, run.data.fingerprint).find()
    examples = SplitReader(cached.eval).take(worst) if cached else [Example(())] * len(worst)
    names = [name for name in (*spec.score_names, "confidence") if name in rows[0]]
    if not spec.task_definition.has_eval_loss:
        names.remove(LOSS)
    found = []
    for position, example in zip(worst, examples, strict=True):
        row = rows[position]
        scores = ", ".join(f"{score_label(name)} {format_score(row[name])}" for name in names)
        found.append(WorstRow(example.origin, scores, _texts(run, row, example)))
    return WorstRows(score_label(metric), len(rows), found)


def _texts(run: RunResult, row: dict[str, Any], example: Example) -> dict[str, str]:
    reference = row.get("reference") or example.reply
    texts = {"Earlier": row.get(EARLIER_MESSAGES), "Prompt": row["prompt"], "Reference": reference}
    if not (row["prompt"] or reference):
        texts = {"Text": _decoded(run, example)}
    shown = {label: text for label, text in texts.items() if text}
    if row.get("answer") is not None:  # an empty answer is a mistake to see
        shown["Answer"] = row["answer"]
    return {label: text[:_CHARACTERS] + "…" if text[_CHARACTERS:] else text for label, text in shown.items()}


def _decoded(run: RunResult, example: Example) -> str:
    """Plain text is stored only as tokens."""
    from tokenizers import Tokenizer

    assert run.best
    if not (example.sequences and run.best.path and (weights := Folder(run.best.path)).has(_TOKENIZER)):
        return ""
    return str(Tokenizer.from_buffer(weights.read(_TOKENIZER)).decode(example.sequences[0].ids.tolist()))
