"""The keys of Axolotl, LLaMA-Factory, TRL, PEFT and Ray Tune, with what each is here.

A spec's errors, `init --from` and the tables in docs/switching.md all come from this.
"""

from fnmatch import fnmatchcase
from functools import cache

from orchestrator.specs.peers.carried import CARRIED
from orchestrator.specs.peers.not_needed import NOT_NEEDED
from orchestrator.specs.peers.option import Option
from orchestrator.specs.peers.unsupported import UNSUPPORTED


def names_of(option: Option) -> list[str]:
    return list(dict.fromkeys(name.partition("=")[0] for name in option.names.split()))


@cache
def options_by_name() -> dict[str, list[Option]]:
    found: dict[str, list[Option]] = {}
    for option in (*CARRIED, *UNSUPPORTED, *NOT_NEEDED):
        for name in names_of(option):
            found.setdefault(name, []).append(option)
    return found


def options_for(name: str) -> list[Option]:
    """The rows that have this name, or else a pattern for it."""
    table = options_by_name()
    return table.get(name) or [
        row for pattern in table if fnmatchcase(name, pattern) for row in table[pattern]
    ]
