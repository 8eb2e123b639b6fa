"""The command that frees disk."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Abort, Argument, Option, confirm

from orchestrator.cli.common import Json, exit_codes
from orchestrator.driver.cleaning import Cleanup, Removable
from orchestrator.run_folder.folder import folder_at
from orchestrator.specs import default_output
from orchestrator.text import printable, size


def clean_command(
    place: Annotated[str | None, Argument(metavar="[RUN]", help="A run, or a folder of runs.")] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Remove them without asking.")] = False,
    as_json: Json = False,
) -> None:
    """List the caches and checkpoints that no run needs, and remove them on confirmation."""
    words = sys.stderr if as_json else sys.stdout
    with exit_codes():
        cleanup = Cleanup.of(place) if place else Cleanup.of_output(folder_at(default_output()))
        for run in cleanup.live_runs():
            print(printable(f"{run.name} is running, so its files and all prepared data stay."), file=words)
        found = cleanup.removable()
        for item in found:
            print(printable(f"{size(item.bytes):>9}  {item.kind:<18}  {item.path}"), file=words)
        removed = cleanup.remove(found) if found and (yes or _is_confirmed(found)) else []
    if removed:
        print(f"Freed {_total(removed)}.", file=words)
    else:
        print("Nothing was removed." if found else "There is nothing to remove.", file=words)
    if as_json:
        print(json.dumps([asdict(item) | {"removed": item in removed} for item in found], indent=2))


def _total(items: list[Removable]) -> str:
    return size(sum(item.bytes for item in items))


def _is_confirmed(found: list[Removable]) -> bool:
    sys.stdout.flush()
    try:
        return confirm(f"Remove these {_total(found)}?", err=True)
    except Abort:
        print("\nTo remove them without being asked, add --yes.", file=sys.stderr)
        return False
