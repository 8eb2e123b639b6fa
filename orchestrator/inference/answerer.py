"""What a loaded model offers to a file of prompts, and the answers of one that is only printed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from orchestrator.inference.model_source import SavedSettings
from orchestrator.inference.prompts import PromptFiles, PromptReader, bad_row_error
from workers.data.example import BadRow
from workers.data.formats.conversations import Conversation
from workers.data.tokenize.encode import labelled_prompt
from workers.errors import InputError
from workers.generation.completions import Prompt, check_decoding
from workers.generation.labels import refuse_decoding

# Rows that are answered together. More would hardly be faster, but take more memory and lose more to a kill.
WINDOW_ROWS = {"cpu": 64, "cuda": 1024}

Answer = dict[str, Any]  # `answer`, and a classifier's `confidence`


@dataclass(frozen=True)
class Answerer:
    reader: PromptReader
    encode: Callable[[Conversation], Prompt]  # raises `InputError` or `BadRow` for what the model cannot take
    answer: Callable[[list[Prompt]], list[Answer]]
    window: int
    fingerprint: list[Any]  # what the answers depend on, beside the prompts and the weights


def check_options(saved: SavedSettings, limit: int | None, temperature: float) -> None:
    if saved.labels:
        refuse_decoding(limit, temperature)
    else:
        check_decoding(saved.max_new_tokens if limit is None else limit, temperature)


def answer_in_order(answerer: Answerer, files: PromptFiles) -> Iterator[Answer]:
    """Yields each row's `prompt` with its answer, once all rows have been checked."""
    count = 0
    for count, conversation in enumerate(_conversations(answerer.reader, files), 1):
        try:
            answerer.encode(conversation)
        except BadRow as bad:
            raise InputError(f"{files.path} row {count}: {bad.cause}. Remove it.") from None
        except InputError as error:
            raise InputError(f"{files.path} row {count}: {error}") from None
    if not count:
        raise InputError(f"{files.path} has no prompts. Add some.")
    remaining = _conversations(answerer.reader, files)
    while window := list(islice(remaining, answerer.window)):
        answers = answerer.answer(list(map(answerer.encode, window)))
        for conversation, answer in zip(window, answers, strict=True):
            yield {"prompt": labelled_prompt(conversation)} | answer


def _conversations(reader: PromptReader, files: PromptFiles) -> Iterator[Conversation]:
    for row in files.rows():
        try:
            yield reader.read(row, row.parse())
        except BadRow as bad:
            raise bad_row_error(row.place, bad) from None
