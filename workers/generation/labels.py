"""Answers with one of a classifier's labels, by scoring each through its stop token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workers.data.example import BadRow, Example, TokenSequence
from workers.data.tokenize.render import Renderer
from workers.errors import InputError
from workers.generation.completions import Completion, Prompt
from workers.generation.replies import Replies, render_reply
from workers.step.runner import StepRunner

# Planning micro-batches costs the square of the first, and the second bounds the copies of long prompts.
_SEQUENCES_AT_ONCE, _TOKENS_AT_ONCE = 1024, 2**22


@dataclass(frozen=True)
class Prediction:
    """The likeliest label. `probabilities` has every label's, and they sum to 1."""

    label: str
    confidence: float
    probabilities: dict[str, float]


class LabelScorer:
    """Every rank must make the same calls. A prompt's labels are the branches of one prefix tree."""

    def __init__(self, labels: Sequence[str], replies: Replies, context: int | None) -> None:
        self.labels, self._context = tuple(labels), context
        renderer = Renderer(replies.tokenizer, "last")
        self._ids = [_reply_ids(renderer, label) for label in labels]

    def check(self, prompt: Prompt) -> None:
        """Refuses a prompt after which the model's context has no room for some label."""
        if not all(self._fits(prompt, ids) for ids in self._ids):
            cause = (
                f"The prompt and the longest label have {len(prompt.ids) + max(map(len, self._ids)):,} tokens"
            )
            raise InputError(f"{cause}, but the context is {self._context:,}. Shorten the prompt.")

    def predict(self, runner: StepRunner, prompts: list[Prompt]) -> list[Prediction]:
        logprobs = self.logprobs(runner, prompts)
        shares = np.exp(logprobs - logprobs.max(1, keepdims=True))
        shares /= shares.sum(1, keepdims=True)
        return [
            Prediction(
                self.labels[row.argmax()], float(row.max()), dict(zip(self.labels, row.tolist(), strict=True))
            )
            for row in shares
        ]

    def complete(self, runner: StepRunner, prompts: list[Prompt]) -> list[Completion]:
        ids = dict(zip(self.labels, self._ids, strict=True))
        return [
            Completion(prompt.ids, prompt.images, ids[found.label].tolist(), found.label, found.confidence)
            for prompt, found in zip(prompts, self.predict(runner, prompts), strict=True)
        ]

    def logprobs(self, runner: StepRunner, prompts: list[Prompt]) -> NDArray[np.float64]:
        """Returns (prompts, labels). A label that the context has no room for is impossible."""
        logprobs = np.full((len(prompts), len(self.labels)), -np.inf)
        longest = max((len(prompt.ids) for prompt in prompts), default=1)
        at_once = max(1, min(_SEQUENCES_AT_ONCE, _TOKENS_AT_ONCE // longest) // len(self.labels))
        for start in range(0, len(prompts), at_once):
            # Each sequence is an example by itself, so that a tree which is too large can be cut anywhere.
            examples = {
                (row, column): Example((_sequence(prompt, ids),))
                for row, prompt in enumerate(prompts[start : start + at_once], start)
                for column, ids in enumerate(self._ids)
                if self._fits(prompt, ids)
            }
            for place, (tokens,) in zip(examples, runner.logprobs(list(examples.values())), strict=True):
                logprobs[place] = tokens.sum(dtype=np.float64)
        return logprobs

    def _fits(self, prompt: Prompt, ids: NDArray[np.int32]) -> bool:
        return not self._context or len(prompt.ids) + len(ids) <= self._context


def refuse_decoding(max_new_tokens: int | None, temperature: float) -> None:
    if max_new_tokens is not None or temperature:
        option = "temperature" if temperature else "max_new_tokens"
        raise InputError(f"A classifier answers with its likeliest label, so {option} has no use. Remove it.")


def _reply_ids(renderer: Renderer, label: str) -> NDArray[np.int32]:
    """The tokens that training makes of a label, with all that the template puts around a reply."""
    try:
        sequence = render_reply(renderer, {"role": "assistant", "content": label})
    except BadRow as bad:
        raise InputError(f"The label {label!r:.60} cannot be scored: {bad.cause}. {bad.fix}.") from None
    return sequence.ids[sequence.reply_start :]


def _sequence(prompt: Prompt, label: NDArray[np.int32]) -> TokenSequence:
    ids = np.concatenate([prompt.ids, label], dtype=np.int32)
    weights = (np.arange(len(ids)) >= len(prompt.ids)).astype(np.float32)
    return TokenSequence(ids, weights, len(prompt.ids), images=prompt.images)
