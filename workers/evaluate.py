"""Scores a model on the held-out rows, and keeps each row's part in the score."""

import math
from typing import Any

import pyarrow as pa

from workers.answering import Answerer, Reply
from workers.checkpoint import score_columns
from workers.data.example import Example
from workers.data.shards import SplitReader
from workers.objectives import Objective
from workers.spec import LOSS, REWARD, Spec
from workers.step import Stepper

_ROWS_AT_ONCE = 256


class Evaluator:
    """Every rank must make the same calls."""

    def __init__(self, spec: Spec, reader: SplitReader, answerer: Answerer) -> None:
        self._spec, self._reader, self._answerer = spec, reader, answerer
        self.rows = reader.rows

    def evaluate(self, stepper: Stepper, objective: Objective) -> tuple[dict[str, float | None], pa.Table]:
        """The scores by name, and a table with a row per example. A loss that is not finite is None."""
        parts = []
        for start in range(0, self.rows, _ROWS_AT_ONCE):
            examples = self._reader.take(range(start, min(start + _ROWS_AT_ONCE, self.rows)))
            measured = objective.held_out(examples, stepper)
            if not math.isfinite(sum(map(sum, measured.values()))):
                return {LOSS: None}, pa.table({})
            judged = self._task_scores(stepper, examples)
            measured = measured or {"loss": [0 - reward for reward in judged[REWARD]]}
            parts.append(pa.table({"prompt": [example.prompt for example in examples]} | measured | judged))
        table = pa.concat_tables(parts)
        return {name: _mean(table, name) for name in self._spec.score_names}, table

    def samples(self, stepper: Stepper) -> list[dict[str, str]]:
        """Answers to the first few distinct prompts."""
        count, asked = self._spec.eval.samples, self._answerer.asked
        examples = self._reader.take(range(min(self.rows, max(_ROWS_AT_ONCE, count))))
        whole = [one for one in examples if 0 < asked(one).reply_start <= len(asked(one))]
        chosen = list({example.prompt: example for example in whole}.values())[:count]
        return [
            {"prompt": example.prompt, "reference": example.reply, "answer": reply.text}
            for example, reply in zip(chosen, self._replies(stepper, chosen), strict=True)
        ]

    def _task_scores(self, stepper: Stepper, examples: list[Example]) -> dict[str, Any]:
        if not self._spec.metrics:
            return {}
        replies = self._replies(stepper, examples)
        texts = {"reference": [one.reply for one in examples], "answer": [one.text for one in replies]}
        return texts | self._answerer.scores(stepper.engine.ranks, examples, replies)

    def _replies(self, stepper: Stepper, examples: list[Example]) -> list[Reply]:
        return self._answerer.replies(stepper, examples, self._spec.eval.generation.max_new_tokens)


def _mean(table: pa.Table, name: str) -> float:
    total, size = score_columns(table.column_names, name)
    return math.fsum(table[total].to_pylist()) / (sum(table[size].to_pylist()) if size else len(table))
