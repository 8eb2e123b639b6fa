"""The most that an input may be. Each is far above real use, and docs/data.md lists them."""

from typing import Any

ROW_CHARACTERS = 2**24  # decompressed; in a file of lines, with any blank ones before the row
WORKBOOK_TEXT_BYTES = 2**30  # a workbook's distinct texts, which are all in memory at once
IMAGE_BYTES = 2**26
IMAGE_PIXELS = 80_000_000
DEPTH = 100  # of lists and objects, in a row or a spec
SPEC_BYTES = 2**20
SPEC_VALUES = 100_000  # with each alias counted as what it stands for
TRIALS = 100_000
LABELS = 10_000  # of a classifier, which scores each for every row


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEPTH):
        nested = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return any(isinstance(item, dict | list) for item in level)
