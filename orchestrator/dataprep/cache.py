"""Prepared shards and their row counts, kept under a fingerprint of everything that went into them."""

import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from orchestrator.dataprep.split import History
from orchestrator.dataprep.subsample import Numbers
from workers.contract.plan import Plan
from workers.data.shards import Split, read_table, write_table
from workers.spec import Spec
from workers.storage import Folder, digest, folder_digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

FORMAT = 1  # of the manifest
_ENCODING_VERSION = 5  # raise this whenever the same input would give other shards
SHARDS = ".shards"  # in the output folder
_MANIFEST = "manifest.json"
_TRAINED = "trained.parquet"  # hashes of the training rows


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
    overlap: int | None = None  # held-out rows whose prompt is trained on too, if there are any
    unscored: int | None = None  # held-out rows cut before their last reply, which task metrics leave out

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
    notes: tuple[str, ...] = ()  # on the split
    split: str = ""  # a digest of which rows are held out; empty in the shards of the first release
    shared: dict[str, str] = field(default_factory=dict)  # the system prompt and tools that all rows have
    labels: tuple[str, ...] = ()  # of a classifier's training rows


def fingerprint(
    spec: Spec,
    contents: dict[str, str],
    processor: "PreTrainedTokenizerBase | ProcessorMixin",
    limit: int,
    history: History | None = None,
) -> str:
    with tempfile.TemporaryDirectory() as saved:
        processor.save_pretrained(saved)  # with its template and the template's options
        processor_digest = folder_digest(Path(saved))
    files = {key: value for key, value in contents.items() if key.startswith("data.")}
    settings = spec.data.model_dump(exclude={"train", "eval"})
    earlier = (history or History()).fingerprint
    return digest([_ENCODING_VERSION, files, settings, processor_digest, limit, spec.task, earlier])[:32]


class ShardCache:
    def __init__(self, output: str, fingerprint: str) -> None:
        self.folder = Folder(output) / SHARDS / fingerprint

    def splits(self, summary: DataSummary) -> tuple[Split, Split]:
        train, held_out = self.folder / "train", self.folder / "eval"
        return Split(train, summary.train_examples), Split(held_out, summary.eval_examples)

    def write_trained(self, hashes: Numbers) -> None:
        write_table(self.folder, _TRAINED, pa.table({"hash": hashes}))

    def read_trained(self) -> Numbers:
        hashes: Numbers = read_table(self.folder, _TRAINED)["hash"].to_numpy()
        return hashes

    def write_manifest(self, prepared: Prepared) -> None:
        """Marks the cache as complete, so it must come after every shard is written."""
        names = ("longest", "first_drops", "notes", "split", "shared", "labels")
        manifest = {name: getattr(prepared, name) for name in names}
        self.folder.write_json(
            _MANIFEST, {"format": FORMAT, "summary": prepared.summary.to_dict()} | manifest
        )

    def find(self) -> Prepared | None:
        if not self.folder.has(_MANIFEST):
            return None
        manifest = self.folder.read_json(_MANIFEST, FORMAT)
        summary, split = DataSummary(**manifest["summary"]), manifest.get("split", "")
        train, held_out = self.splits(summary)
        if not (train.is_whole() and held_out.is_whole()) or (split and not self.folder.has(_TRAINED)):
            return None
        notes, shared = tuple(manifest.get("notes", ())), manifest.get("shared", {})
        labels = tuple(manifest.get("labels", ()))
        return Prepared(
            train,
            held_out,
            summary,
            manifest["longest"],
            manifest["first_drops"],
            notes,
            split,
            shared,
            labels,
        )
