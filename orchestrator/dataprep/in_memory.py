"""Rows held in Python become a JSON Lines file named by its contents, so that they resume like any file."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.specs import SpecLike, load_spec
from workers.data.formats.column_names import image_column
from workers.data.formats.image_cells import PARTS, looks_like_images
from workers.data.python_values import as_cell
from workers.data.readers.record import drop_null_tool_keys
from workers.errors import InputError
from workers.sections import Columns
from workers.spec import Spec
from workers.storage import PARTIAL, Folder, file_digest

_KINDS = "a pandas DataFrame, an Arrow table, a Ray or Hugging Face dataset, or a list of dicts"
_FLOAT32 = ("float32", "float", "float[pyarrow]")  # as NumPy, Arrow and pandas spell it
_is_image_name = cache(lambda name: bool(image_column([name])))  # asked of every cell


def spec_with_rows(
    spec: SpecLike, data: Any, folder: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Spec:
    """Loads a spec whose `data.train` is these rows, saved under `folder`, or else under its output."""
    # The spec is checked before any row is read, and must name some data for that.
    checked = load_spec(spec, {**(overrides or {}), "data.train": "data.jsonl"})
    return load_spec(checked, {"data.train": save_rows(data, folder or checked.output, checked.data.columns)})


def save_rows(data: Any, output: str, columns: Columns | None = None) -> str:
    """Streams the rows to `<output>/.data`, and returns the file's path."""
    image = columns.image if columns else None
    rows, folder = _rows(data), Folder(output).on_disk / ".data"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as scratch:
            partial = Path(scratch, "rows")
            with partial.open("w", encoding="ascii", newline="\n") as file:
                file.writelines(_line(number, row, image) for number, row in enumerate(rows))
                file.flush()
                os.fsync(file.fileno())
            if not partial.stat().st_size:
                raise InputError("data has no rows. Add some.")
            saved = folder / f"{(contents := file_digest(partial))[:16]}.jsonl"
            if not (saved.exists() and file_digest(saved) == contents):  # another run may be reading it
                partial.replace(saved)
            return str(saved)
    except OSError as error:
        raise InputError(f"output: cannot write to {folder} ({error}). Name another folder.") from None


def is_ray_dataset(data: Any) -> bool:
    return _library(data) == "ray"


def _library(data: Any) -> str:
    """Names the library that a value's type is from, without importing any."""
    libraries = [kind.__module__.partition(".")[0] for kind in type(data).__mro__]
    return next((name for name in libraries if name in ("pandas", "pyarrow", "ray", "datasets", "PIL")), "")


def _rows(data: Any) -> Iterable[Any]:
    match _library(data):
        case "pandas" if hasattr(data, "columns"):
            if len(set(data.columns)) < len(data.columns):
                twice = data.columns[data.columns.duplicated()][0]
                raise InputError(f'data has two columns named "{twice}". Rename one.')
            cells = data.astype(object).where(data.notna(), None).itertuples(index=False, name=None)
            rows = (dict(zip(data.columns, row, strict=True)) for row in cells)
            return _with_float32(rows, data.dtypes.items())
        case "pyarrow" if hasattr(data, "column_names"):
            return _arrow_rows(data.slice(start, 1024) for start in range(0, len(data), 1024))
        case "ray":
            return _arrow_rows(_ordered_batches(data))
        case "datasets" if isinstance(data, Mapping):
            first = next(iter(data))
            raise InputError(f'data has the splits {", ".join(data)}. Pass one, such as data["{first}"].')
        case "datasets":
            types = {name: getattr(kind, "dtype", None) for name, kind in (data.features or {}).items()}
            return _with_float32(data.with_format(None), types.items())
    if isinstance(data, str | os.PathLike):
        raise InputError(f"data is the path {data}. Set data.train to it, or pass {_KINDS}.")
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise InputError(f"data is of type {type(data).__name__}. Pass {_KINDS}.")
    return data


def _ordered_batches(dataset: Any) -> Iterator[Any]:
    """Yields a Ray dataset's blocks in order, and leaves its options as they were."""
    options = dataset.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        yield from dataset.iter_batches(batch_format="pyarrow")
    finally:
        options.preserve_order = before


def _arrow_rows(tables: Iterable[Any]) -> Iterator[Any]:
    for table in tables:
        yield from _with_float32(table.to_pylist(), ((field.name, field.type) for field in table.schema))


def _with_float32(rows: Iterable[Any], types: Iterable[tuple[Any, Any]]) -> Iterator[Any]:
    """Casts float32 cells back, since they gained digits when they became Python's floats."""
    names = [name for name, kind in types if str(kind).lower() in _FLOAT32]
    for row in rows:
        floats = {name: np.float32(row[name]) for name in names if row[name] is not None}
        yield drop_null_tool_keys(as_cell(row)) | floats


def _line(number: int, row: Any, image: str | None) -> str:
    if not isinstance(row, Mapping):
        kind = type(row).__name__
        raise InputError(f"data: row {number} is of type {kind}. Make each a dict of its columns.")
    cells = as_cell(row)
    for name, cell in cells.items():
        cells[name] = _absolute_paths(cell, name == image or _is_image_name(name))
    return json.dumps(cells) + "\n"


def _absolute_paths(cell: Any, is_image: bool) -> Any:
    """Makes image paths absolute, since they start from the working folder and the file is elsewhere."""
    if isinstance(cell, dict):
        is_image = is_image or cell.get("type") in PARTS
        return {key: _absolute_paths(item, is_image) for key, item in cell.items()}
    if isinstance(cell, list):
        return [_absolute_paths(item, is_image) for item in cell]
    is_file = is_image and looks_like_images(cell) and os.path.isfile(cell)  # noqa: PTH113 (for any text)
    return str(Path(cell).absolute()) if is_file else cell
