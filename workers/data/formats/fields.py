"""Takes apart the objects in a chat log, so that a field which nothing has read is noticed."""

from functools import lru_cache
from typing import Any

from workers.data.example import BadRow

Fields = dict[str, Any]  # an object's fields that are still to be read


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """Returns one spelling for tool_use, toolUse and tool-use."""
    return name.strip().lower().replace("_", "").replace("-", "")


# What APIs and LangChain record about a message. None of it was shown to the model or written by it.
_BOOKKEEPING = """
    id type index status object model created_at lc example artifact caller content_type phase
    usage usage_metadata response_metadata metrics stop_reason stop_sequence finish_reason
    logprobs avg_logprobs safety_ratings content_filter_results annotations citations citation_metadata
    cache_control cache_point signature thought_signature parsed parsed_arguments
"""
_IGNORED = frozenset(map(folded, _BOOKKEEPING.split()))


def has_content(value: Any) -> bool:
    return value not in (None, "", [], {})


def fields_of(value: Any) -> Fields:
    """Returns a copy without the nulls that SDKs and Arrow write. Anything but an object has no fields."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}


def take(fields: Fields, *names: str) -> Any:
    """Removes and returns the first of these fields that has content, however its name is spelt."""
    if not fields:
        return None
    keys = {folded(key): key for key, value in fields.items() if has_content(value)}
    return next((fields.pop(keys[name]) for name in map(folded, names) if name in keys), None)


def unread(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if has_content(value) and folded(key) not in _IGNORED}


def refuse_unread(fields: Fields, what: str) -> None:
    if key := next(iter(unread(fields)), None):
        raise BadRow("unsupported", f'{what} has "{key}", which cannot be read', "Rename or remove it")
