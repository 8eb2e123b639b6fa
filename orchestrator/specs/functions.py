"""A metric or reward that is given as a callable becomes a file, so that it resumes like any other."""

import atexit
import pickle
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from workers.errors import InputError, first_line
from workers.sections.evaluation import METRIC_KEYS, PICKLE
from workers.spec import Spec, value_at
from workers.storage import Folder, digest, file_digest

FUNCTIONS = ".functions"  # in the output folder


def pickle_functions(tree: dict[str, Any]) -> None:
    """Replaces each callable by `file:name`. The file lasts as long as this process: see `keep_functions`."""
    for key in METRIC_KEYS:
        entries = value_at(tree, key)
        for index, written in enumerate(entries if isinstance(entries, list) else []):
            entry = {"function": written} if callable(written) else written
            if callable(function := value_at(entry, "function")):
                name = _name(function)
                if not (name.isidentifier() or entry.get("name")):
                    fix = 'Write {"name": "short", "function": lambda …}'
                    raise InputError(f"{key} has a function without a name, which its score needs. {fix}.")
                file = _pickled(function, f"{key}: {entry.get('name') or name}")
                entries[index] = entry | {"function": f"{file}:{name.strip('<>')}"}


def keep_functions(spec: Spec) -> Spec:
    """Copies the spec's pickled functions to its output, where workers and later commands find them."""
    folder, tree, changes = Folder(spec.output) / FUNCTIONS, spec.model_dump(), {}
    for key in METRIC_KEYS:
        for entry in (entries := value_at(tree, key)):
            file, _, name = (entry["function"] or "").rpartition(":")
            if file.endswith(PICKLE):
                place, _, file_name = file.rpartition("/")
                try:
                    if not folder.has(file_name):
                        folder.write(file_name, Folder(place).read(file_name))
                except OSError as error:
                    cause = f"cannot write to {folder.path} ({error})"
                    raise InputError(f"output: {cause}. Name another folder.") from None
                entry["function"], changes[key] = f"{folder.file(file_name)}:{name}", entries
    return spec.with_params(changes) if changes else spec


def _name(function: Callable[..., Any]) -> str:
    return str(getattr(_unwrapped(function), "__name__", type(function).__name__))


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return _unwrapped(function.func) if isinstance(function, partial) else function


def _pickled(function: Callable[..., Any], place: str) -> Path:
    """Names the file by the function's code and all that it uses, which is the same in another process."""
    from datasets.fingerprint import Hasher

    from workers.compat.cloudpickle import dumps

    module = _own_module(function)
    try:
        with _by_value(module):
            content = dumps(function)
        # The copy is what workers run. Its module's file also covers classes, which are hashed by name.
        parts = [Hasher.hash(pickle.loads(content)), module and file_digest(str(module.__file__))]
    except Exception as error:
        fix = "Make what it uses, such as a client or an open file, inside the function"
        raise InputError(f"{place} cannot be sent to the workers ({first_line(error)}). {fix}.") from None
    file = _scratch() / f"{digest(parts)[:16]}.{sys.implementation.cache_tag}{PICKLE}"
    file.write_bytes(content)
    return file


def _own_module(function: Callable[..., Any]) -> ModuleType | None:
    """Finds the function's module if that is a file of the user's, which workers may be unable to import."""
    module = sys.modules.get(getattr(_unwrapped(function), "__module__", None) or "__main__")
    if not module or module.__name__ == "__main__" or not (file := getattr(module, "__file__", None)):
        return None
    installed = (sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))
    return None if any(map(Path(file).is_relative_to, installed)) else module


@contextmanager
def _by_value(module: ModuleType | None) -> Iterator[None]:
    import cloudpickle

    if not module or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="orchestrator-functions-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
