"""Says what a file is when its first bytes show that its name is wrong."""

import re

from workers.errors import InputError
from workers.storage.encodings import marked_encoding

START_BYTES = 1024
PARQUET, WORKBOOK = "Parquet", "a workbook or a zip archive"

_DOWNLOAD = "Download the file itself, from its raw address and with any login that it needs"
_RENAME = "Give it its own ending, or export it as CSV"
_SIGNATURES = (
    (r"version https://git-lfs\.", "a Git LFS pointer", "Fetch the file itself, with: git lfs pull"),
    (r"/annex/objects/", "a git-annex pointer", "Fetch the file itself, with: git annex get"),
    (r"(?i)(\s|<\?xml[^>]*>|<!--[^>]*>)*<(!doctype html|html|head)[\s>]", "an HTML page", _DOWNLOAD),
    (r"(<\?xml[^>]*>\s*)?<Error><Code>|404: Not Found\s*\Z|Entry not found\Z", "a server's error", _DOWNLOAD),
    (r"PK\x03\x04", WORKBOOK, _RENAME),
    (r"PAR1\x15", PARQUET, _RENAME),
    (r"\xd0\xcf\x11\xe0", "an .xls workbook, or one with a password", "Save it as .xlsx, with no password"),
    (r"ARROW1\x00|\xff\xff\xff\xff", "an Arrow file", "Export it as Parquet"),
    (r"(?s).{257}ustar *\x00", "a tar archive", "Unpack it"),
    (r"SQLite format 3\x00", "an SQLite database", "Export it as CSV"),
    (r"%PDF-\d|\{\\rtf1", "a PDF or RTF document", "Save it as plain text"),
)


def check_signature(path: str, start: bytes, expected: str = "text") -> None:
    """Refuses a file that starts as something other than `expected` does."""
    text = start[:START_BYTES].decode(marked_encoding(start) or "latin-1", "ignore")
    for pattern, kind, fix in _SIGNATURES:
        if kind != expected and re.match(pattern, text):
            raise InputError(f"{path} is {kind}. {fix}.")
