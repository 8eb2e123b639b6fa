"""Repeats a run's split on its files, to get its held-out rows as they were written."""

from dataclasses import dataclass
from operator import attrgetter

from orchestrator.dataprep import rows
from orchestrator.dataprep.image_detection import with_images
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.dataprep.row_counts import SPLIT_COLUMNS, RowCounts
from orchestrator.dataprep.subsample import Numbers
from orchestrator.inference.model_source import SourceRun
from orchestrator.reporting.progress import counter
from orchestrator.run_folder.fingerprint import LABELS, data_digests
from orchestrator.run_folder.folder import read_identity
from orchestrator.run_folder.trained_rows import has_same_split, history_of
from workers.data.sources import Source, find_sources
from workers.data.tokenize.encode import Encoder
from workers.errors import InputError
from workers.spec import Spec
from workers.storage import Folder


class ChangedData(Exception):
    """A run's files no longer give the rows that it had."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail


@dataclass(frozen=True)
class RunSplit:
    encoder: Encoder
    sources: list[Source]
    held_out: list[rows.KeyedRecord]  # those that were evaluated, in that order
    trained: Numbers  # the hashes by which `RowCounts.among` knows the training rows


def split_again(origin: SourceRun, spec: Spec) -> RunSplit:
    """Encodes all the run's rows, with the model of `spec`. Raises `ChangedData` if they are not the same."""
    trained, summary, folder = origin.spec, origin.run.data, Folder(origin.run.path)
    try:
        sources = find_sources(trained.data, trained.dataset_type)
        sources = with_images(trained, sources)[1] if trained.vision else sources
    except InputError as error:
        raise ChangedData("its data cannot be read", str(error)) from None
    spec = spec.model_copy(update={"data": trained.data, "task": trained.task})
    identity, now = read_identity(folder), data_digests(spec, sources)
    if identity and identity.first_format == 1:  # which did not record the names of labels
        now = {key: value for key, value in now.items() if not key.endswith(LABELS)}
    if not identity or any(identity.contents.get(key) != now[key] for key in now):
        raise ChangedData("its data has changed")

    # One pass over all rows repeats the run's split, and a second fetches the held-out ones.
    encoder, counts = open_inputs(spec).encoder, RowCounts(*SPLIT_COLUMNS)
    records, over_limit = rows.read_within_limit(spec.data, sources)
    with counter(f"Reading the data of {origin.run.name}", summary.rows_read - over_limit) as advance:
        for keyed, result in rows.encode_records(encoder, sources, records):
            counts.add(rows.index_entry(keyed, result))
            advance(1)
    history = history_of(trained, folder, summary)
    again = counts.split(spec.data, sources, over_limit, encoder.block_length, history)
    if not has_same_split(folder, summary, again.summary, again.layout.fingerprint):
        raise ChangedData("its files now give others")
    wanted = set(counts["key"][again.evaluated].tolist())
    found = (keyed for keyed in rows.read_sources(spec.data, sources) if keyed.key in wanted)
    return RunSplit(encoder, sources, sorted(found, key=attrgetter("key")), again.trained)
