"""The three kinds of row in the table of other tools' keys.

Names are separated by spaces, and `*` stands for any text. A key inside a section has that section's name in
front, as in `datasets.split`. The keys of an entry in dataset_info.json have `dataset_info`.
"""

from dataclasses import dataclass

AXOLOTL, LLAMA_FACTORY, TRL = "Axolotl", "LLaMA-Factory", "TRL"


@dataclass(frozen=True)
class Carried:
    """Keys that have a counterpart here."""

    ours: str
    axolotl: str = ""
    llama_factory: str = ""
    trl: str = ""
    others: str = ""  # of Ray Tune, PEFT or an earlier release, which only a spec's errors look up
    note: str = ""

    @property
    def names(self) -> str:
        return f"{self.axolotl} {self.llama_factory} {self.trl} {self.others}"


@dataclass(frozen=True)
class NotNeeded:
    """Keys that do not change what is learned."""

    names: str
    note: str  # why
    ours: str = ""  # the key with the same purpose, if there is one
    only: str = ""  # the one tool in which these names mean this


@dataclass(frozen=True)
class Unsupported:
    """Keys that change what is learned, unless they are off.

    Off is false, 0 or empty, or else the values that follow the name, as in `top_p=1` or `scale=group|true`.
    """

    names: str
    what: str
    instead: str = ""

    @property
    def note(self) -> str:
        return f"There is no {self.what} here" + (f". {self.instead}" if self.instead else "")


Option = Carried | NotNeeded | Unsupported
