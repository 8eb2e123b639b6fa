"""The file beside a model's weights that says how it is prompted and loaded."""

from typing import Any

# The keys of that file, to which a caller may add base, revision and dtype.
Settings = dict[str, Any]

SETTINGS = "generation.json"
