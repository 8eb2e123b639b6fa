"""Reads the arguments of a call that a template writes as keys and values, as in XML or in Python."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_KEY = r"[\w.$@\-]+(?: [\w.\-]+)*"


@dataclass(frozen=True)
class Pairs:
    """The template's own texts."""

    first: str  # before the first key
    assign: str  # between a key and its value
    assign_text: str  # the same where the value is a string
    quote: str  # that closes a string
    between: str  # a value and the next key
    last: str  # after the last value
    escapes: bool  # whether a string is a literal of JSON or Python

    def read(
        self, text: str, start: int, ends: list[re.Pattern[str]], schema: Any
    ) -> tuple[dict[str, Any], int]:
        """Returns the arguments at `start`, and the place after them, where one of `ends` matches."""
        key = rf"({_KEY})({re.escape(self.assign_text)}|{re.escape(self.assign)})"
        following = re.compile(re.escape(self.between) + key)
        closing = f"{re.escape(self.last)}(?:{'|'.join(end.pattern for end in ends)})"
        arguments, found = {}, re.compile(re.escape(self.first) + key).match(text, start)
        if not found:
            return {}, start
        while found:
            is_marked = self.assign != self.assign_text
            is_text = found[2] == self.assign_text if is_marked else _takes_text(schema, found[1])
            quote = self.quote if is_text else ""
            stops = re.compile(f"(?={re.escape(quote)}(?:{following.pattern}|{closing}))")
            written = (text[found.end() : stop.start()] for stop in stops.finditer(text, found.end()))
            for candidate in written:  # since a value may hold what looks like its end
                with suppress(ValueError):
                    arguments[found[1]] = self._value(candidate, is_text, may_be_text=not is_marked)
                    break
            else:
                raise ValueError(f"{found[1]} has no value")
            start = found.end() + len(candidate) + len(quote)
            found = following.match(text, start)
        return arguments, start + len(self.last)

    def _value(self, written: str, is_text: bool, may_be_text: bool) -> Any:
        if is_text:
            return _literal(self.quote + written + self.quote) if self.escapes else written
        with suppress(ValueError):
            return _literal(written)
        if may_be_text:
            return written
        # As Gemma writes an object: keys have no quotes, and strings have the template's.
        pieces = written.split(self.quote) if self.quote else [written]
        pieces[::2] = [re.sub(rf"({_KEY})\s*:", r'"\1":', piece) for piece in pieces[::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        return _literal("".join(pieces))


def _takes_text(schema: Any, key: str) -> bool:
    """Only the tool's schema tells the string 12 from the number, where a template quotes neither."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    own = properties.get(key) if isinstance(properties, dict) else None
    forms = [own, *own.get("anyOf", [])] if isinstance(own, dict) else []
    kinds = [form.get("type") for form in forms if isinstance(form, dict)]
    return any(kind == "string" or (isinstance(kind, list) and "string" in kind) for kind in kinds)


def _literal(written: str) -> Any:
    with suppress(ValueError):
        return json.loads(written, strict=False)
    try:
        return ast.literal_eval(written.strip())
    except (SyntaxError, TypeError, MemoryError):
        raise ValueError("no literal") from None
