"""Turns the arguments of `datasets.load_dataset` into a spec's entries, and sets which rows are used."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from orchestrator.preflight.importing.config import Config
from orchestrator.preflight.importing.draft import DataEntry, Draft
from workers.data.formats.turns import ROLE_OF
from workers.data.readers import kind_of
from workers.secrets import has_password
from workers.sections import HUB, REPOSITORY

_BUILDERS = ("json", "csv", "parquet", "text")  # which read data_files, and name no data set
_SPLIT = re.compile(r"(?P<name>\w+)(\[0?:(?P<size>\d+)(?P<percent>%?)\])?")


@dataclass(frozen=True)
class Dataset:
    entry: DataEntry
    config: Config  # the section that names it
    limit: float | None = None  # the most rows to use
    limit_name: str = ""  # the key in that section that sets the limit
    is_percent: bool = False


def locate(
    draft: Draft,
    config: Config,
    names: tuple[str, str, str],
    files: list[str] | None = None,
    default_split: str = "train",
) -> Dataset:
    """Reads a data set's place. `names` are the keys of its path, its configuration and its split."""
    path_name, subset_name, split_name = names
    path, subset = config.text(path_name), config.text(subset_name)
    if not (split := _SPLIT.fullmatch(config.text(split_name, default_split))):
        config.refuse_value(
            split_name, "but only a split or its start can be read. Write train or train[:1000]"
        )
    split_is, size, percent = split.group("name", "size", "percent") if split else (default_split, None, "")
    entry: DataEntry
    written = [path, *(files or [])]
    if any(map(has_password, written)):
        config.refuse(path_name, "has a password or a token in a URI. Put it in the environment instead")
        entry = {"path": "unknown"}
    elif not path or any(re.match(r"(?!s3:|hf:)\w+://", name) for name in written):
        config.refuse(path_name, "must be a path, an s3:// URI or a data set on the Hub. Download the files")
        entry = {"path": "unknown"}
    elif "://" in path:
        entry = {"path": path}
    elif path in _BUILDERS and files:
        entry = {"path": _one_or_all([file if "://" in file else draft.local(file) for file in files])}
    elif draft.find(path) or kind_of(path) or not REPOSITORY.fullmatch(path):
        if subset:
            config.refuse(subset_name, "is read only for a data set on the Hub. Name the files instead")
        entry = {"path": _one_or_all(_on_disk(draft, draft.local(path), files or [], split_is))}
    else:
        revision = config.text("revision") if config.scope else ""
        root = f"{HUB}{path}@{revision}" if revision else f"{HUB}{path}"
        entry = {"path": _one_or_all([f"{root}/{file}" for file in files or []] or [root])}
        if not any(Path(file).suffix or "*" in file for file in files or []):  # named files are all read
            entry |= {"split": split_is} | ({"config": subset} if subset else {})
    return Dataset(entry, config, int(size) if size else None, split_name, bool(percent))


def _on_disk(draft: Draft, path: str, files: list[str], split: str) -> list[str]:
    """In a folder, `datasets` takes the files that are named for the split, or else all of them."""
    if files:
        return [draft.find(f"{path}/{file}") or draft.local(file) for file in files]
    word = {"validation": "validation|valid|val|dev", "test": "test|testing|eval|evaluation"}.get(
        split, split
    )
    for folder in (Path(path), Path(path, "data")):
        is_folder = os.path.isdir(folder)  # noqa: PTH112 (Path raises on a name that is too long)
        inside = sorted(folder.glob("[!.]*")) if is_folder else []
        named = [file for file in inside if re.search(rf"(?<![a-z])({word})(?![a-z])", file.name)]
        if found := [str(file) for file in named if kind_of(str(file)) or file.is_dir()]:
            return found
    return [path]


def _one_or_all(paths: list[str]) -> str | list[str]:
    return paths[0] if len(paths) == 1 else paths


