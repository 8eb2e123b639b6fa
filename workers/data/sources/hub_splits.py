"""Has `datasets` pick the files of a configuration and a split, from a data set's card and its files' names.

It searches empty stand-ins in memory. So it makes no request, and no card can name a file outside its set.
"""

import glob
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from datasets import ClassLabel, DatasetInfo, config
from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.info import DatasetInfosDict
from datasets.load import infer_module_for_data_files_list
from datasets.utils.metadata import MetadataConfigs
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import DatasetCard, DatasetCardData

from workers.data.readers import kind_of
from workers.data.sources.files import KINDS, Note, data_among, may_be_data, note_left_out
from workers.data.sources.labels import Labels
from workers.errors import InputError, first_line
from workers.sections import Entry

Splits = dict[str, list[str]]

CARD_FILES = (config.REPOCARD_FILENAME, config.DATASETDICT_INFOS_FILENAME)
_ARCHIVES = (".zip", ".lz4", ".zstd")  # that `datasets` reads a shard from, and no reader here does


def choose_files(
    key: str, uri: str, folder: Path, names: list[str], inner: str, entry: Entry, note: Note
) -> tuple[list[str], Labels]:
    """Returns the files to read, and their labels' names. `inner` is the path after the data set's name."""
    place = f"{key}: {uri}"
    configs, labels = _read_card(place, folder)
    in_folder = [name for name in names if name.startswith(f"{inner}/")]
    if inner:
        names = (
            [inner]
            if inner in names
            else _matching(names, [f"{glob.escape(inner)}/**" if in_folder else inner])
        )
        if not any(map(kind_of, names)):
            raise InputError(f"{place} matches no file of the kinds {KINDS}. Check the path.")
    if inner and not (in_folder or entry.config or entry.split):
        chosen, left = [name for name in names if kind_of(name)], [n for n in names if not kind_of(n)]
    elif inner and not entry.config:
        splits = max(_splits_by_name(names), _splits_by_name(names, inner if in_folder else ""), key=len)
        wanted = _split(key, place, splits, entry) if entry.split or len(splits) > 1 else names
        chosen, left = _in_one_format(place, wanted)
        left += sorted(set(names).difference(wanted, *splits.values()))
    else:
        name = _config_name(place, configs, entry.config)
        if not inner:
            _check_listed(place, configs[name], names)
        splits, strays = _splits_of(configs[name], names)
        chosen, left = _in_one_format(place, _split(key, place, splits, entry))
        left, labels = left + strays, {name: labels.get(name, {})}
    note_left_out(key, uri, list(filter(may_be_data, left)), note)
    if len(configs) > 1 and inner and not entry.config:
        labels = {name: own for name, own in labels.items() if own and _has(configs[name], chosen[0])}
    return chosen, next(iter(labels.values()), {})


def _read_card(place: str, folder: Path) -> tuple[MetadataConfigs, dict[str, Labels]]:
    """Returns each configuration's settings, and the names of its labels."""
    card, older = (folder / name for name in CARD_FILES)
    try:
        header = DatasetCard.load(card).data if card.exists() else DatasetCardData()
        configs = MetadataConfigs.from_dataset_card_data(header) or MetadataConfigs({"default": {}})
        stored = json.loads(older.read_bytes()) if older.exists() else {}
        infos = {name: DatasetInfo.from_dict(info) for name, info in stored.items()}
        infos = DatasetInfosDict.from_dataset_card_data(header) or infos
        configs.get_default_config_name()
    except Exception as error:  # the library checks little of a card, and fails wherever it then does
        fix = "Download its files, and name those"
        raise InputError(f"{place} has a card that cannot be read ({first_line(error)}). {fix}.") from None
    if len(configs) == len(infos) == 1:  # whose names differ in older cards
        infos = dict(zip(configs, infos.values(), strict=True))
    declared = {name: info.features for name, info in infos.items()}
    return configs, {
        name: _labels(own.get("features") or declared.get(name)) for name, own in configs.items()
    }


def _labels(feature: Any) -> Any:
    if isinstance(feature, ClassLabel):
        return list(feature.names)
    if isinstance(feature, dict):
        return {name: names for name, inner in feature.items() if (names := _labels(inner))}
    return _labels(feature.feature) if hasattr(feature, "feature") else {}  # which a list has


