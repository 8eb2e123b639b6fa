"""Bytes to text, for data, specs and templates alike."""

import codecs
import io
from collections.abc import Iterable

from workers.errors import InputError

UNDECODABLE = "\udcff"  # stands for bytes that the encoding has no character for, so that their line is known
MARK_ERRORS = "orchestrator.mark"
codecs.register_error(MARK_ERRORS, lambda error: (UNDECODABLE, error.end))

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def codec_name(name: str) -> str:
    """Returns Python's own name for an encoding, so that windows-1252 and cp1252 are one setting."""
    try:
        b"\xff".decode(name, MARK_ERRORS)  # which refuses codecs that are not for files, such as zlib
    except (LookupError, ValueError):
        raise ValueError("is not a known encoding. Name one such as cp1252, cp1250 or shift_jis") from None
    return codecs.lookup(name).name


def marked_encoding(start: bytes) -> str | None:
    """Returns the encoding that a byte-order mark declares."""
    return next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)


def has_utf8(chunks: Iterable[bytes]) -> bool:
    """Tells whether the first chunk beyond ASCII is mostly UTF-8, which another encoding would garble."""
    text = next((text for text in codecs.iterdecode(chunks, "utf-8", MARK_ERRORS) if not text.isascii()), "")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return bool(text) and 2 * text.count(UNDECODABLE) <= beyond_ascii


def undecodable(name: str, line: int, encoding: str, fix: str = "Save it as UTF-8") -> InputError:
    shown = encoding.removesuffix("-sig").replace("utf", "UTF")
    return InputError(f"{name} line {line} is not valid {shown}. {fix}.")


def whole_text(name: str, content: bytes) -> str:
    """Decodes a whole file, with each kind of line end as a newline."""
    encoding = marked_encoding(content) or "utf-8"
    text = io.TextIOWrapper(io.BytesIO(content), encoding, MARK_ERRORS).read()
    # UTF-16 without a mark can pass for UTF-8, but for its NULs.
    if faults := [text.index(character) for character in (UNDECODABLE, "\0") if character in text]:
        raise undecodable(name, text.count("\n", 0, min(faults)) + 1, encoding)
    return text