def set_training_data(draft: Draft, datasets: list[Dataset], shares: list[float] | None = None) -> None:
    """Sets data.train. Limits on single data sets become their shares of `data.max_rows`."""
    entries = [dataset.entry for dataset in datasets]
    limited = [dataset for dataset in datasets if dataset.limit is not None]
    if shares and len(entries) > 1:
        entries = [entry | {"share": share} for entry, share in zip(entries, shares, strict=True)]
        for dataset in limited:
            dataset.config.refuse(dataset.limit_name, "limits a data set that also has a share. Keep one")
    elif limited:
        entries = _within_limits(draft, datasets, limited)
    draft.set("data.train", entries)
    draft.set("data.special_tokens", "allow", f"{draft.config.tool} reads markers in a row's text as tokens")


def _within_limits(draft: Draft, datasets: list[Dataset], limited: list[Dataset]) -> list[DataEntry]:
    entries = [dataset.entry for dataset in datasets]
    is_remote = "://" in str(entries[0]["path"])  # so it is not fetched only to learn that the limit is idle
    if len(datasets) == 1 and is_remote and not limited[0].is_percent:
        used = [int(limited[0].limit or 0)]
    else:
        counts = [count for entry in entries if (count := draft.count_rows(entry)) is not None]
        if len(counts) < len(entries):
            for dataset in limited:
                draft.refuse_unmeasured(
                    dataset.config, dataset.limit_name, "a count of the rows", "set no limit"
                )
            return entries
        used = [_rows_used(dataset, count) for dataset, count in zip(datasets, counts, strict=True)]
        if used == counts:
            for dataset in limited:
                dataset.config.skip(dataset.limit_name, "No data set has more rows than that")
            return entries
    for dataset in limited:
        dataset.config.carry(dataset.limit_name, "data.max_rows")
    draft.set("data.max_rows", sum(used))
    draft.note(f"data.max_rows takes a seeded sample of {sum(used):,} rows, and not the first ones.")
    if len(entries) == 1:
        return entries
    return [entry | {"share": rows} for entry, rows in zip(entries, used, strict=True)]


def _rows_used(dataset: Dataset, count: int) -> int:
    if dataset.limit is None:
        return count
    return min(count, round(count * dataset.limit / 100) if dataset.is_percent else int(dataset.limit))


def set_held_out(draft: Draft, datasets: list[Dataset], size_name: str) -> None:
    """Sets the held-out rows: these data sets, or else a fraction or a number of the training rows."""
    config = draft.config
    size = config.number(size_name, 0)
    if datasets:
        draft.set("data.eval", [dataset.entry for dataset in datasets])
        for dataset in datasets:
            if dataset.limit is not None and len(datasets) == 1 and not dataset.is_percent:
                draft.set("data.max_eval_rows", dataset.limit, f"from {dataset.limit_name}")
            elif dataset.limit is not None:
                draft.note(f"{dataset.limit_name} does not limit data.eval. data.max_eval_rows can.")
        return
    if size >= 1:
        counts = [draft.count_rows(entry) for entry in draft.settings.get("data.train", [])]
        if not counts or not all(counts):
            draft.refuse_unmeasured(config, size_name, "a count of the rows", "give a fraction")
            return
        rows = sum(filter(None, counts))
        size = float(f"{size / min(rows, draft.settings.get('data.max_rows', rows)):.4g}")
    draft.set(
        "data.eval_fraction",
        size,
        "" if size or config.has(size_name) else f"{config.tool} holds out no rows",
    )


def check_message_keys(config: Config, role_names: str, content_names: str) -> None:
    """Chats are read by their usual keys here, so any other name is refused."""
    for names, usual in ((role_names, ("role", "from")), (content_names, ("content", "value"))):
        if config.text(names, usual[0]) not in usual:
            config.refuse_value(
                names, f"but only {' and '.join(usual)} are read. Rename that key in the rows"
            )


def check_role(config: Config, name: str, role: str) -> None:
    """Checks that each name which a key gives to a role is one that is read as that role."""
    if any(ROLE_OF.get(written.lower()) != role for written in config.texts(name)):
        usual = ", ".join(written for written, meant in ROLE_OF.items() if meant == role)
        config.refuse_value(name, f"which is not read as {role}. In the rows, rename it to one of: {usual}")
