"""Pairs the rows, scores one model after the other, and reports what differs."""

import math
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from orchestrator.dataprep.in_memory import save_rows
from orchestrator.dataprep.labels import unknown_labels_note
from orchestrator.inference.comparison.metrics import BITS_PER_BYTE, LOSSES, deciding_goal
from orchestrator.inference.comparison.rows import PairedRows, pair_rows
from orchestrator.inference.comparison.scores import Scoring, choose_scoring, score_side
from orchestrator.inference.comparison.settings import differing_settings
from orchestrator.inference.comparison.sides import Side
from orchestrator.inference.comparison.verdict import verdict_of
from orchestrator.inference.model_source import ModelSource, Overrides
from orchestrator.inference.reports.comparison import Changes, Comparison, PairedScore
from orchestrator.inference.scored_rows import Columns, score_columns_of, text_columns, write_columns
from orchestrator.inference.scoring import interval
from orchestrator.reporting.few_rows import distinct_prompts
from orchestrator.sweep.bootstrap import bootstrap, resampling_units
from workers.contract.checkpoint import EARLIER_MESSAGES
from workers.metrics.classification import ACCURACY, CONFIDENCE, MACRO_F1
from workers.sections import LOSS
from workers.spec import Spec

_ROUNDING = 1e-4  # by which a row's score may differ for the same weights, as when they are merged


def compare_sources(
    sources: list[ModelSource],
    specs: list[Spec],
    data: Any,
    max_rows: int | None,
    metric: str | None,
    output: Path | None,
    overrides: Overrides,
) -> Comparison:
    is_in_memory = not (data is None or isinstance(data, str | os.PathLike))
    if data is None:  # the other run's held-out rows may lack the system prompt that all of this one's had
        pairs = zip(specs, sources, strict=True)
        specs = [spec.with_params({"data.system": source.saved.system}) for spec, source in pairs]
    sides = list(map(Side, "AB", sources, specs))
    if is_in_memory:
        paired = _pair_rows_in_memory(sides, data, max_rows)
    else:
        paired = pair_rows(sides, None if data is None else os.fspath(data), max_rows)
    scoring = choose_scoring(sides, paired)
    goal = deciding_goal(sides, scoring.names, metric)
    texts = _text_columns(paired, "data" if is_in_memory else None)
    # The rows of one prompt are resampled together, whichever format either model puts it in.
    prompts = {name: texts.get(name, [""] * len(paired.rows)) for name in ("prompt", EARLIER_MESSAGES)}
    tables = [score_side(side, index, paired, scoring, overrides) for index, side in enumerate(sides)]
    tables = [
        pa.table(dict(zip(table.column_names, table.columns, strict=True)) | prompts) for table in tables
    ]

    scores = {name: _paired_score(tables, name) for name in scoring.names}
    judged = ACCURACY if goal.metric == MACRO_F1 else _column(goal.metric)
    columns = texts | _score_columns(tables, scoring)
    by_row = zip(columns[f"a_{judged}"], columns[f"b_{judged}"], strict=True)
    gains = [goal.sign * _change(b, a) for a, b in by_row]  # of B
    columns["better"] = ["B" if gain > 0 else "A" if gain < 0 else "" for gain in gains]
    changes = _changes(columns, judged, gains)

    units = resampling_units(tables[0])
    scored = {unit for unit, score in zip(units, columns[f"a_{judged}"], strict=True) if score is not None}
    changed = {unit for unit, gain in zip(units, gains, strict=True) if gain}
    is_same = not changes.rows and not any(_change(score.a.value, score.b.value) for score in scores.values())
    verdict = verdict_of(goal, scores[goal.metric].difference, len(scored), len(changed), is_same)
    if output:
        write_columns(output, columns)
    notes = [*paired.notes, *filter(None, (side.unknown_rows_note() for side in sides)), *scoring.notes]
    for side, spec, table in zip(sides, scoring.specs, tables, strict=True):
        if spec.dataset_type.has_labels:
            references = table["reference"].to_pylist()
            notes += filter(None, [unknown_labels_note(side.label, side.source.saved.labels, references)])
    a, b = map(_described, sources)
    settings, written = differing_settings(*sources), str(output) if output else None
    return Comparison(a, b, paired.counts, scores, verdict, settings, changes, notes, written)


