"""What run folders of earlier releases need in order to be read as today's."""

import re
from typing import Any

from orchestrator.filenames import CARD
from orchestrator.specs.search_space import default_space
from workers.spec import has_random_weights, lookup
from workers.storage import Folder

# Format 1 did not store which keys a spec left out, so a key that has its default of that time counts as one.
# A default that changes needs a row here, as long as format 1 had the key.
_FORMAT_1_DEFAULTS = {
    "data.eval_fraction": 0.05,
    "train.epochs": 1,
    "train.schedule": "cosine",
    "train.eval_every": None,
    "sweep.search": "tpe",
    "sweep.scheduler": "asha",
}


def run_file(content: dict[str, Any]) -> dict[str, Any]:
    """Brings the contents of run.json up to the present format."""
    if content["format"] > 1:
        return content
    spec = content["spec"]
    lr = 1e-3 if has_random_weights(spec) else 2e-4
    if spec["task"] in ("dpo", "grpo") and not has_random_weights(spec):
        lr = 2e-5 if spec["lora"] else 2e-6
    usual = _FORMAT_1_DEFAULTS | {"train.lr": lr}
    if spec["sweep"]:
        usual["sweep.space"] = default_space(spec)
    return content | {
        "defaults": {key: value for key, value in usual.items() if lookup(spec, key) == [value]}
    }


def published_winner(weights: Folder) -> dict[str, Any]:
    """Recovers the contents of .winner.json from the model card, for a run from before that file."""
    row = re.search(rb"\| Trial \| (\w+), (\d+) steps \|", weights.read(CARD))
    return {"trial": row[1].decode(), "steps": int(row[2])} if row else {}
