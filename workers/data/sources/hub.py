"""Data sets on the Hugging Face Hub: which files a configuration and a split have, fetched to its cache."""

import re
from functools import partial
from typing import Any

from workers.data.readers import kind_of
from workers.data.sources.files import KINDS, by_split, data_among, fits
from workers.errors import InputError, first_line
from workers.sections import HUB, Entry

_URI = re.compile(r"(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>refs/\w+/\w+|[^/]+))?(?:/(?P<inner>.+))?")
_NOT_ROWS = ("dataset_infos.json", "dataset_info.json", "dataset_dict.json", "config.json")


def fetch_files(key: str, uri: str, entry: Entry) -> list[str]:
    """Downloads the files that an entry names, all at one commit."""
    from huggingface_hub import HfApi

    if not (parts := _URI.fullmatch(uri.removeprefix(HUB))):
        raise InputError(f"{key}: {uri} names no data set. Write {HUB}owner/name.")
    repo, inner, api = parts["repo"], parts["inner"], HfApi()
    try:
        found = api.dataset_info(repo, revision=parts["revision"], timeout=30)
        names = sorted(file.rfilename for file in found.siblings or [])
        configs = (found.card_data.get("configs") if found.card_data else None) or []
        download = partial(api.hf_hub_download, repo, repo_type="dataset", revision=found.sha)
        return [str(download(name)) for name in _choose(key, uri, names, configs, inner, entry)]
    except InputError:
        raise
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        fix = "Check the name and the network; a private or gated data set needs HF_TOKEN"
        raise InputError(f"{key}: cannot fetch {uri} ({first_line(error)}). {fix}.") from None


def _choose(
    key: str, uri: str, names: list[str], configs: list[dict[str, Any]], inner: str | None, entry: Entry
) -> list[str]:
    place = f"{key}: {uri}"
    if inner:
        names = _matching(names, [inner.rstrip("/")])
        if not names:
            raise InputError(f"{place} matches no file of the kinds {KINDS}. Check the path.")
        folder = f"{inner.rstrip('/')}/"
        has_splits = names[0].startswith(folder) and len(by_split(names, folder)) > 1
        if not (entry.split or entry.config or has_splits):
            return names
    config = _config(place, configs if entry.config or not inner else [], entry.config)
    splits = {split: files for split, files in _splits(names, config).items() if files}
    if not splits:
        raise InputError(f"{place} has no file of the kinds {KINDS}. Download it, and convert it.")
    usual = ["validation", "test"] if key == "data.eval" else ["train"]
    wanted = [entry.split] if entry.split else usual
    if not (present := [split for split in wanted if split in splits]):
        raise InputError(f'{place} has no split "{wanted[0]}". Set split to one of: {", ".join(splits)}.')
    return splits[present[0]]


def _config(place: str, configs: list[dict[str, Any]], wanted: str | None) -> dict[str, Any]:
    by_name = {str(config.get("config_name", "default")): config for config in configs} or {"default": {}}
    defaults = [name for name, config in by_name.items() if config.get("default") or len(by_name) == 1]
    if (name := wanted or next(iter(defaults), "default")) not in by_name:
        cause = f'no configuration "{wanted}"' if wanted else "several configurations"
        fix = f"Write {{path: …, config: …}} with one of: {', '.join(by_name)}"
        raise InputError(f"{place} has {cause}. {fix}.")
    return by_name[name]


def _splits(names: list[str], config: dict[str, Any]) -> dict[str, list[str]]:
    folder = f"{str(config['data_dir']).strip('/')}/" if config.get("data_dir") else ""
    names = [name for name in names if name.startswith(folder) and name.rpartition("/")[2] not in _NOT_ROWS]
    if not (listed := config.get("data_files")):
        names = data_among(names)[0]
        return by_split(names, folder) or {"train": names}
    if isinstance(listed, str) or isinstance(listed[0], str):
        listed = [{"split": "train", "path": listed}]
    splits = {}
    for split in listed:
        globs = [split["path"]] if isinstance(split["path"], str) else split["path"]
        splits[str(split["split"])] = _matching(names, [folder + glob.removeprefix("./") for glob in globs])
    return splits


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return f"{name}/".startswith(f"{pattern}/") or fits(name.split("/"), pattern.split("/"))

    return [name for name in names if kind_of(name) and any(matches(name, pattern) for pattern in patterns)]
