"""Scores a model on the held-out rows, and keeps each row's part in the score."""

import math
from typing import Any

import pyarrow as pa

from workers.contract.checkpoint import score_columns
from workers.data.example import Example
from workers.data.shards import SplitReader
from workers.generation.generator import Completion, Generator
from workers.objectives import Objective
from workers.sections import LOSS, REWARD
from workers.spec import Spec
from workers.step.runner import StepRunner

_ROWS_AT_ONCE = 256


class Evaluator:
    """Every rank must make the same calls."""

    def __init__(self, spec: Spec, reader: SplitReader, generator: Generator) -> None:
        self._spec, self._reader, self._generator = spec, reader, generator
        self.rows = reader.rows

    def evaluate(self, runner: StepRunner, objective: Objective) -> tuple[dict[str, float | None], pa.Table]:
        """The scores by name, and a table with a row per example. A loss that is not finite is None."""
        parts = []
        for start in range(0, self.rows, _ROWS_AT_ONCE):
            examples = self._reader.take(range(start, min(start + _ROWS_AT_ONCE, self.rows)))
            measured = objective.held_out(examples, runner)
            if not math.isfinite(sum(map(sum, measured.values()))):
                return {LOSS: None}, pa.table({})
            judged = self._task_scores(runner, examples)
            measured = measured or {"loss": [0 - reward for reward in judged[REWARD]]}
            parts.append(pa.table({"prompt": [example.prompt for example in examples]} | measured | judged))
        table = pa.concat_tables(parts)
        return {name: _mean(table, name) for name in self._spec.score_names}, table

    def samples(self, runner: StepRunner) -> list[dict[str, str]]:
        """Answers to the first few distinct prompts."""
        count, asked = self._spec.eval.samples, self._generator.asked
        examples = self._reader.take(range(min(self.rows, max(_ROWS_AT_ONCE, count))))
        whole = [one for one in examples if 0 < asked(one).reply_start <= len(asked(one))]
        chosen = list({example.prompt: example for example in whole}.values())[:count]
        return [
            {"prompt": example.prompt, "reference": example.reply, "answer": reply.text}
            for example, reply in zip(chosen, self._replies(runner, chosen), strict=True)
        ]

    def _task_scores(self, runner: StepRunner, examples: list[Example]) -> dict[str, Any]:
        if not self._spec.metrics:
            return {}
        replies = self._replies(runner, examples)
        texts = {"reference": [one.reply for one in examples], "answer": [one.text for one in replies]}
        return texts | self._generator.scores(runner.engine.ranks, examples, replies)

    def _replies(self, runner: StepRunner, examples: list[Example]) -> list[Completion]:
        return self._generator.replies(runner, examples, self._spec.eval.generation.max_new_tokens)


def _mean(table: pa.Table, name: str) -> float:
    total, size = score_columns(table.column_names, name)
    return math.fsum(table[total].to_pylist()) / (sum(table[size].to_pylist()) if size else len(table))
