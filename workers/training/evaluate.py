"""Scores a model on the held-out rows, and keeps each row's part in the score."""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import compress

import pyarrow as pa

from workers.contract.checkpoint import SCORED_ROWS, earlier_messages_column, score_columns
from workers.data.example import Example
from workers.data.shards import SplitReader
from workers.errors import InputError
from workers.generation.generator import Generator
from workers.metrics.classification import ACCURACY, CONFIDENCE, MACRO_F1, macro_f1
from workers.objectives import Objective, ScoreColumns
from workers.sections import LOSS
from workers.spec import Spec
from workers.step.runner import StepRunner
from workers.training.eval_sets import SetEvaluator

_ROWS_AT_ONCE = 256
_LABELLED_ROWS_AT_ONCE = 32  # each is a sequence for every label, and progress should show


class Evaluator:
    """Every rank must make the same calls."""

    def __init__(
        self, spec: Spec, reader: SplitReader, generator: Generator, sets: SetEvaluator | None = None
    ) -> None:
        self._spec, self._reader, self._generator = spec, reader, generator
        self.rows, self._sets = reader.rows, sets

    def evaluate_all(
        self, runner: StepRunner, objective: Objective
    ) -> tuple[dict[str, float | None], dict[str, pa.Table]]:
        """Scores the held-out rows, and then `eval.sets`. Returns each table by its file's name."""
        scores, table = self.evaluate(runner, objective)
        losses, tables = self._sets.evaluate(runner) if self._sets and scores[LOSS] is not None else ({}, {})
        if None in losses.values():
            return {LOSS: None}, {}
        return scores | losses, {SCORED_ROWS: table} | tables

    def evaluate(
        self, runner: StepRunner, objective: Objective, advance: Callable[[int], None] = lambda _: None
    ) -> tuple[dict[str, float | None], pa.Table]:
        """Returns the scores by name, and a table with a row per example. A non-finite loss is None.

        A row that was truncated before its last reply has a loss, and nulls for its metrics.
        """
        tables, earlier = [], []
        at_once = _LABELLED_ROWS_AT_ONCE if self._spec.dataset_type.has_labels else _ROWS_AT_ONCE
        for start in range(0, self.rows, at_once):
            examples = self._reader.take(range(start, min(start + at_once, self.rows)))
            metrics = cache(partial(self._metrics, runner, examples))
            losses = objective.evaluate(examples, runner, metrics)
            if not math.isfinite(sum(map(sum, losses.values()))):
                return {LOSS: None}, pa.table({})
            texts = {"prompt": [row.prompt for row in examples], "reference": [row.reply for row in examples]}
            tables.append(pa.table(texts | losses | metrics()))
            earlier += [row.earlier_messages for row in examples]
            advance(len(examples))
        table = pa.concat_tables(tables, promote_options="default")
        for name, column in earlier_messages_column(earlier).items():
            table = table.append_column(name, [column])
        if self._spec.metrics and "answer" not in table.column_names:
            raise InputError(
                f"{self._spec.metrics[0].key}: every held-out row is truncated before its last reply, "
                "so there is no prompt to answer. Raise data.max_length."
            )
        return {name: _mean(table, name) for name in self._spec.score_names}, table

    def samples(self, runner: StepRunner) -> list[dict[str, str]]:
        """Generates completions of the first few distinct prompts."""
        settings, by_prompt = self._spec.eval, {}
        for example in self._reader.take(range(min(self.rows, max(_ROWS_AT_ONCE, settings.samples)))):
            if self._generator.is_answerable(example):
                by_prompt[example.earlier_messages, example.prompt] = example
        examples = list(by_prompt.values())[: settings.samples]
        earlier = earlier_messages_column([messages for messages, _ in by_prompt])
        completions = self._generator.generate(runner, examples, settings.generation.max_new_tokens)
        return [
            {"prompt": example.prompt, "reference": example.reply, "answer": completion.text}
            | {name: column[row] for name, column in earlier.items()}
            for row, (example, completion) in enumerate(zip(examples, completions, strict=True))
        ]

    def _metrics(self, runner: StepRunner, examples: list[Example]) -> ScoreColumns:
        is_asked = list(map(self._generator.is_answerable, examples))
        if not (self._spec.scores_answers and (asked := list(compress(examples, is_asked)))):
            return {}
        completions = self._generator.generate(runner, asked, self._spec.eval.generation.max_new_tokens)
        answers = [completion.text for completion in completions]
        scores = self._generator.score(runner.ranks, asked, completions)
        columns: ScoreColumns = {"reference": [example.reply for example in asked], "answer": answers}
        if self._spec.dataset_type.has_labels:
            columns[CONFIDENCE] = [completion.confidence for completion in completions]
            columns[ACCURACY] = [
                float(row.reply == answer) for row, answer in zip(asked, answers, strict=True)
            ]
        remaining = {name: iter(values) for name, values in (columns | scores).items()}
        return {name: [next(remaining[name]) if has else None for has in is_asked] for name in remaining}


def _mean(table: pa.Table, name: str) -> float:
    if name == MACRO_F1 and name not in table.column_names:  # which is no mean over rows
        return macro_f1(table["reference"].to_pylist(), table["answer"].to_pylist())
    total, size = score_columns(table.column_names, name)
    values = table[total].drop_null().to_pylist()
    return math.fsum(values) / (sum(table[size].to_pylist()) if size else len(values))
