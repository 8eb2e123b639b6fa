"""The rows of a comparison: those that both models can read, and that neither was trained on."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.dataprep import rows
from orchestrator.dataprep.cache import ShardCache
from orchestrator.dataprep.prompts import message_hashes
from orchestrator.dataprep.row_counts import RowCounts
from orchestrator.dataprep.subsample import Flags, Numbers
from orchestrator.inference.comparison.readers import SharedFile, open_files
from orchestrator.inference.comparison.sides import Sides, with_system
from orchestrator.inference.reports.comparison import ComparedRows
from orchestrator.reporting.progress import counter
from orchestrator.text import counted
from workers.data.example import Example
from workers.data.formats.conversations import Conversation
from workers.data.formats.turns import REASONING
from workers.data.shards import SplitReader
from workers.data.shards.blocks import blocks_of
from workers.data.tokenize.encode import Dropped, Encoder, Kept
from workers.errors import InputError
from workers.generation.prompt_defaults import PromptDefaults
from workers.spec import Spec
from workers.storage import hashed


@dataclass(frozen=True)
class Rendered:
    """A row as one model gets it."""

    examples: list[Example]  # several for a document that is longer than a block
    text: str = ""  # that the loss is of, whatever its tokens; empty if that is not known


@dataclass(frozen=True)
class PairedRows:
    specs: list[Spec]  # of each side
    rows: list[Sequence[Rendered]]  # for each row, of each side
    has_same_tokens: bool  # to predict
    counts: ComparedRows
    notes: list[str]


def pair_rows(sides: Sides, data_name: str | None, max_rows: int | None) -> PairedRows:
    """Takes the rows of the specs' `data.train` if that has a name, and else the runs' held-out rows."""
    if data_name is None and (shared := _from_shared_shards(sides, max_rows)):
        return shared
    opened = open_files(sides, has_data=data_name is not None)
    # The order decides the resamples, so it must not depend on which model is A.
    files = opened.files if data_name else sorted(opened.files, key=lambda file: file.path)
    chosen, counts = _choose(sides, files, data_name, max_rows, opened.notes)
    encoded = [(file, file.encode(keyed)) for at, (file, keyed) in enumerate(_records(files)) if at in chosen]
    kept = [(file, [row for row in results if isinstance(row, Kept)]) for file, results in encoded]
    has_same_tokens = all(_same_targets(*pair) for _, pair in kept)
    paired: list[Sequence[Rendered]] = [
        [
            _rendered(row, reader.encoder, has_same_tokens)
            for row, reader in zip(pair, file.readers, strict=True)
        ]
        for file, pair in kept
    ]
    return PairedRows(opened.specs, paired, has_same_tokens, counts, opened.notes)


def _from_shared_shards(sides: Sides, max_rows: int | None) -> PairedRows | None:
    """Runs of one fingerprint, such as a sweep's trials, have the same split and tokens, and need no file."""
    origins = [side.source.origin for side in sides if side.source.origin]
    if len(origins) < 2 or origins[0].run.data.fingerprint != origins[1].run.data.fingerprint:
        return None
    found = (ShardCache(origin.spec.output, origin.run.data.fingerprint).find() for origin in origins)
    if not (cached := next(filter(None, found), None)) or cached.summary.overlap:
        return None
    if not cached.split and any(origin.spec.model.adapter for origin in origins):
        return None  # the first release split the rows without regard to the starting adapter's
    examples = SplitReader(cached.eval).take(range(cached.eval.rows)[:max_rows])
    counts = ComparedRows(None, len(examples), unused=cached.eval.rows - len(examples))
    paired: list[Sequence[Rendered]] = [[Rendered([example])] * 2 for example in examples]
    return PairedRows([side.spec for side in sides], paired, True, counts, [])


def _records(files: list[SharedFile]) -> Iterator[tuple[SharedFile, rows.KeyedRecord]]:
    """Yields each record once, in file order, though both runs may have held it out."""
    if not files[0].is_held_out:
        return ((file, keyed) for file in files for keyed in file.records())
    distinct = {
        (file.path, keyed.row, keyed.record.text): (file, keyed) for file in files for keyed in file.records()
    }
    return (distinct[key] for key in sorted(distinct))


