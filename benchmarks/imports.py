"""Imports every YAML file in a folder of another tool's examples, and counts what comes of them.

python -m benchmarks.imports axolotl/examples [--online] [--examples-per-sequence 4] [--output FOLDER]
"""

import argparse
import os
import re
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import orchestrator as orc

_UNREADABLE = "Import it where that can be read"


def outcome(config: Path, output: Path, examples_per_sequence: float | None = None) -> tuple[str, list[str]]:
    """Returns what became of a config, and the keys that a refusal names. A written spec must load."""
    try:
        spec = orc.import_spec(config, output, examples_per_sequence=examples_per_sequence).path
    except orc.InputError as error:
        lines = str(error).splitlines()
        if examples_per_sequence and "packs no examples" in lines[0]:
            return outcome(config, output)
        if "no training config" in lines[0]:
            return "not a training config", []
        output.with_suffix(".txt").write_text(f"{config}\n{error}\n", "utf-8")
        lines = [line for line in lines if not line.startswith("Nothing was written")]
        keys = [re.sub(r"\.\d+\.", ".", line.split(": ", 1)[-1].split()[0]) for line in lines]
        is_unreadable = all(_UNREADABLE in line for line in lines)
        return "refused, for want of its model or data" if is_unreadable else "refused", sorted(set(keys))
    orc.load_spec(spec)
    return "imported", []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--online", action="store_true", help="download the tokenizers and data sets")
    parser.add_argument("--examples-per-sequence", type=float, help="for the configs that pack")
    parser.add_argument("--output", type=Path, help="a new folder, to keep the specs and the refusals")
    options = parser.parse_args()
    if not options.online:
        os.environ["HF_HUB_OFFLINE"] = "1"
    outcomes: Counter[str] = Counter()
    refused: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.output or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for number, config in enumerate(sorted(options.folder.rglob("*.y*ml"))):
            try:
                kind, keys = outcome(
                    config, folder / f"{number}-{config.stem}.yaml", options.examples_per_sequence
                )
            except Exception:
                kind, keys = "crashed", []
                print(config, traceback.format_exc())
            outcomes[kind] += 1
            refused.update(keys)
    for kind, count in ({"imported": 0, "refused": 0, "crashed": 0} | outcomes).items():
        print(f"{count:4} {kind}")
    print("Refused most often:", ", ".join(f"{key} ({count})" for key, count in refused.most_common(15)))
    raise SystemExit(bool(outcomes["crashed"]))


if __name__ == "__main__":
    main()
