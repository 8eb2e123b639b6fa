"""Completions for a job's examples, generated across its ranks, and their metrics and rewards."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from workers.contract.protocol import Abandoned, RestartSmaller
from workers.data.example import Example, TokenSequence
from workers.data.images.processor import ImageProcessor
from workers.data.tokenize.encode import is_answerable
from workers.data.tokenize.render import Renderer
from workers.engine.ranks import Ranks
from workers.errors import InputError
from workers.generation.batching import memory_budget
from workers.generation.completions import Completer, Completion, Prompt
from workers.generation.labels import LabelScorer
from workers.generation.metric_set import MetricSet
from workers.generation.replies import Replies, probe_replies
from workers.model.precision import NotFinite
from workers.model.pretrained import context_length, load_config, load_tokenizer
from workers.model.vision.processors import load_image_processor
from workers.spec import Spec
from workers.step.runner import StepRunner

Scores = dict[str, list[float]]


class Generator:
    """Serves all of a job's trials. Every rank must make the same calls, and gets the same results."""

    def __init__(
        self,
        spec: Spec,
        watch: Callable[[Callable[[], Scores]], Scores] = operator.call,
        labels: Sequence[str] = (),
    ) -> None:
        """`watch` makes each call to the metrics, and may raise `Abandoned` in place of waiting for it.

        If the task has labels, each completion is one of `labels`.
        """
        self._spec, self._watch, self._labels = spec, watch, labels

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self._spec.model, self._spec.vision)

    @cached_property
    def image_processor(self) -> ImageProcessor | None:
        vision = self._spec.vision
        return load_image_processor(self._spec.model, vision, self.tokenizer) if vision else None

    @cached_property
    def replies(self) -> Replies:
        return probe_replies(self.tokenizer, sorted(Renderer(self.tokenizer, "last").stop_ids))

    def is_answerable(self, example: Example) -> bool:
        return is_answerable(example, self._spec.dataset_type)

    def prompt_sequence(self, example: Example) -> TokenSequence:
        """The example's sequence that begins with the prompt to complete."""
        return example.sequences[self._spec.dataset_type.prompt_index]

    def generate(
        self,
        runner: StepRunner,
        examples: list[Example],
        max_new_tokens: int,
        temperature: float = 0,
        seeds: list[int] | None = None,
    ) -> list[Completion]:
        """Continues the tokens that training puts before each reply. Sampling needs a seed for each."""
        engine, ranks = runner.engine, runner.ranks
        prompts = list(map(self._prompt, examples, seeds or [0] * len(examples)))
        if self._spec.dataset_type.has_labels:
            return self._label_scorer.complete(runner, prompts)
        completer = Completer(engine.model, self.replies, self.image_processor, engine.device, engine.dtype)
        if engine.partitions_weights and ranks.count > 1:
            # Each call gathers the weights, so all ranks take all prompts, and go by the main rank's tokens.
            completer, options = _in_lockstep(completer, runner), {"agree": ranks.broadcast}
            own = list(range(len(prompts)))
        else:
            own, options = share_of_rank(prompts, ranks.rank, ranks.count), {}
        part: dict[int, tuple[list[int], str]] | NotFinite
        try:
            with engine.evaluating():
                done = completer.complete([prompts[i] for i in own], max_new_tokens, temperature, **options)
            # Only ids and texts are sent, since every rank has the prompts and their images.
            part = {index: (output.ids, output.text) for index, output in zip(own, done, strict=True)}
        except NotFinite as error:  # after which all ranks change their precision together
            part = error
        outputs: dict[int, tuple[list[int], str]] = {}
        for gathered in ranks.gather(part):
            if isinstance(gathered, NotFinite):
                raise gathered
            outputs |= gathered
        return [Completion(prompt.ids, prompt.images, *outputs[i]) for i, prompt in enumerate(prompts)]

    def score(
        self, ranks: Ranks, examples: list[Example], completions: list[Completion], only_rewards: bool = False
    ) -> Scores:
        """Scores on the main rank alone, since a user's function may be costly, or not repeatable."""
        scores, failure = {}, None
        try:
            if ranks.is_main:
                answers = list(map(self._answers, examples, completions))
                # A reference that is a call to a tool is as the template writes it, prefix and all.
                rows = [replace(example, reply=self.replies.own_text(example.reply)) for example in examples]
                texts = [completion.text for completion in completions]
                # The user's file is loaded inside the watched call too.
                scores = self._watch(lambda: self._metrics.scores(rows, texts, only_rewards, answers))
        except (InputError, Abandoned) as error:
            failure = error
        scores, failure = ranks.broadcast((scores, failure))
        if failure:
            raise failure
        return scores

    def _prompt(self, example: Example, seed: int) -> Prompt:
        sequence = self.prompt_sequence(example)
        return Prompt(sequence.ids[: sequence.reply_start].tolist(), sequence.images, seed)

    def _answers(self, example: Example, completion: Completion) -> tuple[str, str]:
        """The completion and the reference, each without its reasoning."""
        replies, prompt = self.replies, completion.prompt
        is_cut_off = completion.ids[-1] not in replies.stop_ids
        found = replies.answer(prompt, replies.decode(completion.ids), is_cut_off)
        return found, replies.answer(prompt, example.reply)

    @cached_property
    def _label_scorer(self) -> LabelScorer:
        assert self._labels
        return LabelScorer(self._labels, self.replies, context_length(load_config(self._spec.model)))

    @cached_property
    def _metrics(self) -> MetricSet:
        return MetricSet(self._spec.metrics)


def share_of_rank(prompts: list[Prompt], rank: int, ranks: int) -> list[int]:
    """Deals prompts out by length. Equal ones go to one rank, which computes them once."""
    groups: dict[object, list[int]] = {}
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids)):
        groups.setdefault((tuple(prompts[index].ids), prompts[index].images), []).append(index)
    return [index for group in list(groups.values())[rank::ranks] for index in group]


def _in_lockstep(completer: Completer, runner: StepRunner) -> Completer:
    """Has all ranks make the same batches. None can retry by itself, so all restart with smaller ones."""
    limits = runner.limits

    def restart(failed_bytes: int) -> None:
        smaller = replace(limits, generation_bytes=failed_bytes // 2)
        raise RestartSmaller(smaller, smaller.change_from(limits))

    budget = min(memory_budget(completer.model, completer.device), limits.generation_bytes)
    return replace(completer, budget=runner.ranks.min(budget), before_retry=restart)
