"""Finds a row's images, and their places in its messages."""

import re
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.cells import as_json
from workers.data.readers.record import image_uri

SLOT = "\ufdd0"  # stands for an image in a message's text; Unicode keeps it for a program's own use
PARTS = ("image", "image_url", "input_image")
# In a record's text: a part with a type, Gemini's with a media type, or Bedrock's with a format.
HAS_PART = re.compile(
    rf'type\\?": ?\\?"({"|".join(PARTS)})\\?"|mime_?[tT]ype\\?": ?\\?"image/'
    r'|"image\\?":\s*\{\s*\\?"(format|source)\\?"'
)
_WRITTEN_SLOT = "<image>"  # as in LLaVA's and LLaMA-Factory's data
# Where data sets put such a mark, unlike a question about the HTML tag of the same name.
_MEDIA_MARK = re.compile(r"(?m)^<(audio|video)>(?=$|\w|<\1>)|^<image>|<image>$")
_KEYS = ("bytes", "image", "image_url", "source", "url", "path", "data", "base64")
_PROVIDER_KEYS = ("fileUri", "file_uri", "s3Location", "uri")
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s]{40,}")  # PNG, JPEG, GIF and WebP
_FILE = re.compile(r"(?is)data:(image/|;).*|.+\.(png|jpe?g|webp|gif|bmp|tiff?)([?#].*)?")
_URL = re.compile(r"(https?|s3|file)://\S+")
_ESCAPED_BYTES = re.compile("[\0\udc80-\udcff]")


def image_in(value: Any, what: str) -> str | None:
    """Returns the path or URI in a cell or a content part, if it has one."""
    while isinstance(value, dict):
        value = next((value[key] for key in _KEYS + _PROVIDER_KEYS if value.get(key)), None)
    if value is None:
        return None
    if not isinstance(value, str):
        raise BadRow("image", f"{what} is no path, URI or image", "Name an image file")
    if _ESCAPED_BYTES.search(value):
        return image_uri(value.encode(errors="surrogateescape"))
    return f"data:;base64,{value}" if _BASE64.fullmatch(value) else value.strip() or None


def images_in(cell: Any, what: str) -> list[str]:
    """Lists a cell's images. It has none, one or a list, which may be JSON text."""
    if isinstance(cell, str) and re.match(r'\s*\[\s*["\'{\]]', cell):
        cell = as_json(cell, what)
    listed = cell if isinstance(cell, list) else [cell]
    for item in listed:
        if isinstance(item, dict) and any(item.values()) and not item.keys() & set(_KEYS):
            raise BadRow("image", f"{what} has no path, url or bytes", "Name an image file")
    return [image for item in listed if (image := image_in(item, what))]


def looks_like_images(cell: Any, or_any_url: bool = True) -> bool:
    """Tells whether a cell names images. A column called "image" may hold a caption instead."""
    try:
        images = images_in(cell, "")
    except BadRow:
        return False
    return any(_FILE.fullmatch(item) or (or_any_url and _URL.fullmatch(item)) for item in images)


def place_images(messages: list[dict[str, Any]], listed: list[str], what: str) -> list[str]:
    """Leaves a `SLOT` in the messages for each image, and returns the images in that order.

    `listed` are from the column `what`, if there is one. They fill the parts that name no image, or else each
    written <image>, or else they open the user's first message.
    """
    named: list[str | None] = [image for message in messages for image in message.pop("images", [])]
    from_user = [message for message in messages if message["role"] == "user"]
    if listed and not named and from_user:
        written = sum(message["content"].count(_WRITTEN_SLOT) for message in from_user)
        for message in from_user:
            message["content"] = message["content"].replace(_WRITTEN_SLOT, SLOT)
        if not written:
            from_user[0]["content"] = SLOT * len(listed) + from_user[0]["content"]
        named = [None] * (written or len(listed))
    if listed == named:  # each is named twice
        listed = []
    if None in named and not what:
        fix = "Name a vision-language model, and the images' column in data.columns.image"
        raise BadRow("image", "a message has a place for an image, and no image is read", fix)
    if from_user and named.count(None) != len(listed):
        cause = f"the messages have a place for {named.count(None)} of the row's images, and {what} has"
        raise BadRow("image", f"{cause} {len(listed)}", "Make them agree")
    if named and sum(message["content"].count(SLOT) for message in messages) != len(named):
        raise BadRow("malformed", "a message has U+FDD0, which is not a character", "Remove it")
    remaining = iter(listed)
    return [image or next(remaining) for image in named]


def refuse_missing_media(messages: list[dict[str, Any]]) -> None:
    """Refuses a user's message that still marks the place of an image, audio or video."""
    for text in (message["content"] for message in messages if message["role"] == "user"):
        mark = _MEDIA_MARK.search(text) if "<" in text else None
        if mark and f"</{(kind := mark[0].strip('<>'))}>" not in text:
            fix = "Only text and images can be trained on, so remove the row"
            if kind == "image":
                fix = "Name a vision-language model, and the images' column in data.columns.image"
            raise BadRow("unsupported", f"a message has <{kind}>, and no {kind} is read for it", fix)


def in_parts(text: str, has_images: bool) -> list[dict[str, str]]:
    """Splits a message's content into the parts that a vision-language model's template takes."""
    pieces = re.split(f"({SLOT})", text) if has_images else [text]
    parts = [{"type": "image"} if item == SLOT else {"type": "text", "text": item} for item in pieces if item]
    return parts or [{"type": "text", "text": ""}]
