"""Checks every row of a table, and then answers them a window at a time."""

import hashlib
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from orchestrator.inference.answerer import Answerer
from orchestrator.inference.batch_answers.saved import SavedAnswers
from orchestrator.inference.batch_answers.table import Table
from orchestrator.inference.model_source import ModelSource
from orchestrator.inference.prompts import FileRow, Note
from orchestrator.reporting.progress import counter
from orchestrator.text import counted
from workers.data.example import BadRow
from workers.data.formats.column_names import CHAT_NAMES, PROMPT_NAMES, first_match
from workers.data.formats.columns import quoted
from workers.data.formats.fields import has_content
from workers.errors import InputError
from workers.generation.completions import Prompt
from workers.storage import digest, folder_digest, hashed

_MOST_NAMED = 5


@dataclass(frozen=True)
class Checked:
    digest: str  # of every prompt's tokens and images
    columns: list[str]  # that the model sees
    empty: int
    skipped: int


@dataclass(frozen=True)
class _Unusable:
    """Why a row gets no answer."""

    message: str
    is_empty: bool = False


@dataclass
class _Tally:
    count: int = 0
    first: list[tuple[FileRow, str]] = field(default_factory=list)

    def add(self, row: FileRow, message: str) -> None:
        self.count += 1
        if self.count <= _MOST_NAMED:
            self.first.append((row, message))

    def __str__(self) -> str:
        first = self.first[0][0]
        later = [row.record.place if row.file == first.file else row.place for row, _ in self.first[1:]]
        more = f" and {self.count - _MOST_NAMED:,} more" if self.count > _MOST_NAMED else ""
        return f"{counted(self.count, 'row')} ({', '.join([first.place, *later])}{more})"


def check_rows(answerer: Answerer, table: Table, skip_bad_rows: bool, note: Note) -> Checked:
    prompts, shown, empty, bad = hashlib.sha256(), set[str](), _Tally(), _Tally()
    with counter("Checking", table.count) as advance:
        for row in table.files.rows():
            found = _prompt_of(answerer, table, row, shown)
            if isinstance(found, _Unusable):
                (empty if found.is_empty else bad).add(row, found.message)
            prompts.update(repr(found if isinstance(found, Prompt) else None).encode())
            advance(1)
    columns = [name for name in table.headings if name in shown]
    for name, heading in table.headings.items():
        if name != heading and heading in shown and not answerer.reader.column:
            fix = f'Rename one, or give --column "{heading}" or --column "{name}"'
            raise InputError(f'{table.files.path}: two columns are named "{heading}". {fix}.')
    if bad.count:
        row, message = bad.first[0]
        if not skip_bad_rows:
            fix = f"To leave {bad} without an answer, give --skip-bad-rows"
            raise InputError(f"{row.place}: {message} {fix}.")
        note(f"No answer for {bad} that the model cannot take. The first: {message}")
    if empty.count + bad.count == table.count:
        row, message = (bad.first or empty.first)[0]
        raise InputError(f"{table.files.path} has no prompt to answer. {row.place}: {message}")
    if empty.count:
        note(f"No answer for {empty} with an empty prompt.")
    only = "only " if len(columns) < len(table.headings) else ""
    note(f"The model is shown {only}the column{'s' if len(columns) > 1 else ''} {quoted(columns)}.")
    return Checked(prompts.hexdigest(), columns, empty.count, bad.count)


def _prompt_of(answerer: Answerer, table: Table, given: FileRow, shown: set[str]) -> Prompt | _Unusable:
    row = given.parse()
    if not any(map(has_content, row.values())):
        return _Unusable("the row is empty. Fill it in.", is_empty=True)
    # JSON may leave an empty prompt's key out, and what remains of the row must not pass for the prompt.
    may_lack_it = not (given.record.cells or first_match(list(row), *PROMPT_NAMES, *CHAT_NAMES))
    if may_lack_it or answerer.reader.column:
        row = dict.fromkeys(table.headings) | row
    try:
        conversation = answerer.reader.read(given, row, shown)
        try:
            return answerer.encode(conversation)
        except InputError as error:
            return _Unusable(str(error))
    except BadRow as bad:
        fix = "Remove it" if bad.reason == "special_tokens" else bad.fix  # the rest of which is for a spec
        return _Unusable(f"{bad.cause}. {fix}.", is_empty=bad.reason == "empty")


def answer_table(
    answerer: Answerer, table: Table, folder: Path, fingerprint: list[Any], seed: int, note: Note
) -> tuple[SavedAnswers, int]:
    """Returns every row's answer, and how many rows an earlier command had done.

    Windows start at fixed rows, and each has its own seed, so an interruption changes no batch or sample.
    """
    saved = SavedAnswers(folder, digest([*fingerprint, *answerer.fingerprint, answerer.window, seed]))
    if resumed := saved.recover():
        note(f"Going on after the {counted(resumed, 'row')} that an earlier command had done.")
    elif saved.has_others:
        note("Starting at the first row, since the answers so far are for other prompts, weights or options.")
    rows = islice(table.files.rows(), resumed, None)
    with counter("Answering", table.count - resumed) as advance:
        for start in range(resumed, table.count, answerer.window):
            found = [_prompt_of(answerer, table, row, set()) for row in islice(rows, answerer.window)]
            table.check_unchanged()
            prompts = [prompt for prompt in found if isinstance(prompt, Prompt)]
            with torch.random.fork_rng(devices=[]):  # the CPU's generator gives each prompt its seed
                torch.default_generator.manual_seed(hashed(seed, start))
                answers = iter(answerer.answer(prompts) if prompts else [])
            saved.append([next(answers) if isinstance(prompt, Prompt) else None for prompt in found])
            advance(len(found))
    return saved, resumed


def weights_fingerprint(source: ModelSource) -> list[Any]:
    weights, base = Path(source.weights), source.base_model
    own = folder_digest(weights) if weights.is_dir() else source.weights
    return [own, base.name, base.revision] if source.is_adapter or source.origin else [own]
