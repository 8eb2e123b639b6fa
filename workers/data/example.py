"""An encoded row: its token sequences, their loss weights and their images."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.errors import StoreError
from workers.storage import Folder


@dataclass(frozen=True)
class ImageFile:
    """An image as it was given, not yet decoded."""

    name: str  # a hash of its bytes
    content: bytes | Folder = field(compare=False, repr=False)  # its bytes, or a folder that has them

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        try:
            return self.content.read(self.name)
        except FileNotFoundError:
            cause = f"An image is gone from {self.content.path}"
            raise StoreError(f"{cause}. Delete {self.content.parent.path}, and run it again.") from None

    def saved_in(self, folder: Folder) -> "ImageFile":
        """Moves its bytes out of memory and into that folder."""
        if not folder.has(self.name):
            folder.write(self.name, self.read())
        return replace(self, content=folder)


@dataclass(frozen=True)
class TokenSequence:
    ids: NDArray[np.int32]
    weights: NDArray[np.float32]  # the loss weight of predicting each token, so the first is always 0
    reply_start: int = 0  # where the last reply begins, even if that was truncated; 0 for plain text
    temperature: float = 1.0  # at which its logprobs are computed
    images: tuple[ImageFile, ...] = ()  # that its image tokens stand for, in order

    @classmethod
    def of(
        cls, ids: list[int], weights: list[float], reply_start: int = 0, images: tuple[ImageFile, ...] = ()
    ) -> "TokenSequence":
        shifted = np.array([0.0, *weights[1:]], np.float32)
        return cls(np.array(ids, np.int32), shifted, reply_start, images=images)

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Example:
    """One row. It has several sequences when the template shows its replies in different contexts."""

    sequences: tuple[TokenSequence, ...]  # of a preference pair: the chosen, then the rejected
    prompt: str = ""  # the last thing the user said, as typed
    reply: str = ""  # the last reply, as typed
    columns: dict[str, Any] = field(default_factory=dict)  # the row's other columns, and its completion
    origin: str = ""  # such as "train.csv line 41"
    earlier_messages: str = ""  # those before the prompt, each after its role, but not `data.system`
    reference_logprobs: tuple[float, ...] = ()  # of each sequence under the reference model, if precomputed

    def __len__(self) -> int:
        return sum(len(sequence) for sequence in self.sequences)

    @property
    def has_images(self) -> bool:
        return any(sequence.images for sequence in self.sequences)

    @property
    def trained_tokens(self) -> int:
        return sum(int(np.count_nonzero(sequence.weights)) for sequence in self.sequences)

    def map_images(self, function: Callable[[ImageFile], ImageFile]) -> "Example":
        if not self.has_images:
            return self
        sequences = (replace(old, images=tuple(map(function, old.images))) for old in self.sequences)
        return replace(self, sequences=tuple(sequences))


def truncate(sequences: Iterable[TokenSequence], length: int) -> list[TokenSequence]:
    """Cuts each sequence to `length` tokens, and drops those that are left with no target."""
    cut = [replace(whole, ids=whole.ids[:length], weights=whole.weights[:length]) for whole in sequences]
    left = [sequence for sequence in cut if sequence.weights.any()]
    if left and left[-1] is not cut[-1]:  # or an earlier reply would pass for the row's last
        left[-1] = replace(left[-1], reply_start=cut[-1].reply_start)
    return left


class BadRow(Exception):
    """One row cannot be used. `reason` is what it is counted under if `data.bad_rows` lets it go."""

    def __init__(self, reason: str, cause: str, fix: str) -> None:
        super().__init__(reason, cause, fix)
        self.reason, self.cause, self.fix = reason, cause, fix
