"""Which images a row has, and where in its messages they go."""

import re
from typing import Any

from workers.data.cells import as_json
from workers.data.example import BadRow
from workers.data.readers.record import image_uri

SLOT = "\ufdd0"  # stands for an image in a message's text; Unicode keeps it for a program's own use
PARTS = ("image", "image_url", "input_image")
HAS_PART = re.compile(rf'type\\?": ?\\?"({"|".join(PARTS)})\\?"')  # in a record's text
_WRITTEN_SLOT = "<image>"  # as in LLaVA's and LLaMA-Factory's data
_KEYS = ("bytes", "image", "image_url", "url", "path")
_ESCAPED_BYTES = re.compile("[\0\udc80-\udcff]")


def image_in(value: Any, what: str) -> str | None:
    """The path or URI in a cell or a content part. None if it has none."""
    while isinstance(value, dict):
        value = next((value[key] for key in _KEYS if value.get(key)), None)
    if value is None:
        return None
    if not isinstance(value, str):
        raise BadRow("image", f"{what} is no path, URI or image", "Name an image file")
    if _ESCAPED_BYTES.search(value):
        return image_uri(value.encode(errors="surrogateescape"))
    return value.strip() or None


def images_in(cell: Any, what: str) -> list[str]:
    """A cell has none, one or a list, which may be JSON text."""
    if isinstance(cell, str) and re.match(r'\s*\[\s*["\'{\]]', cell):
        cell = as_json(cell, what)
    return [image for one in (cell if isinstance(cell, list) else [cell]) if (image := image_in(one, what))]


def place_images(messages: list[dict[str, Any]], listed: list[str], what: str) -> list[str]:
    """Leaves a `SLOT` in the messages for each image, and returns the images in that order.

    `listed` are the image column's. They fill the parts that name no image, or else each written <image>,
    or else they open the user's first message.
    """
    named: list[str | None] = [image for message in messages for image in message.pop("images", [])]
    asking = [message for message in messages if message["role"] == "user"]
    if listed and not named and asking:
        written = sum(message["content"].count(_WRITTEN_SLOT) for message in asking)
        for message in asking:
            message["content"] = message["content"].replace(_WRITTEN_SLOT, SLOT)
        asking[0]["content"] = SLOT * (0 if written else len(listed)) + asking[0]["content"]
        named = [None] * (written or len(listed))
    if asking and named.count(None) != len(listed):
        cause = f"the messages have a place for {named.count(None)} of the row's images, and {what} has"
        raise BadRow("image", f"{cause} {len(listed)}", "Make them agree")
    if named and sum(message["content"].count(SLOT) for message in messages) != len(named):
        raise BadRow("malformed", "a message has U+FDD0, which is not a character", "Remove it")
    remaining = iter(listed)
    return [image or next(remaining) for image in named]


def in_parts(text: str, has_images: bool) -> list[dict[str, str]]:
    """A message's content, as a vision-language model's template takes it."""
    pieces = re.split(f"({SLOT})", text) if has_images else [text]
    parts = [{"type": "image"} if one == SLOT else {"type": "text", "text": one} for one in pieces if one]
    return parts or [{"type": "text", "text": ""}]
