"""Finds out whether a job reads images, and which."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from orchestrator.specs import load_spec
from workers.data.columns import image_column
from workers.data.example import BadRow
from workers.data.image_cells import HAS_PART
from workers.data.images import ImageRef
from workers.data.sources import Source, find_sources
from workers.data.task_shapes import conversations
from workers.errors import InputError
from workers.spec import Spec

_ROWS_TO_TRY = 1000


def with_sources(spec: Spec) -> tuple[Spec, list[Source]]:
    """The spec, with a `vision` section if it reads images, and its data files."""
    return with_images(spec, find_sources(spec.data, spec.task))


def with_images(spec: Spec, sources: list[Source]) -> tuple[Spec, list[Source]]:
    """A column that is only called "image" is none of a text model's business."""
    is_asked = spec.vision or any(source.columns.image for source in sources)
    if not (is_asked or (shows_images(sources) and _sees_images(spec))):
        return spec, sources
    return spec if spec.vision else load_spec(spec, {"vision": {}}), list(map(_with_column, sources))


def shows_images(sources: list[Source]) -> bool:
    return any(_with_column(source).columns.image or _has_parts(source) for source in sources)


def _sees_images(spec: Spec) -> bool:
    from workers.model.processors import sees_images

    return sees_images(spec.model)


def _with_column(source: Source) -> Source:
    name = image_column(list(source.unused))
    if not name or source.asked.columns or source.is_plain_text:
        return source
    unused = tuple(one for one in source.unused if one != name)
    return replace(source, columns=source.columns.model_copy(update={"image": name}), unused=unused)


def _has_parts(source: Source) -> bool:
    with suppress(InputError):  # which is reported when the rows are read
        holds_chats = source.columns.messages or source.columns.tools
        records = islice(source.records(), _ROWS_TO_TRY) if holds_chats else []
        return any(HAS_PART.search(record.text) for record in records)
    return False


def refuse_unreached_parts(spec: Spec) -> None:
    """For a job whose training rows have no image."""
    if idle := [part for part in ("encoder", "connector") if spec.modes[part] != "frozen"]:
        raise InputError(
            f"vision: the {idle[0]} is to be trained, but no row of data.train has an image. "
            "Name their column in data.columns.image."
        )


def named_images(spec: Spec, source: Source) -> Iterator[tuple[str, ImageRef]]:
    """Each with its row's place. A row that cannot be used has none."""
    for record in source.records() if not source.is_plain_text else []:
        try:
            sides = conversations(record.parse(), source.columns, source.formats, spec.data.system, spec.task)
        except BadRow:
            continue
        for written in dict.fromkeys(image for side in sides for image in side.images):
            yield record.place, ImageRef(written, source.folder)


def images_digest(spec: Spec, sources: list[Source]) -> str | None:
    """Of their contents, read one at a time. None if no row has any."""
    found, count = hashlib.sha256(), 0
    for source in sources:
        for _, image in named_images(spec, source):
            count += 1
            try:
                found.update(image.fetch().name.encode())
            except BadRow:  # which is reported with its row
                found.update(b"none")
    return found.hexdigest() if count else None