def _choose(
    sides: Sides, files: list[SharedFile], data_name: str | None, max_rows: int | None, notes: list[str]
) -> tuple[set[int], ComparedRows]:
    """Returns the positions of the records to compare on. It keeps only a few numbers for each."""
    hashes, dropped, first_drop = _Hashes(sides), Counter[str](), ""
    positions, draws = [], []
    copies: dict[tuple[int, ...], Counter[str]] = defaultdict(Counter)  # of a held-out row, in each file
    with counter("Reading", None) as advance:
        for position, (file, keyed) in enumerate(_records(files)):
            advance(1)
            results = file.encode(keyed)
            if drop := _drop(results, f"{file.path} {keyed.record.place}"):
                dropped[drop.reason] += 1
                first_drop = first_drop or drop.detail.rstrip(".")
                continue
            pair = [row for row in results if isinstance(row, Kept)]
            if file.is_held_out:  # two files may have the same row
                seen = copies[tuple(rows.index_entry(keyed, row)["content"] for row in pair)]
                most = max(seen.values(), default=0)
                seen[file.path] += 1
                if seen[file.path] <= most:
                    continue
            hashes.add(keyed, pair)
            positions.append(position)
            draws.append(hashed(keyed.row, keyed.record.text))
    if not positions:
        raise InputError(f"No row can be given to both models. The first is {first_drop}. Name other rows.")
    by_side = {side.label.lower(): hashes.among(side.trained) for side in sides}
    is_trained = np.logical_or(*by_side.values())
    trained_by = {label: int(flags.sum()) for label, flags in by_side.items()}
    if is_trained.all():
        raise _nothing_left(data_name, len(positions), trained_by, notes)
    left = sorted(np.flatnonzero(~is_trained).tolist(), key=draws.__getitem__)
    chosen = {positions[index] for index in left[:max_rows]}
    counts = ComparedRows(
        data_name,
        len(chosen),
        int(is_trained.sum()),
        trained_by,
        dict(dropped),
        first_drop or None,
        len(left) - len(chosen),
    )
    return chosen, counts


def _drop(results: list[Kept | Dropped], place: str) -> Dropped | None:
    if drops := [result for result in results if isinstance(result, Dropped)]:
        return min(drops, key=lambda drop: drop.reason)
    pair = [result for result in results if isinstance(result, Kept)]
    if any(row.truncated for row in pair) and not (
        _same_targets(*pair) and pair[0].is_answerable == pair[1].is_answerable
    ):
        return Dropped("overlong", f"{place}, which the two truncate differently")
    return None


def _nothing_left(name: str | None, count: int, trained_by: dict[str, int], notes: list[str]) -> InputError:
    of = f"{counted(count, 'row')} of {name}" if name else counted(count, "held-out row")
    cause = f"Of {of}, A was trained on {trained_by['a']:,} and B on {trained_by['b']:,}, which leaves none."
    return InputError(" ".join([*notes, cause, "Name a file that neither was trained on with --data."]))


class _Hashes:
    """Hashes rows as each run that is behind either model would have.

    A run knows a prompt together with its system prompt and format, and the other run may have others.
    """

    def __init__(self, sides: Sides) -> None:
        stored = [PromptDefaults(), *(defaults for side in sides for defaults in side.prompt_defaults())]
        self._defaults = list({(each.system, *each.prompt_format): each for each in stored}.values())
        self._counts: dict[tuple[int, int], RowCounts] = defaultdict(
            lambda: RowCounts("messages", "turns", "cells", "content")
        )

    def add(self, keyed: rows.KeyedRecord, pair: list[Kept]) -> None:
        for side, row in enumerate(pair):
            entry = rows.index_entry(keyed, row)
            self._counts[side, -1].add(entry)
            for number, defaults in enumerate(self._defaults):
                if isinstance(row.content, Conversation):
                    chat = with_system(defaults.with_format(row.content), defaults.system)
                    entry["messages"] = message_hashes(replace(row, content=chat))
                self._counts[side, number].add(entry)

    def among(self, trained: Numbers) -> Flags:
        return np.asarray(np.any([counts.among(trained) for counts in self._counts.values()], axis=0))


def _same_targets(a: Kept, b: Kept) -> bool:
    first, second = (
        np.concatenate([sequence.ids[sequence.weights > 0] for sequence in row.example.sequences])
        for row in (a, b)
    )
    return np.array_equal(first, second)


def _rendered(row: Kept, encoder: Encoder, has_same_tokens: bool) -> Rendered:
    if isinstance(chat := row.content, Conversation):
        if encoder.data.train_on == "all":  # which predicts the template's own text too
            return Rendered([row.example])
        replies = chat.replies[-1:] if encoder.data.train_on == "last" else chat.replies
        parts = [chat.messages[at].get(key) for at in replies for key in (REASONING, "content", "tool_calls")]
        texts = [part if isinstance(part, str) else json.dumps(part) for part in parts if part]
        return Rendered([row.example], "".join(text.strip() for text in texts))
    if has_same_tokens and not encoder.block_length:
        return Rendered([row.example], chat)
    # Like a document that follows another, it gets an EOS token first, so that all its text is predicted.
    ids, tokenizer = row.example.sequences[0].ids, encoder.tokenizer
    if ids[0] != tokenizer.bos_token_id:
        ids = np.insert(ids, 0, tokenizer.eos_token_id)
    blocks = [replace(block, origin=row.example.origin) for block in blocks_of([ids], encoder.limit)]
    return Rendered(blocks, chat)
