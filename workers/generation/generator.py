"""A model's answers to examples' last questions, and their scores: for evaluation, and to learn from."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from transformers import LogitsProcessorList

from workers.contract.protocol import RestartSmaller
from workers.data.example import Example, ImageFile, TokenSequence
from workers.data.formats.conversations import Conversation
from workers.data.images.processor import ImageProcessor
from workers.data.tokenize.render import Renderer
from workers.engine.ranks import Ranks
from workers.errors import InputError, lacks_memory
from workers.generation.metric_set import MetricSet
from workers.generation.sampler import SeededSampler
from workers.model.pretrained import context_length, load_tokenizer
from workers.model.processors import load_image_processor
from workers.model.standalone import batches, generate
from workers.spec import Spec
from workers.step.runner import StepRunner

_CACHE_BUDGETS = 8  # generation keeps no activations, so it has room for several micro-batches' tokens
# A model's own defaults for these would make it sample from something other than what is scored.
_UNBIASED: dict[str, Any] = dict.fromkeys(
    ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "forced_eos_token_id")
) | {"min_length": 0, "min_new_tokens": None}


@dataclass(frozen=True)
class Completion:
    prompt: list[int]
    images: tuple[ImageFile, ...]
    ids: list[int]  # with the stop token, if it got that far
    text: str


@dataclass(frozen=True)
class _Question:
    prompt: list[int]
    images: tuple[ImageFile, ...]
    seed: int


class Generator:
    """Serves all of a job's trials. Every rank must make the same calls, and gets the same results."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._spec.model, self._spec.vision)

    @cached_property
    def image_processor(self) -> ImageProcessor | None:
        return (
            load_image_processor(self._spec.model, self._spec.vision, self.tokenizer)
            if self._spec.vision
            else None
        )

    def asked(self, example: Example) -> TokenSequence:
        """The sequence that has the last question."""
        return example.sequences[self._spec.dataset_type.prompt_index]

    def replies(
        self,
        runner: StepRunner,
        examples: list[Example],
        limit: int,
        temperature: float = 0,
        seeds: list[int] | None = None,
    ) -> list[Completion]:
        """From the very tokens that training puts before the reply. With a temperature, each needs a seed."""
        engine, asked = runner.engine, [self.asked(example) for example in examples]
        prompts = [one.ids[: one.reply_start].tolist() for one in asked]
        images = [one.images for one in asked]
        questions = list(map(_Question, prompts, images, seeds or [0] * len(prompts)))
        own: dict[int, list[int]] = {}
        with engine.evaluating():
            for batch, room in self._batches(runner, questions, limit):
                found = self._generate(runner, [questions[index] for index in batch], room, temperature)
                own |= zip(batch, found, strict=True)
        ids = {index: one for part in engine.ranks.gather(own) for index, one in part.items()}
        return [
            Completion(prompts[i], images[i], ids[i], self._text(example, ids[i]))
            for i, example in enumerate(examples)
        ]

    def scores(
        self, ranks: Ranks, examples: list[Example], replies: list[Completion], only_rewards: bool = False
    ) -> dict[str, list[float]]:
        """A user's function may be costly, or not repeatable, so only one rank calls it."""
        scores, failure = {}, None
        try:
            if ranks.is_main:
                scores = self._judge.scores(examples, [reply.text for reply in replies], only_rewards)
        except InputError as error:
            failure = error
        scores, failure = ranks.broadcast((scores, failure))
        if failure:
            raise failure
        return scores

    def _batches(
        self, runner: StepRunner, questions: list[_Question], limit: int
    ) -> list[tuple[list[int], int]]:
        """This rank's, each with the longest answer that the model's context has room for."""
        prompts = [question.prompt for question in questions]
        ranks, context = runner.engine.ranks, context_length(runner.engine.model.config)
        # In lockstep, ranks must agree on the batches, though one may have had to lower its budget.
        budget = _CACHE_BUDGETS * ranks.min(runner.limits.target_tokens)
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        # Some rotary embeddings change with the longest sequence in the batch.
        rotary = str(getattr(runner.engine.text_config, "rope_parameters", ""))
        by_length = "longrope" in rotary or "dynamic" in rotary
        alike = defaultdict(list)
        for index in order if runner.engine.lockstep else order[ranks.rank :: ranks.count]:
            length = len(prompts[index])
            room = max(1, min(limit, context - length)) if context else limit
            alike[room, length * by_length, bool(questions[index].images)].append(index)
        return [
            ([indexes[at] for at in batch], room)
            for (room, *_), indexes in alike.items()
            for batch in batches([prompts[index] for index in indexes], room, budget)
        ]

    def _generate(
        self, runner: StepRunner, questions: list[_Question], limit: int, temperature: float
    ) -> list[list[int]]:
        """In two halves, if there is no memory for all at once."""
        engine = runner.engine
        # Under ZeRO-3, a rank whose answers have ended must go on calling the model while any other does.
        options: dict[str, Any] = {"synced_gpus": engine.partitions_weights and engine.ranks.count > 1}
        if temperature:
            draws = SeededSampler([question.seed for question in questions], temperature, engine.device)
            options |= _UNBIASED | {"logits_processor": LogitsProcessorList([draws])}
        if self.image_processor and questions[0].images:
            options["see"] = self.image_processor.seeing(
                [question.images for question in questions], engine.dtype
            )
            if temperature:  # a sample with this token could not be scored, since it has no image for it
                options["suppress_tokens"] = [self.image_processor.filler_id]
        prompts = [question.prompt for question in questions]
        try:
            return generate(engine.model, prompts, self._stop_ids, limit, engine.device, True, **options)
        except Exception as error:
            if not lacks_memory(error) or len(prompts) == 1:
                raise
            if engine.lockstep:
                smaller = replace(runner.limits, target_tokens=runner.limits.target_tokens // 2)
                raise RestartSmaller(smaller, smaller.change_from(runner.limits)) from error
        halves = questions[: len(prompts) // 2], questions[len(prompts) // 2 :]
        return [ids for half in halves for ids in self._generate(runner, half, limit, temperature)]

    def _text(self, example: Example, ids: list[int]) -> str:
        """A template may open each reply with text of its own, such as an empty thinking block."""
        decode, asked = self.tokenizer.decode, self.asked(example)
        if self._spec.dataset_type.is_prompt_only:  # whose examples have no reply to show it
            example, asked = self._made_up, self._made_up.sequences[0]
        ending = example.reply.strip() + decode(asked.ids[-1:].tolist())
        opening, found, _ = decode(asked.ids[asked.reply_start :].tolist()).rpartition(ending or "\0")
        return str(
            decode(ids[:-1] if ids[-1] in self._stop_ids else ids).removeprefix(opening if found else "")
        )

    @cached_property
    def _made_up(self) -> Example:
        messages = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply"}]
        return Example(
            tuple(Renderer(self.tokenizer, "last").render(Conversation(messages, [1]))), reply="Reply"
        )

    @cached_property
    def _judge(self) -> MetricSet:
        return MetricSet(self._spec.metrics)

    @cached_property
    def _stop_ids(self) -> list[int]:
        return sorted(Renderer(self.tokenizer, self._spec.data.train_on).stop_ids)
