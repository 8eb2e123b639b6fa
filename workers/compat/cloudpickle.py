"""Pickles with cloudpickle, so that loading makes new classes."""

import io
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle gives each class an id, and loading replaces the methods of the live class that has it."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not (isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2):
            return reduced
        make, (*definition, _class_id, extra), *state = reduced
        return make, (*definition, None, extra), *state


def dumps(value: Any) -> bytes:
    _Pickler(content := io.BytesIO()).dump(value)
    return content.getvalue()
