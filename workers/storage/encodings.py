"""Bytes to text, for data, specs and templates alike."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator

from workers.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY = {
    b"PK\3\4": "a workbook or a zip archive",
    b"PAR1\x15": "Parquet",
    b"\xd0\xcf\x11\xe0": "an .xls workbook",
}
_WESTERN = "cp1252"
_SHARP_S_AND_MARK = re.compile("[\u07c0-\u07ff]")  # what UTF-8 makes of the end of „Gruß“
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{5}|(?:[\x81-\x83].){4}")  # Cyrillic, Greek, Chinese…; Shift JIS


def decoded(name: str, data: Iterable[bytes], note: Callable[[str], None] = lambda _: None) -> Iterator[str]:
    """Decodes a stream. Its first chunk that is not ASCII decides the encoding, so it is read only once.

    Stray bytes in UTF-8 get through as surrogates, to be reported with their row.
    """
    encoding, decoder = None, codecs.getincrementaldecoder("ascii")()
    try:
        for number, chunk in enumerate(data):
            found = None if number else _declared(name, chunk)
            if not found and encoding in (None, _WESTERN) and not chunk.isascii():
                found = _western_or_utf8(name, chunk, encoding)
            if found and not encoding:
                encoding, decoder = found, codecs.getincrementaldecoder(found)("surrogateescape")
                if found == _WESTERN:
                    note("is not UTF-8, so it is read as Windows-1252")
            yield decoder.decode(chunk)
        yield decoder.decode(b"", final=True)
    except UnicodeError:
        raise InputError(f"{name} is not valid {encoding}, or is cut short. Save it as UTF-8.") from None


def whole_text(name: str, content: bytes) -> str:
    """Decodes a whole file, with each kind of line end as a newline."""
    text = re.sub(r"\r\n?", "\n", "".join(decoded(name, [content])))
    if stray := re.search("[\udc80-\udcff]", text):
        line = text.count("\n", 0, stray.start()) + 1
        raise InputError(f"{name} line {line} is not valid UTF-8. Save the file as UTF-8.")
    return text


def _declared(name: str, start: bytes) -> str | None:
    if marked := [encoding for mark, encoding in _MARKS.items() if start.startswith(mark)]:
        return marked[0]
    if wide := re.match(rb"([^\0]\0){2}|(\0[^\0]){2}", start):
        return "utf-16-le" if wide[1] else "utf-16-be"
    if kinds := [kind for magic, kind in _BINARY.items() if start.startswith(magic)]:
        raise InputError(f"{name} is {kinds[0]}, not text. Give it its own ending, or export it as CSV.")
    if b"\0" in start[:4]:
        raise InputError(f"{name} is not text. Save it as UTF-8.")
    return None


def _western_or_utf8(name: str, chunk: bytes, so_far: str | None) -> str:
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(chunk)
    stray = len(text) - len(text.encode(errors="ignore").decode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - stray - len(_SHARP_S_AND_MARK.findall(text))
    if so_far and valid > stray:
        raise InputError(f"{name} is partly Windows-1252 and partly UTF-8. Save all of it as UTF-8.")
    if stray > valid and _NOT_WESTERN.search(chunk):
        raise InputError(f"{name} is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    # Now and then, two Western characters happen to be a valid one of UTF-8.
    return so_far or (_WESTERN if stray > 20 * valid else "utf-8")
