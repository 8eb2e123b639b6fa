"""Loads one model, scores each row with it, and lets it go."""

import gc
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from orchestrator.inference.eval_data import EvalData
from orchestrator.inference.reports.base import Interval, RoughInterval
from orchestrator.reporting.few_rows import FEWEST_PROMPTS
from orchestrator.reporting.progress import counter
from orchestrator.sweep.bootstrap import INTERVAL, Floats
from workers.data.shards import SplitReader
from workers.errors import RunError
from workers.generation.generator import Generator
from workers.model.placement import spreading
from workers.objectives import Objective, make_objective
from workers.objectives.reference import ReferenceModel, open_split
from workers.runtime.in_process import in_process_runner, local_device
from workers.sections import LOSS
from workers.spec import Spec
from workers.step.runner import StepRunner
from workers.training.evaluate import Evaluator

_ANSWERS_AT_ONCE = 64


class RowScorer:
    """Scores models on the same rows, by the task and the metrics of `spec`."""

    def __init__(self, spec: Spec, data: EvalData, labels: tuple[str, ...], with_answers: bool) -> None:
        """`with_answers` has every prompt answered, even if no metric needs that."""
        self._spec, self._data, self._labels, self._with_answers = spec, data, labels, with_answers
        self.reader: SplitReader = open_split(
            spec.task_definition, data.split, data.split.folder / "reference"
        )

    def score(
        self,
        name: str,
        model: Spec,
        is_reference: bool = False,
        then: Callable[[StepRunner], None] = lambda _: None,
    ) -> pa.Table:
        """Returns an evaluation's table. A task that has a reference model needs that scored first.

        `then` is called with the model's runner, before that is let go.
        """
        spec, reader = self._spec, self.reader
        with counter(f"Scoring {name}", reader.rows) as advance:
            runner, generator = self._load(model)
            objective = make_objective(spec, generator, is_baseline=is_reference)
            if is_reference:
                self._set_up(objective, runner)
            scores, table = Evaluator(spec, reader, generator).evaluate(runner, objective, advance)
        if scores[LOSS] is None:
            raise RunError(f"The loss of {name} is not finite. Try model.dtype=fp32.")
        if self._with_answers and "answer" not in table.column_names:
            answers = self._answers(name, runner, generator)
            if any(answer is not None for answer in answers):
                table = table.append_column("answer", pa.array(answers, pa.string()))
        then(runner)
        return table

    def precompute_reference(self, model: Spec) -> None:
        """Takes what the task needs from the reference model, in place of scoring it."""
        runner, generator = self._load(model)
        self._set_up(make_objective(self._spec, generator, is_baseline=True), runner)

    def _load(self, model: Spec) -> tuple[StepRunner, Generator]:
        gc.collect()  # the last model's hooks hold it in a cycle
        data = self._data
        generator = Generator(data.with_vision(self._spec), labels=self._labels)
        with spreading(local_device(self._spec.compute)):
            return in_process_runner(
                data.with_vision(model), data.longest, generator.image_processor
            ), generator

    def _set_up(self, objective: Objective, runner: StepRunner) -> None:
        objective.setup(ReferenceModel(runner.ranks, {self.reader: range(self.reader.rows)}, lambda: runner))

    def _answers(self, name: str, runner: StepRunner, generator: Generator) -> list[str | None]:
        """None for plain text, and for a row that was truncated before its last reply."""
        answers: list[str | None] = []
        rows, limit = self.reader.rows, self._spec.eval.generation.max_new_tokens
        with counter(f"Answering with {name}", rows) as advance:
            for start in range(0, rows, _ANSWERS_AT_ONCE):
                examples = self.reader.take(range(start, min(start + _ANSWERS_AT_ONCE, rows)))
                asked = list(filter(generator.is_answerable, examples))
                done = iter(generator.generate(runner, asked, limit) if asked else ())
                answers += [next(done).text if generator.is_answerable(row) else None for row in examples]
                advance(len(examples))
        return answers


def interval(scores: Floats, prompts: int) -> Interval:
    """Takes a column of `bootstrap`: the point estimate, and then any resamples."""
    low, high = np.percentile(scores[1:], INTERVAL).tolist() if len(scores) > 1 else (None, None)
    return (RoughInterval if prompts < FEWEST_PROMPTS else Interval)(float(scores[0]), low, high)
