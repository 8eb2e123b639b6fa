"""A metric or reward that is given as a callable becomes a file, so that it resumes like any other."""

import atexit
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from workers.errors import InputError, first_line
from workers.sections.evaluation import METRIC_KEYS, PICKLE
from workers.spec import Spec, value_at
from workers.storage import Folder, digest, file_digest

FUNCTIONS = ".functions"  # in the output folder
_NOT_USER_MODULES = {"__main__", "orchestrator", "workers", *sys.stdlib_module_names}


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
    from workers.compat.cloudpickle import digest_and_imports, dumps

    try:
        with _by_value(getattr(_unwrapped(function), "__module__", None) or ""):
            content, (code, imports) = dumps(function), digest_and_imports(function)
    except Exception as error:
        fix = "Make what it uses, such as a client or an open file, inside the function"
        raise InputError(f"{place} cannot be sent to the workers ({first_line(error)}). {fix}.") from None
    imported = {name: file_digest(own) for name in sorted(imports) if (own := _users_file(name))}
    file = _scratch() / f"{digest([code, imported])[:16]}.{sys.implementation.cache_tag}{PICKLE}"
    file.write_bytes(content)
    return file


def _users_file(module: str) -> str | None:
    """Finds a module's file, if it is neither installed nor the running program."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or module.partition(".")[0] in _NOT_USER_MODULES:
        return None
    is_installed = {"site-packages", "dist-packages"} & {*Path(file).parts}
    return file if Path(file).is_file() and not is_installed else None


@contextmanager
def _by_value(module: str) -> Iterator[None]:
    """Has a module of the user's pickled with its functions, since workers may be unable to import it."""
    import cloudpickle

    if not _users_file(module) or module in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(sys.modules[module])
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[module])


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="orchestrator-functions-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
