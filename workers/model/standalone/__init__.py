"""Loads checkpoints and generates from them, with plain transformers and PEFT.

Training, the commands and registered MLflow models build on these modules, which import nothing else of this
project.
"""

from typing import Any

# How a model is prompted and loaded: generation.json, to which a caller may add base, revision and dtype.
Settings = dict[str, Any]

SETTINGS = "generation.json"
