"""The rows that the trained model and the exported file are both asked."""

from dataclasses import dataclass, replace
from typing import Any

from orchestrator.inference.eval_data import open_eval_data
from orchestrator.inference.gguf.chats import Request, find_requests
from orchestrator.inference.load import ModelLoader
from orchestrator.inference.reports.base import Rows
from workers.data.example import Example
from workers.errors import InputError
from workers.generation.generator import Generator
from workers.generation.metric_set import MetricSet
from workers.generation.prompt_defaults import PromptDefaults
from workers.sections import LOSS
from workers.spec import Spec

_OPENING_TOKENS = 64


@dataclass(frozen=True)
class Questions:
    spec: Spec  # that scores them
    rows: Rows
    examples: list[Example]
    prompts: list[list[int]]
    requests: list[Request | None]  # None where the prompt is sent as training rendered it
    labels: tuple[str, ...]  # of a classifier

    @property
    def score_names(self) -> list[str]:
        """The run's scores that follow from answers alone."""
        others = {LOSS, *(() if self.labels else self.spec.task_definition.scores)}
        return [name for name in self.spec.score_names if name not in others]


def read_questions(loader: ModelLoader, data: Any, max_rows: int) -> Questions:
    """Reads the rows, and loads their metrics, so that a fault in either shows before the slow work."""
    source = loader.source
    spec = source.eval_spec(data, {})
    with open_eval_data(source, spec, data, max_rows) as (found, rows):
        if found.has_images:
            raise InputError("--data has images, which the GGUF file cannot take. Name a file of text.")
        examples = found.reader.take(range(found.reader.rows))
    generator = Generator(spec)
    if not loader.settings["chat"]:
        examples = [_with_opening(example) if len(example) > 2 else example for example in examples]
    if not (examples := list(filter(generator.is_answerable, examples))):
        raise InputError("No row has a whole prompt. Name a file with --data.")
    if not (spec.metrics or source.saved.labels) and all(example.reply for example in examples):
        spec = spec.with_params({"eval.metrics": ["exact_match"]})
    MetricSet(spec.metrics).check(examples)
    prompts = [each.ids[: each.reply_start].tolist() for each in map(generator.prompt_sequence, examples)]
    requests: list[Request | None] = [None] * len(examples)
    if loader.settings["chat"]:
        files = source.origin.spec if source.origin and data is None else spec
        defaults = PromptDefaults.model_validate(loader.settings)
        requests = find_requests(examples, prompts, loader.tokenizer, defaults, files)
    unasked = {"no whole prompt": rows.rows - len(examples)} if len(examples) < rows.rows else {}
    rows = replace(rows, rows=len(examples), tokens=0, unscored=0, dropped=rows.dropped | unasked)
    return Questions(spec, rows, examples, prompts, requests, source.saved.labels)


def _with_opening(example: Example) -> Example:
    """Makes the start of a plain text its prompt."""
    first = example.sequences[0]
    if first.reply_start:
        return example
    return replace(example, sequences=(replace(first, reply_start=min(len(first) // 2, _OPENING_TOKENS)),))
