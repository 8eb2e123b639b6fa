"""Plain text: a row for each paragraph, or for each line where no blank line parts them."""

import json
import re
from collections.abc import Iterator
from itertools import chain

from workers.data.readers.record import ReaderOptions, Record
from workers.data.readers.text import TextFile

_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")


def read_paragraphs(text: TextFile, options: ReaderOptions) -> Iterator[Record]:
    by_paragraph = bool(_BLANK_LINE.search(re.sub(r"\r\n?", "\n", text.start).strip()))
    options.note(f"is read as a row for each {'paragraph' if by_paragraph else 'line'}")
    pending: list[str] = []
    for number, line in enumerate(chain(text.lines(), [""]), 1):
        if line.strip():
            pending.append(line.rstrip("\r\n"))
        if pending and not (by_paragraph and line.strip()):
            yield Record(f"line {text.line}", json.dumps({"text": "\n".join(pending)}))
            pending = []
            text.end_row()
        if not pending:
            text.line = number + 1
