"""Converts what a Python caller gives to what a row read from a file would hold."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from workers.data.images.decode import image_bytes
from workers.data.readers.record import bytes_as_text


def as_cell(value: Any) -> Any:
    """Converts a value to what JSON can hold."""
    if isinstance(value, np.float32):
        value = float(str(value))  # 0.1, and not 0.10000000149011612
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_cell(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_cell(item) for item in value]
    if isinstance(value, float) and math.isnan(value):  # an empty cell, and never the text "NaN"
        return None
    if isinstance(value, bytes):
        return bytes_as_text(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return bytes_as_text(image_bytes(value)) if isinstance(value, Image.Image) else str(value)