def _config_name(place: str, configs: MetadataConfigs, wanted: str | None) -> Any:
    by_text = {str(name): name for name in configs}  # YAML reads some names as numbers
    if (name := wanted or str(configs.get_default_config_name())) not in by_text:
        cause = f'no configuration "{wanted}"' if wanted else "several configurations"
        fix = f"Write {{path: …, config: …}} with one of: {', '.join(by_text)}"
        raise InputError(f"{place} has {cause}. {fix}.")
    return by_text[name]


def _check_listed(place: str, settings: dict[str, Any], names: list[str]) -> None:
    """Refuses a card that lists a file which is missing, or is elsewhere."""
    for patterns in sanitize_patterns(settings.get("data_files") or []).values():
        for path in (_normal(f"{settings.get('data_dir') or ''}/{pattern}") for pattern in patterns):
            if not (glob.has_magic(path) or path in names):
                fix = "Write a file or a glob after the data set's name"
                raise InputError(f"{place} lacks {path}, which its card lists. {fix}.")


def _splits_of(settings: dict[str, Any], names: list[str]) -> tuple[Splits, list[str]]:
    """Returns a configuration's files by split and, unless the card lists them, those that are in none."""
    folder = _normal(str(settings.get("data_dir") or ""))
    prefix = f"{folder}/" if folder else ""
    if listed := settings.get("data_files"):
        patterns = sanitize_patterns(listed)
        return {
            split: _matching(names, [prefix + _normal(p) for p in patterns[split]]) for split in patterns
        }, []
    names = [name for name in names if name.startswith(prefix)]
    splits = _splits_by_name([name.removeprefix(prefix) for name in names])
    splits = {split: [prefix + name for name in files] for split, files in splits.items()}
    return splits, sorted(set(_matching(names, [f"{prefix}**"])).difference(*splits.values()))


def _has(settings: dict[str, Any], name: str) -> bool:
    return any(_splits_of(settings, [name])[0].values())


def _normal(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in ("", "."))


def _splits_by_name(names: list[str], folder: str = "") -> Splits:
    """Groups files by the splits that their paths name. `folder` stands for data/, where any name counts."""
    moved = {
        f"data{name.removeprefix(folder)}" if folder else name: name for name in names if may_be_data(name)
    }
    with suppress(FileNotFoundError), _stand_ins(data_among(list(moved))) as root:
        patterns = get_data_patterns(root)
        return {str(split): [moved[n] for n in _matching(list(moved), patterns[split])] for split in patterns}
    return {}


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    found: set[str] = set()
    with _stand_ins(names) as root:
        for pattern in patterns:
            if "::" not in pattern:  # which would chain another file system
                with suppress(FileNotFoundError):
                    found.update(resolve_pattern(f"{root}/{pattern}", root))
    return sorted(path.removeprefix(f"{root}/") for path in found)


@contextmanager
def _stand_ins(names: list[str]) -> Iterator[str]:
    memory, root = MemoryFileSystem(), f"memory:///{uuid.uuid4().hex}"
    paths = [f"{root}/{name}" for name in names]
    try:
        for path in paths:
            memory.pipe_file(path, b"")
        yield root
    finally:
        for path in paths:
            with suppress(FileNotFoundError):
                memory.rm_file(path)


def _split(key: str, place: str, splits: Splits, entry: Entry) -> list[str]:
    if not (present := [split for split, files in splits.items() if files]):
        raise _no_files(place)
    usual = ["validation", "test"] if key == "data.eval" else ["train"]
    wanted = [entry.split] if entry.split else usual
    if not (found := [split for split in wanted if split in present]):
        raise InputError(f'{place} has no split "{wanted[0]}". Set split to one of: {", ".join(present)}.')
    return splits[found[0]]


def _in_one_format(place: str, names: list[str]) -> tuple[list[str], list[str]]:
    """Returns the files in a split's commonest format, and the others."""
    if not (readable := data_among(names) or [name for name in names if kind_of(name)]):
        raise _no_files(place)
    format_ = _format(readable)
    chosen = [name for name in readable if _format([name]) == format_]
    left = sorted(set(names) - set(chosen))
    for name in left:
        inside = name.rpartition(".")[0]
        if name.endswith(_ARCHIVES) and _format([inside]) == format_ and inside not in chosen:
            raise InputError(f"{place} has {name}, which cannot be read. Download the set, and unpack that.")
    return chosen, left


def _format(names: list[str]) -> object:
    return infer_module_for_data_files_list([f"rows{kind_of(name)}" for name in names])


def _no_files(place: str) -> InputError:
    return InputError(f"{place} has no file of the kinds {KINDS}. Download it, and convert it.")
