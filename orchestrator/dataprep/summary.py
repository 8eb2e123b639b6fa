"""The row counts that a run stores."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class DataSummary:
    """The row counts: rows_read = train_rows + eval_rows + dropped + unused."""

    rows_read: int
    train_rows: int
    eval_rows: int
    dropped: dict[str, int]  # by reason
    unused: dict[str, int]  # by the key that set the limit
    truncated: int  # rows that were kept but cut short
    fingerprint: str = ""  # of the files' contents, and all that decided their tokens
    train_blocks: int | None = None  # that pretraining cuts the rows into
    eval_blocks: int | None = None

    @property
    def train_examples(self) -> int:
        return self.train_blocks or self.train_rows

    @property
    def eval_examples(self) -> int:
        return self.eval_blocks or self.eval_rows

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}
