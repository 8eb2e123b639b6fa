"""Tells whether rows look like texts with labels, so that `init` and the page can propose the task."""

from collections import Counter
from contextlib import suppress
from itertools import chain, islice

from workers.data.example import BadRow
from workers.data.formats.column_names import first_match
from workers.data.formats.conversations import read_supervised
from workers.data.formats.messages import Message
from workers.data.formats.turns import REASONING
from workers.data.sources import Source
from workers.tasks.classify import LABEL_NAMES

_ROWS = 20_000  # many, since such files are often sorted by label
_LEAST_ROWS, _MOST_LABELS = 6, 1000
_LONE_SHARE = 0.2  # of rows with an answer of their own, which estimates how often a new one would be needed
_CHARACTERS, _WORDS = 64, 6  # in a label
_NUMBERED_LABELS = 12  # more are likely the results of a calculation, unless the column is named for labels


def count_labels(sources: list[Source]) -> int:
    """Returns how many labels the first rows have, or 0 if their answers do not look like labels."""
    if any(source.is_plain_text or source.columns.label or source.columns.reasoning for source in sources):
        return 0
    answers: Counter[str] = Counter()
    records = chain.from_iterable(((source, record) for record in source.records()) for source in sources)
    for source, record in islice(records, _ROWS):
        with suppress(BadRow):
            own = source.for_row(row := record.parse())
            (chat,) = read_supervised(row, own.columns, own.formats, None)
            if isinstance(chat, str) or len(chat.replies) > 1 or not _is_label(chat.messages[-1]):
                return 0
            answers[chat.messages[-1]["content"].strip()] += 1
    rows, lone = answers.total(), sum(count == 1 for count in answers.values())
    is_named = first_match([sources[0].columns.completion or ""], *LABEL_NAMES)
    are_numbers = not (is_named or any(character.isalpha() for answer in answers for character in answer))
    most = min(rows / 2, _NUMBERED_LABELS if are_numbers else _MOST_LABELS)
    return (
        len(answers)
        if rows >= _LEAST_ROWS and 2 <= len(answers) <= most and lone <= _LONE_SHARE * rows
        else 0
    )


def _is_label(reply: Message) -> bool:
    text = reply["content"].strip()
    is_short = len(text) <= _CHARACTERS and 0 < len(text.split()) <= _WORDS
    return (
        is_short and "\n" not in text and text[0] not in "{[" and not reply.keys() & {"tool_calls", REASONING}
    )
