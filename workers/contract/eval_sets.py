"""The encoded rows of `eval.sets`, which the driver writes into the run folder before any evaluation."""

from dataclasses import asdict, dataclass

from workers.data.example import Example
from workers.data.shards import Split, write_split
from workers.storage import Folder

_FOLDER, _MANIFEST = "sets", "manifest.json"
_FORMAT = 1


@dataclass(frozen=True)
class SetSummary:
    """The row counts of one set: its files have rows + dropped + unused."""

    rows: int  # that are scored
    tokens: int  # that are predicted
    dropped: dict[str, int]  # by reason
    truncated: int
    unused: int  # beyond its max_rows
    overlap: int  # rows whose prompts are trained on


def write_sets(run: Folder, sets: dict[str, tuple[list[Example], SetSummary]]) -> None:
    for name, (examples, _) in sets.items():
        write_split(run / _FOLDER / name, examples)
    summaries = {name: asdict(summary) for name, (_, summary) in sets.items()}
    (run / _FOLDER).write_json(_MANIFEST, {"format": _FORMAT, "sets": summaries})


def read_summaries(run: Folder) -> dict[str, SetSummary]:
    if not (run / _FOLDER).has(_MANIFEST):
        return {}
    stored = (run / _FOLDER).read_json(_MANIFEST, _FORMAT)["sets"]
    return {name: SetSummary(**counts) for name, counts in stored.items()}


def find_sets(run: Folder) -> dict[str, Split]:
    """Returns the sets whose rows are all there."""
    splits = {name: Split(run / _FOLDER / name, found.rows) for name, found in read_summaries(run).items()}
    return {name: split for name, split in splits.items() if split.is_whole()}


def scored_rows_file(name: str) -> str:
    """Names the file beside `SCORED_ROWS` that has each row's part in a set's loss."""
    return f"eval-{name}.parquet"
