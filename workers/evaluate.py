"""Scores a model on the held-out rows, and keeps each row's part in the score."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from workers.data.example import Example
from workers.data.render import Renderer
from workers.data.shards import SplitReader
from workers.errors import InputError, lacks_memory
from workers.metrics import MetricFunction, apply_metric, load_metric
from workers.model.files import load_tokenizer
from workers.model.generate import batches, generate
from workers.protocol import RestartSmaller
from workers.spec import LOSS, Spec
from workers.step import Stepper

_ROWS_AT_ONCE = 256
_CACHE_BUDGETS = 8  # generation keeps no activations, so it has room for several micro-batches' tokens


class Evaluator:
    """Every rank must make the same calls."""

    def __init__(self, spec: Spec, reader: SplitReader) -> None:
        self._spec, self._reader = spec, reader
        self.rows = reader.rows

    def evaluate(self, stepper: Stepper) -> tuple[dict[str, float | None], pa.Table]:
        """The scores by name, and a table with a row per example. A loss that is not finite is None."""
        parts = []
        for start in range(0, self.rows, _ROWS_AT_ONCE):
            examples = self._reader.take(range(start, min(start + _ROWS_AT_ONCE, self.rows)))
            nll = stepper.losses(examples)
            if not math.isfinite(sum(nll)):
                return {LOSS: None}, pa.table({})
            tokens = [sum(int((one.weights > 0).sum()) for one in example.sequences) for example in examples]
            columns = {"prompt": [example.prompt for example in examples], "nll": nll, "tokens": tokens}
            parts.append(pa.table(columns | self._task_scores(stepper, examples)))
        table = pa.concat_tables(parts)
        scores: dict[str, float | None] = {
            LOSS: math.fsum(table["nll"].to_pylist()) / sum(table["tokens"].to_pylist())
        }
        return scores | {
            name: math.fsum(table[name].to_pylist()) / self.rows for name in self._metrics
        }, table

    def samples(self, stepper: Stepper) -> list[dict[str, str]]:
        """Answers to the first few distinct prompts."""
        count = self._spec.eval.samples
        examples = self._reader.take(range(min(self.rows, max(_ROWS_AT_ONCE, count))))
        whole = [one for one in examples if 0 < one.sequences[-1].reply_start < len(one.sequences[-1])]
        chosen = list({example.prompt: example for example in whole}.values())[:count]
        return [
            {"prompt": example.prompt, "reference": example.reply, "answer": answer}
            for example, answer in zip(chosen, self._answers(stepper, chosen), strict=True)
        ]

    def _task_scores(self, stepper: Stepper, examples: list[Example]) -> dict[str, Any]:
        if not self._metrics:
            return {}
        answers, ranks = self._answers(stepper, examples), stepper.engine.ranks
        prompts, references = [one.prompt for one in examples], [one.reply for one in examples]
        names = dict.fromkeys(name for example in examples for name in example.columns)
        columns = {n: [one.columns.get(n) for one in examples] for n in names} | {"references": references}
        scores: dict[str, list[float]] = {}
        failure = None
        try:
            # A user's function may be costly, or not repeatable, so only one rank calls it.
            for name, function in self._metrics.items() if ranks.is_first else []:
                scores[name] = apply_metric(name, function, prompts, answers, columns)
        except InputError as error:
            failure = error
        scores, failure = ranks.from_first((scores, failure))
        if failure:
            raise failure
        return {"reference": references, "answer": answers, **scores}

    def _answers(self, stepper: Stepper, examples: list[Example]) -> list[str]:
        """To each example's last question, from the very tokens that training would put before the reply."""
        engine, limit = stepper.engine, self._spec.eval.generation.max_new_tokens
        lasts = [example.sequences[-1] for example in examples]
        prompts = [one.ids[: one.reply_start].tolist() for one in lasts]
        # Ranks must agree on the batches, though one may have had to lower its budget.
        budget = engine.ranks.min(stepper.fit.enough)
        work = batches(prompts, limit, _CACHE_BUDGETS * budget)
        own: dict[int, list[int]] = {}
        with engine.evaluating():
            for batch in work if engine.lockstep else work[engine.ranks.rank :: engine.ranks.count]:
                own |= zip(batch, self._generate(stepper, [prompts[index] for index in batch]), strict=True)
        generated = {index: ids for part in engine.ranks.gather(own) for index, ids in part.items()}
        answers = []
        for index, (example, last) in enumerate(zip(examples, lasts, strict=True)):
            # A template may open each reply with text of its own, such as an empty thinking block.
            opening, reply, _ = self._tokenizer.decode(last.ids[last.reply_start :].tolist()).rpartition(
                example.reply.strip() + self._tokenizer.decode(last.ids[-1:].tolist())
            )
            answers.append(self._tokenizer.decode(generated[index]).removeprefix(opening if reply else ""))
        return answers

    def _generate(self, stepper: Stepper, prompts: list[list[int]]) -> list[list[int]]:
        """In two halves, if there is no memory for all at once."""
        engine, limit = stepper.engine, self._spec.eval.generation.max_new_tokens
        try:
            return generate(engine.scorer.network, prompts, self._stop_ids, limit, engine.device)
        except Exception as error:
            if not lacks_memory(error) or len(prompts) == 1:
                raise
            if engine.lockstep:
                smaller = replace(stepper.fit, enough=stepper.fit.enough // 2)
                raise RestartSmaller(smaller, smaller.change_from(stepper.fit)) from error
        half = len(prompts) // 2
        return self._generate(stepper, prompts[:half]) + self._generate(stepper, prompts[half:])

    @cached_property
    def _metrics(self) -> dict[str, MetricFunction]:
        return {metric.name: load_metric(metric.name, metric.function) for metric in self._spec.eval.metrics}

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._spec.model)

    @cached_property
    def _stop_ids(self) -> list[int]:
        return sorted(Renderer(self._tokenizer, self._spec.data.train_on).stop_ids)
