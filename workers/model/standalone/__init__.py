"""Loads checkpoints and generates from them, with plain transformers and PEFT.

Training and the commands build on these modules. A copy of this package is also the code of each registered
MLflow model, under another name, so its imports are relative and it imports nothing else of this project.
"""

from typing import Any

# How a model is prompted and loaded: generation.json, to which a caller may add base, revision and dtype.
Settings = dict[str, Any]

SETTINGS = "generation.json"
