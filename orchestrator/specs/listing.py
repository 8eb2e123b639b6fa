"""The spec files that a command line names."""

from pathlib import Path

from orchestrator.filenames import IDENTITY, SPEC
from orchestrator.specs.yaml_file import read_document
from workers.errors import InputError

_SUFFIXES = (".yaml", ".yml", ".json")


def list_specs(paths: list[Path]) -> list[Path]:
    """Lists each file once. A folder stands for the specs directly in it that no other one extends."""
    found: dict[Path, Path] = {}
    for path in (path.expanduser() for path in paths):
        for file in _in_folder(path) if path.is_dir() else [path]:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _in_folder(folder: Path) -> list[Path]:
    if (folder / IDENTITY).is_file():
        return [folder / SPEC]
    files = sorted(f for f in folder.iterdir() if f.suffix.lower() in _SUFFIXES and f.name[0] not in "._")
    trees = {file: read_document(file).tree for file in files if not _is_data(file)}
    bases = {(folder / str(tree["extends"])).resolve() for tree in trees.values() if "extends" in tree}
    # A circle of specs leaves none, and loading one of them reports it.
    if not (specs := [file for file in trees if file.resolve() not in bases] or list(trees)):
        raise InputError(f"The folder {folder} has no spec. Add a .yaml or .json file.")
    return specs


def _is_data(file: Path) -> bool:
    """Whether a file is a JSON list, which holds rows."""
    with file.open("rb") as stream:
        return file.suffix.lower() == ".json" and stream.read(256).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"["
