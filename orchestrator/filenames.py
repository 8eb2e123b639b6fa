"""The names of a run's folder and of the files that mark it."""

import re

IDENTITY = "run.json"
RESULT = "result.json"
SPEC = "spec.yaml"
WINNERS_SPEC = "winner.yaml"
LOG = "ray.log"
CARD = "README.md"
SETTINGS = "generation.json"
SETTINGS_FORMAT = 1


def is_folder_of(folder_name: str, name: str) -> bool:
    """Whether a folder is that of a run with this name, or of a later version such as name-2."""
    return bool(re.fullmatch(re.escape(name) + r"(-\d+)?", folder_name))
