"""What a row of data becomes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TokenSequence:
    ids: NDArray[np.int32]
    weights: NDArray[np.float32]  # of predicting that token, so the first is always 0
    reply_start: int = 0  # where the last reply begins; 0 for plain text
    temperature: float = 1.0  # that it is scored at

    @classmethod
    def of(cls, ids: list[int], weights: list[float], reply_start: int = 0) -> "TokenSequence":
        return cls(np.array(ids, np.int32), np.array([0.0, *weights[1:]], np.float32), reply_start)

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Example:
    """One row. It has several sequences when the template shows its replies in different contexts.

    A preference pair has the chosen sequence, then the rejected one.
    """

    sequences: tuple[TokenSequence, ...]
    prompt: str = ""  # the last thing the user said, as typed
    reply: str = ""  # the last reply, as typed
    media: tuple[str, ...] = ()  # references to inputs other than text
    columns: dict[str, Any] = field(default_factory=dict)  # the row's other columns, and its completion
    origin: str = ""  # such as "train.csv line 41"
    reference: tuple[float, ...] = ()  # each sequence's log-probability under the starting model, if known

    def __len__(self) -> int:
        return sum(len(sequence) for sequence in self.sequences)


class BadRow(Exception):
    """One row cannot be used. `reason` is what it is counted under if `data.bad_rows` lets it go."""

    def __init__(self, reason: str, cause: str, fix: str) -> None:
        super().__init__(reason, cause, fix)
        self.reason, self.cause, self.fix = reason, cause, fix
