"""Copies the modules that a registered model runs, which are those that the commands run."""

import ast
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import workers

_ENTRY = "generation.pyfunc"
_ROOT = Path(workers.__file__).parent
_OWN_IMPORT = re.compile(r"(?m)^( *from )workers\b")


def copy_code(target: Path) -> tuple[Path, str]:
    """Returns the package, and its module for MLflow to load.

    The package is named after its contents, since a process imports each name only once, and may load the
    models of several releases.
    """
    sources: dict[Path, str] = {}
    _collect(_ENTRY.split("."), sources)
    name = "lora_pyfunc_" + hashlib.sha256(repr(sorted(sources.values())).encode()).hexdigest()[:12]
    for file, source in sources.items():
        (copy := target / name / file.relative_to(_ROOT)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(_OWN_IMPORT.sub(rf"\g<1>{name}", source), encoding="utf-8")
    return target / name, f"{name}.{_ENTRY}"


def _collect(module: list[str], sources: dict[Path, str]) -> None:
    """Adds a module of `workers`, its packages, and all that they import. Any other name is skipped."""
    path = _ROOT.joinpath(*module)
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    if file.is_file() and file not in sources:
        sources[file] = file.read_text(encoding="utf-8")
        for other in (module[:-1], *_imports(sources[file], file.parent.relative_to(_ROOT).parts)):
            _collect(other, sources)


def _imports(source: str, package: tuple[str, ...]) -> Iterator[list[str]]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            parts = node.module.split(".") if node.module else []
            if node.level or parts[0] == workers.__name__:
                module = [*package[: len(package) + 1 - node.level], *parts] if node.level else parts[1:]
                yield module
                yield from ([*module, alias.name] for alias in node.names)
