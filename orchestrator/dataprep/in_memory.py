"""Rows held in Python become a JSON Lines file named by its contents, so that they resume like any file."""

import json
import math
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
from workers.data.images.decode import image_bytes
from workers.data.readers.record import spelt_bytes, unwidened
from workers.errors import InputError
from workers.sections import Columns
from workers.spec import Spec
from workers.storage import PARTIAL, Folder, file_digest

_KINDS = "a pandas DataFrame, an Arrow table, a Ray or Hugging Face dataset, or a list of dicts"
_FLOAT32 = ("float32", "float", "float[pyarrow]")  # as NumPy, Arrow and pandas spell it


def spec_with_rows(spec: SpecLike, data: Any, folder: str | None = None) -> Spec:
    """Loads a spec whose `data.train` is these rows, saved under `folder`, or else under its output."""
    # The spec is checked before any row is read, and must name some data for that.
    checked = load_spec(spec, {"data.train": "data.jsonl"})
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
            return str(partial.replace(folder / f"{file_digest(partial)[:16]}.jsonl"))
    except OSError as error:
        raise InputError(f"output: cannot write to {folder} ({error}). Name another folder.") from None


def is_ray_dataset(data: Any) -> bool:
    return _library(data) == "ray"


def _library(data: Any) -> str:
    """Told by name, so that no library is imported just to ask."""
    libraries = [kind.__module__.partition(".")[0] for kind in type(data).__mro__]
    return next((name for name in libraries if name in ("pandas", "pyarrow", "ray", "datasets", "PIL")), "")


def _rows(data: Any) -> Iterable[Any]:
    match _library(data):
        case "pandas" if hasattr(data, "columns"):
            if len(set(data.columns)) < len(data.columns):
                raise InputError(
                    f'data has two columns named "{data.columns[data.columns.duplicated()][0]}". Rename one.'
                )
            cells = data.astype(object).where(data.notna(), None).itertuples(index=False, name=None)
            return _narrowed(
                (dict(zip(data.columns, row, strict=True)) for row in cells), data.dtypes.items()
            )
        case "pyarrow" if hasattr(data, "column_names"):
            return _arrow_rows(data.slice(start, 1024) for start in range(0, len(data), 1024))
        case "ray":
            ordered = data.copy(data, _deep_copy=True)
            ordered.context.execution_options.preserve_order = True
            return _arrow_rows(ordered.iter_batches(batch_format="pyarrow"))
        case "datasets" if isinstance(data, Mapping):
            raise InputError(
                f'data has the splits {", ".join(data)}. Pass one, such as data["{next(iter(data))}"].'
            )
        case "datasets":
            types = {name: getattr(kind, "dtype", None) for name, kind in (data.features or {}).items()}
            return _narrowed(data.with_format(None), types.items())
    if isinstance(data, str | os.PathLike):
        raise InputError(f"data is the path {data}. Set data.train to it, or pass {_KINDS}.")
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise InputError(f"data is of type {type(data).__name__}. Pass {_KINDS}.")
    return data


def _arrow_rows(tables: Iterable[Any]) -> Iterator[Any]:
    for table in tables:
        yield from _narrowed(table.to_pylist(), ((field.name, field.type) for field in table.schema))


def _narrowed(rows: Iterable[Any], types: Iterable[tuple[Any, Any]]) -> Iterator[Any]:
    """Gives back their type to the float32 cells that became Python's floats, and gained digits."""
    names = [name for name, kind in types if str(kind).lower() in _FLOAT32]
    for row in rows:
        yield unwidened(as_cell(row)) | {
            name: np.float32(row[name]) for name in names if row[name] is not None
        }


def _line(number: int, row: Any, image: str | None) -> str:
    if not isinstance(row, Mapping):
        raise InputError(
            f"data: row {number} is of type {type(row).__name__}. Make each a dict of its columns."
        )
    cells = as_cell(row)
    return json.dumps({k: _anchored(cell, k == image or _is_usual(k)) for k, cell in cells.items()}) + "\n"


@cache
def _is_usual(name: str) -> bool:
    return bool(image_column([name]))


def _anchored(cell: Any, is_image: bool) -> Any:
    """An image's relative path starts from the working folder, which the saved file is not in."""
    if isinstance(cell, dict):
        return {key: _anchored(one, is_image or cell.get("type") in PARTS) for key, one in cell.items()}
    if isinstance(cell, list):
        return [_anchored(one, is_image) for one in cell]
    is_file = is_image and looks_like_images(cell) and os.path.isfile(cell)  # noqa: PTH113 (for any text)
    return str(Path(cell).absolute()) if is_file else cell


def as_cell(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, np.float32):
        value = float(str(value))  # 0.1, and not 0.10000000149011612
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_cell(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_cell(item) for item in value]
    if isinstance(value, float) and math.isnan(value):  # an empty cell, and never the text "NaN"
        return None
    if isinstance(value, bytes):
        return spelt_bytes(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return spelt_bytes(image_bytes(value)) if _library(value) == "PIL" else str(value)
