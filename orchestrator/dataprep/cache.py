"""Prepared shards and their row counts, kept under a fingerprint of everything that went into them."""

import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workers.contract.plan import Plan
from workers.data.shards import Split
from workers.spec import Spec
from workers.storage import Folder, digest, folder_digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

FORMAT = 1  # of the manifest
_ENCODING_VERSION = 2  # raise this whenever the same input would give other shards
_MANIFEST = "manifest.json"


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

    def plan(self, spec: Spec, hidden_size: int = 0) -> Plan:
        return Plan(spec, self.train_examples, self.eval_examples, hidden_size)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Prepared:
    train: Split
    eval: Split
    summary: DataSummary
    longest: int  # tokens in the longest sequence
    first_drops: dict[str, str]  # reason → place and cause


def fingerprint(
    spec: Spec, contents: dict[str, str], processor: "PreTrainedTokenizerBase | ProcessorMixin", limit: int
) -> str:
    with tempfile.TemporaryDirectory() as saved:
        processor.save_pretrained(saved)  # with its template and the template's options
        processor_digest = folder_digest(Path(saved))
    files = {key: value for key, value in contents.items() if key.startswith("data.")}
    settings = spec.data.model_dump(exclude={"train", "eval"})
    return digest([_ENCODING_VERSION, files, settings, processor_digest, limit, spec.task])[:32]


class ShardCache:
    def __init__(self, output: str, fingerprint: str) -> None:
        self.folder = Folder(output) / ".shards" / fingerprint

    def describe(self, summary: DataSummary, longest: int, first_drops: dict[str, str]) -> Prepared:
        train = Split(self.folder / "train", summary.train_examples)
        held_out = Split(self.folder / "eval", summary.eval_examples)
        return Prepared(train, held_out, summary, longest, first_drops)

    def write_manifest(self, prepared: Prepared) -> None:
        """Marks the cache as complete, so it must come after every shard is written."""
        manifest = {"summary": prepared.summary.to_dict(), "first_drops": prepared.first_drops}
        self.folder.write_json(_MANIFEST, {"format": FORMAT, "longest": prepared.longest} | manifest)

    def find(self) -> Prepared | None:
        if not self.folder.has(_MANIFEST):
            return None
        manifest = self.folder.read_json(_MANIFEST, FORMAT)
        summary = DataSummary(**manifest["summary"])
        prepared = self.describe(summary, manifest["longest"], manifest["first_drops"])
        return prepared if prepared.train.is_whole() and prepared.eval.is_whole() else None
