"""A classifier's labels: which there are, and what the user should know of them."""

import json
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from orchestrator.dataprep.subsample import Flags, Numbers
from orchestrator.text import counted
from workers import limits
from workers.errors import InputError

_SHOWN = 5
_NO_LABELS = "Name the column of labels in data.columns.completion, or set task: sft."


class LabelColumn:
    """The label of each kept row, as a number for each way in which one was written."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._rows = array("q")

    def __bool__(self) -> bool:
        return bool(self._rows)

    def extend(self, written: list[str | None]) -> None:
        self._rows.extend(
            [self._numbers.setdefault(text, len(self._numbers)) for text in written if text is not None]
        )
        if len(self._numbers) > limits.LABELS:
            raise InputError(
                f"data: the rows have more than {limits.LABELS:,} different labels. {_NO_LABELS}"
            )

    @property
    def numbers(self) -> Numbers:
        """Equal for rows of one label, however it was padded."""
        firsts: dict[str, int] = {}
        return np.array([firsts.setdefault(text.strip(), number) for text, number in self._numbers.items()])[
            self._rows
        ]

    def trained(self, train: Flags) -> tuple[str, ...]:
        labels = tuple(sorted(self._counts(train, str.strip)))
        if len(labels) < 2:
            raise InputError(
                f"data.train: every training row has the label {_quoted(labels[0])}. {_NO_LABELS}"
            )
        return labels

    def problems(self, train: Flags, evaluated: Flags, first: Callable[[Flags], str]) -> Iterator[str]:
        """`first` gives the place of the first of some rows."""

        def described(counts: Counter[str], label: str, rows: Flags, key: Callable[[str], str] = str) -> str:
            has_it = np.array([key(text) == label for text in self._numbers])[self._rows]
            return f"{_quoted(label)} ({counted(counts[label], 'row')}, first {first(rows & has_it)})"

        used = train | evaluated
        written, labels = self._counts(used, str), self._counts(used, str.strip)
        if padded := sorted(text for text in written if text != text.strip()):
            shown = _listed([described(written, text, used) for text in padded[:_SHOWN]], len(padded))
            yield f"Spaces around a label are ignored: {shown}."
        spellings: dict[str, list[str]] = defaultdict(list)
        for label in sorted(labels, key=lambda label: (-labels[label], label)):
            spellings["".join(unicodedata.normalize("NFKC", label).casefold().split())].append(label)
        if alike := [(group[0], other) for group in spellings.values() for other in group[1:]]:
            pairs = [
                f"{_quoted(usual)} and {described(labels, other, used, str.strip)}"
                for usual, other in alike[:_SHOWN]
            ]
            cause = "Labels that differ only by case or spaces count as different classes"
            yield f"{cause}: {_listed(pairs, len(alike))}. If they are one class, spell them alike."
        trained, held_out = self._counts(train, str.strip), self._counts(evaluated, str.strip)
        if unseen := sorted(held_out.keys() - trained.keys()):
            shown = _listed(
                [described(held_out, label, evaluated, str.strip) for label in unseen[:_SHOWN]], len(unseen)
            )
            yield f"Held-out rows count as wrong if training lacks their label: {shown}. Add it to training."
        if (lone := sum(count == 1 for count in trained.values())) > max(_SHOWN, trained.total() / 2):
            yield f"{lone:,} of {trained.total():,} training rows have a label of their own. {_NO_LABELS}"

    def _counts(self, rows: Flags, key: Callable[[str], str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        sizes = np.bincount(np.array(self._rows)[rows], minlength=len(self._numbers))
        for text, size in zip(self._numbers, sizes.tolist(), strict=True):
            counts[key(text)] += size
        return +counts


def _quoted(label: str) -> str:
    return json.dumps(label[:60], ensure_ascii=False)


def _listed(shown: list[str], total: int) -> str:
    return "; ".join(shown) + (f"; and {total - len(shown):,} more" if total > len(shown) else "")
