"""What run folders of earlier releases need in order to be read as today's."""

import re
from typing import Any

from orchestrator.filenames import CARD
from workers.storage import Folder


def published_winner(weights: Folder) -> dict[str, Any]:
    """Recovers the contents of .winner.json from the model card, for a run from before that file."""
    row = re.search(rb"\| Trial \| (\w+), (\d+) steps \|", weights.read(CARD))
    return {"trial": row[1].decode(), "steps": int(row[2])} if row else {}
