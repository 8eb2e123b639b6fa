"""The working folder of a submitted job, as a zip file: specs, their small files, and this package."""

import glob
import importlib.resources
import importlib.util
import json
import os
import sysconfig
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.dataprep.image_detection import named_images
from orchestrator.dataprep.sources import resolve_sources
from workers.data.sources.files import find_files
from workers.errors import InputError
from workers.sections import HUB
from workers.sections.eval_sets import SETS
from workers.sections.evaluation import FUNCTION_FILES
from workers.spec import Spec, without
from workers.storage import files_under, is_remote

SPECS = "job-specs"  # no module can have this name
MAX_BYTES = 100 * 10**6  # of the user's files; Ray keeps the bundle in its head's memory


class Bundle:
    """The files of a job's zip. Ray applies no ignore file to a zip, so it has just what is added here."""

    def __init__(self, specs: list[Spec]) -> None:
        self.left: list[str] = []  # paths that the cluster must have itself
        self._files: dict[str, Path] = {}
        self._bundled_paths: dict[Path, str] = {}
        self._images: dict[Path, set[Path]] = {}  # that each data file names
        self._size = 0
        self._specs = [self._portable(spec) for spec in specs]
        for package in ("orchestrator", "workers"):
            self._add_code(Path(str(importlib.resources.files(package))))

    def write(self, target: Path) -> None:
        """Writes the zip with no dates, so that Ray recognises a bundle that it has already."""
        with zipfile.ZipFile(target, "w") as archive:
            for number, tree in enumerate(self._specs):
                archive.writestr(zipfile.ZipInfo(f"{SPECS}/{number:04d}.json"), json.dumps(tree))
            for name, file in sorted(self._files.items()):
                archive.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED)

    def _place_images(self, spec: Spec) -> None:
        """Notes images that travel with their data file. The cluster must have those at absolute paths."""
        if all(is_remote(path) or path.startswith(HUB) for path in spec.data.paths):
            return
        absolute = []
        with suppress(InputError):  # the cluster may have files that are not here, and reports any fault
            spec, sources = resolve_sources(spec)
            for source in sources if spec.vision else []:
                for _, image in named_images(spec, source):
                    if not (image.path and os.path.isfile(image.path)):  # noqa: PTH113 (for any text)
                        continue
                    found = Path(os.path.normpath(image.path))
                    if image.is_relative:
                        self._images.setdefault(Path(source.path), set()).add(found)
                    else:
                        absolute.append(found)
        self.left += [os.path.commonpath(absolute)] if absolute else []

    def _portable(self, spec: Spec) -> dict[str, Any]:
        """Adds a spec's files and rewrites its paths. A base model stays, since the adapter will name it."""
        tree = spec.model_dump(mode="json")
        model, data = tree["model"], tree["data"]
        bases = (spec.model_files.get(key, "") for key in ("model.name", "vision.encoder"))
        self.left += [name for name in bases if name.startswith("/")]
        self._place_images(spec)
        for metric in tree["eval"]["metrics"] + tree["objective"]["rewards"]:
            place, _, name = (metric.get("function") or "").rpartition(":")
            if is_remote(place):
                continue
            if place.endswith(FUNCTION_FILES):
                metric["function"] = f"{self._add(Path(place))}:{name}"
            elif place:
                self._add_module(place.partition(".")[0])
        for key in ("chat_template", "tokenizer", "adapter"):
            if (model[key] or "").startswith("/"):
                model[key] = self._add(Path(model[key]))
        for key in ("eval", "train"):
            entries: list[Any] = []
            for entry in spec.data.entries(key):
                files = [file for pattern in entry.paths for file in self._add_data(f"data.{key}", pattern)]
                settings = entry.model_dump(exclude={"path"}, exclude_none=True)
                entries += [settings | {"path": files}] if settings else files
            data[key] = entries or None
        for name, own in spec.eval.sets.items():
            files = [file for pattern in own.paths for file in self._add_data(f"{SETS}.{name}", pattern)]
            tree["eval"]["sets"][name]["path"] = files
        return without(tree, spec.defaults)

    def _add_data(self, key: str, pattern: str) -> list[str]:
        if is_remote(pattern) or pattern.startswith(HUB):
            return [pattern]
        fixed = next(folder for folder in Path(pattern).parents if not glob.has_magic(str(folder)))
        if not (fixed.is_dir() or Path(pattern).exists()):  # in a folder that is here, it would be a typo
            self.left.append(pattern)
            return [pattern]
        return [self._add(Path(file)) for file in find_files(key, pattern)]

    def _add(self, path: Path) -> str:
        """Adds a file or folder, and returns its path for the spec: unchanged if too large or missing."""
        if path not in self._bundled_paths:
            files = [file for file in sorted(path.iterdir()) if file.is_file()] if path.is_dir() else [path]
            files = [file for file in files if file.exists()]
            files += sorted(images := self._images.get(path, set()))
            size = sum(file.stat().st_size for file in files)
            is_whole = all(image.is_relative_to(path.parent) for image in images)
            if not (files and is_whole) or self._size + size > MAX_BYTES:
                self.left.append(str(path))
                return str(path)
            self._size += size
            folder = f"job-files/{len(self._bundled_paths)}"
            self._files |= {f"{folder}/{file.relative_to(path.parent)}": file for file in files}
            self._bundled_paths[path] = f"../{folder}/{path.name}"
        return self._bundled_paths[path]

    def _add_module(self, name: str) -> None:
        """Adds a module of the user's own. An installed one must be installed on the cluster too."""
        if not (found := importlib.util.find_spec(name)):
            return
        path = Path(next(iter(found.submodule_search_locations or []), found.origin or ""))
        installed = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
        if path.is_absolute() and not any(map(path.is_relative_to, installed)):
            self._add_code(path, (".py",))

    def _add_code(self, path: Path, kinds: tuple[str, ...] = (".py", ".html", ".css", ".jinja")) -> None:
        files = files_under(path) if path.is_dir() else [path]
        self._files |= {str(file.relative_to(path.parent)): file for file in files if file.suffix in kinds}
