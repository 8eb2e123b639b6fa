"""Finds out whether a job reads images, and which."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from orchestrator.dataprep.rows import read_within_limit
from orchestrator.specs import load_spec
from workers.data.example import BadRow
from workers.data.formats.column_names import image_column, usual_image_column
from workers.data.formats.image_cells import HAS_PART, looks_like_images
from workers.data.images.decode import ImageRef, Unreachable
from workers.data.readers import Record
from workers.data.sources import Source
from workers.errors import InputError
from workers.spec import Spec

_ROWS_TO_TRY = 1000


def with_images(spec: Spec, sources: list[Source]) -> tuple[Spec, list[Source]]:
    """Turns images on if the spec asks for them, or if the rows have some and the model takes them."""
    is_requested = spec.vision or any(source.columns.image for source in sources)
    if not (is_requested or (have_images(sources) and takes_images(spec))):
        return spec, sources
    found = []
    for source in sources:
        if not (source.config.lists_columns or source.is_plain_text or image_column(list(source.unused))):
            refuse_unnamed_images(source.path, next(first_rows(source), {}), source.unused)
        if not (source.columns.image or source.is_plain_text or image_column([*source.config.ignored])):
            unused = tuple(name for name in source.unused if not image_column([name]))
            source = replace(source, finds_images=True, unused=unused)
        found.append(source)
    return (spec if spec.vision else load_spec(spec, {"vision": {}})), found


def have_images(sources: list[Source]) -> bool:
    return any(map(_has_images, sources))


def takes_images(spec: Spec) -> bool:
    from workers.model.vision.processors import supports_images

    return supports_images(spec.model)


def refuse_unnamed_images(place: str, row: dict[str, Any], unused: Iterable[str]) -> None:
    """Refuses a row whose images are in an unused column, under a name that is not recognised."""
    if not HAS_PART.search(json.dumps(row, default=str)):
        for name in (name for name in unused if looks_like_images(row.get(name), or_any_url=False)):
            fix = "Name it in data.columns.image, or list it in data.ignore_columns"
            raise InputError(f'{place}: column "{name}" seems to hold images, and would be left out. {fix}.')


def _has_images(source: Source) -> bool:
    """Looks for an image column, and for image parts. If the spec lists its columns, no other counts."""
    has_column = bool(source.columns.image)
    if not (source.config.lists_columns or source.is_plain_text) and image_column(list(source.unused)):
        has_column = any(usual_image_column(row) in source.unused for row in first_rows(source))
    records = _first_records(source) if source.columns.messages or source.columns.tools else ()
    return has_column or any(HAS_PART.search(record.text) for record in records)


def _first_records(source: Source) -> Iterator[Record]:
    with suppress(InputError):  # which is reported when the rows are read
        yield from islice(source.records(), _ROWS_TO_TRY)


def first_rows(source: Source) -> Iterator[dict[str, Any]]:
    for record in _first_records(source):
        with suppress(BadRow):
            yield record.parse()


def refuse_unreached_parts(spec: Spec) -> None:
    """Refuses to train the vision encoder or connector. Call it if no training row has an image."""
    if idle := [part for part in ("encoder", "connector") if spec.modes[part] != "frozen"]:
        cause = f"the {idle[0]} is to be trained, but no row of data.train has an image"
        raise InputError(f"vision: {cause}. Name their column in data.columns.image.")


def named_images(
    spec: Spec, source: Source, records: Iterable[Record] | None = None
) -> Iterator[tuple[str, ImageRef]]:
    """Yields each image that the rows name, with its row's place. A row that cannot be used has none."""
    if source.is_plain_text:
        return
    for record in source.records() if records is None else records:
        try:
            row = record.parse()
            columns = source.for_row(row).columns
            contents = spec.dataset_type.read_row(row, columns, source.formats, spec.data.system)
        except BadRow:
            continue
        chats = [content for content in contents if not isinstance(content, str)]
        for written in dict.fromkeys(image for chat in chats for image in chat.images):
            yield record.place, ImageRef(written, source.folder)


def images_digest(spec: Spec, sources: list[Source]) -> str | None:
    """Hashes the images of the rows in use, one at a time. Returns None if there are none."""
    found, count = hashlib.sha256(), 0
    for keyed in read_within_limit(spec.data, sources)[0]:
        source = sources[keyed.source]
        for place, image in named_images(spec, source, [keyed.record]):
            count += 1
            try:
                found.update(image.fetch().name.encode())
            except BadRow:  # which is reported with its row
                found.update(b"none")
            except Unreachable as outage:
                raise InputError(f"{source.path} {place}: {outage}") from None
    return found.hexdigest() if count else None
