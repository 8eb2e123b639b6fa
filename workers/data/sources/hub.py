"""Data sets on the Hugging Face Hub: fetched to its cache at one commit, and read from there when offline."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workers.data.sources.files import Note, without_copies
from workers.data.sources.labels import Labels
from workers.errors import InputError, first_line
from workers.sections import HUB, Entry

Commits = dict[str, str]  # of Hub repositories, by the name that a spec has for each, with its @revision

_URI = re.compile(
    rf"(?P<name>{HUB}(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>refs/\w+/\w+|[^/]+))?)(?:/(?P<inner>.*))?"
)


@dataclass(frozen=True)
class Files:
    """The files that one path of a spec stands for, and what the Hub says of them."""

    paths: list[str]
    labels: Labels = field(default_factory=dict)
    commits: Commits = field(default_factory=dict)


def at_commit(path: str, commits: Commits) -> str:
    """Pins a path to its data set's commit, if it is on the Hub and that is among `commits`."""
    if not ((parts := _URI.fullmatch(path)) and parts["name"] in commits):
        return path
    return f"{HUB}{parts['repo']}@{commits[parts['name']]}{path[parts.end('name') :]}"


def fetch_files(key: str, uri: str, entry: Entry, note: Note, commits: Commits) -> Files:
    """Downloads the files that an entry names, at the commit that `commits` has, or else at the newest."""
    from huggingface_hub import HfApi, get_cached_repo_tree
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from workers.data.sources.hub_splits import CARD_FILES, choose_files

    if not (parts := _URI.fullmatch(uri)):
        raise InputError(f"{key}: {uri} names no data set. Write {HUB}owner/name.")
    repo, api = parts["repo"], HfApi()
    with _explaining_errors(key, uri):
        revision = commits.get(parts["name"], parts["revision"])
        commit = api.resolve_revision(repo, repo_type="dataset", revision=revision).resolved
        at: dict[str, Any] = {"repo_type": "dataset", "revision": commit}
        with disable_progress_bars("huggingface_hub.snapshot_download"):  # it also caches the list of files
            folder = Path(api.snapshot_download(repo, **at, allow_patterns=[".gitattributes", *CARD_FILES]))
        names = sorted(file.path for file in get_cached_repo_tree(repo, **at))
    chosen, labels = choose_files(key, uri, folder, names, (parts["inner"] or "").strip("/"), entry, note)
    with _explaining_errors(key, uri):
        paths = [str(api.hf_hub_download(repo, name, **at)) for name in chosen]
    found = {} if parts["revision"] == commit else {parts["name"]: commit}
    return Files(without_copies(uri, paths, note), labels, found)


@contextmanager
def _explaining_errors(key: str, uri: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        fix = "Check the name and the network; a private or gated data set needs HF_TOKEN"
        raise InputError(f"{key}: cannot fetch {uri} ({first_line(error)}). {fix}.") from None
