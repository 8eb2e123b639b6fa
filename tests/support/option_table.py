"""The tables of docs/switching.md, written from the table that the code reads."""

from orchestrator.specs.peers import CARRIED, NOT_NEEDED, UNSUPPORTED, names_of

START = "## Their keys and ours\n"


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines) + "\n"


def option_tables():
    carried = [
        [f"`{row.ours}`" + (f". {row.note}." if row.note else "")]
        + [_code(names.split()) for names in (row.axolotl, row.llama_factory, row.trl, row.others)]
        for row in CARRIED
    ]
    not_needed = [
        [_code(names_of(row)) + (f" (in {row.only})" if row.only else ""), row.note, _code(row.ours.split())]
        for row in NOT_NEEDED
    ]
    unsupported = [[_code(names_of(row)), row.note] for row in UNSUPPORTED]
    return "\n".join(
        [
            START,
            "`datasets.` and `dataset_info.` mark the keys of one data set, and `*` stands for any text.\n",
            _table(["Here", "Axolotl", "LLaMA-Factory", "TRL", "Ray Tune, PEFT and others"], carried),
            "### Not needed\n",
            _table(["Keys", "Why", "See"], not_needed),
            "### Unsupported\n",
            "These stop an import, unless they are off or ask for what is done here anyway.\n",
            _table(["Keys", "Why"], unsupported),
        ]
    )