def _pair_rows_in_memory(sides: list[Side], data: Any, max_rows: int | None) -> PairedRows:
    with tempfile.TemporaryDirectory() as scratch:
        file = save_rows(data, scratch, sides[0].spec.data.columns)
        reading = [replace(side, spec=side.spec.with_params({"data.train": file})) for side in sides]
        paired = pair_rows(reading, "data", max_rows)
    first_drop = paired.counts.first_drop and paired.counts.first_drop.replace(file, "data")
    return replace(paired, counts=replace(paired.counts, first_drop=first_drop))


def _described(source: ModelSource) -> str:
    """Two runs may have one name, and two trials one run."""
    if origin := source.origin:
        return f"{origin.run.path}, trial {origin.trial.id}"
    return source.name


def _paired_score(tables: list[pa.Table], name: str) -> PairedScore:
    a, b = bootstrap(tables, LOSS if name in LOSSES else name).T
    prompts = distinct_prompts(tables[0], name)
    return PairedScore(*(interval(scores, prompts) for scores in (a, b, b - a)))


def _column(score: str) -> str:
    return "loss" if score == LOSS else score


def _text_columns(paired: PairedRows, data_name: str | None) -> Columns:
    """Has the plainer of the two prompts, and both references if the runs write them differently."""
    a, b = (
        text_columns((row[index].examples[0] for row in paired.rows), spec, data_name)
        for index, spec in enumerate(paired.specs)
    )
    if "prompt" in a:
        a["prompt"] = [
            min(pair, key=lambda text: (len(text), text))
            for pair in zip(a["prompt"], b["prompt"], strict=True)
        ]
    if EARLIER_MESSAGES in b:
        a.setdefault(EARLIER_MESSAGES, b[EARLIER_MESSAGES])
    if "text" in a:  # the whole of a document, and not its first block
        a["text"] = [text and (row[0].text or text) for text, row in zip(a["text"], paired.rows, strict=True)]
    if a.get("reference") != b.get("reference"):
        none = [""] * len(paired.rows)
        a["a_reference"], a["b_reference"] = a.pop("reference", none), b.get("reference", none)
    return a


def _score_columns(tables: list[pa.Table], scoring: Scoring) -> Columns:
    columns: Columns = {}
    by_side = [score_columns_of(table, has_loss=True) for table in tables]
    for name in ("answer", CONFIDENCE, *scoring.names):
        for label, own in zip("ab", by_side, strict=True):
            if (key := "loss" if name in LOSSES else name) in own:
                columns[f"{label}_{_column(name)}"] = own[key]
    if scoring.names[0] in LOSSES:  # by which a row's loss is weighted
        columns["bytes" if BITS_PER_BYTE in scoring.names else "tokens"] = tables[0]["tokens"].to_pylist()
    return columns


def _change(before: float | None, after: float | None) -> float:
    if before is None or after is None or math.isclose(before, after, rel_tol=_ROUNDING, abs_tol=_ROUNDING):
        return 0
    return after - before


def _changes(columns: Columns, judged: str, gains: list[float]) -> Changes:
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    differs = [row.get("a_answer") != row.get("b_answer") for row in rows]
    changed = [at for at in range(len(rows)) if gains[at] or differs[at]]
    changed.sort(key=lambda at: -abs(gains[at]))
    counts = [columns["better"].count(side) for side in ("A", "B", "")]
    answers = sum(differs) if "a_answer" in columns else None
    return Changes(judged, counts[0], counts[1], counts[2], answers, [rows[at] for at in changed])
