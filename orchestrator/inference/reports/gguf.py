"""What a GGUF export holds, and how it answers beside the trained model."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from orchestrator.inference.reports.base import (
    Interval,
    Rows,
    aligned,
    describe_rows,
    format_interval,
    has_span,
    left_out_lines,
)
from orchestrator.reporting.console import short_path
from orchestrator.reporting.formatting import score_label
from orchestrator.text import counted

MODELFILE, GRAMMAR = "Modelfile", "labels.gbnf"
_CHANGES_SHOWN, _CHARACTERS_SHOWN = 3, 100


@dataclass(frozen=True)
class GgufScore:
    """`change` is exported minus trained, row by row."""

    trained: Interval
    exported: Interval
    change: Interval


@dataclass(frozen=True)
class ChangedAnswer:
    prompt: str
    trained: str
    exported: str


@dataclass(frozen=True)
class Answers:
    unchanged: float  # the share that are the trained model's, character for character
    scores: dict[str, GgufScore]
    changed: list[ChangedAnswer]


@dataclass(frozen=True)
class GgufCheck:
    data: Rows
    same_prompts: int  # for which llama.cpp's template and tokenizer gave training's tokens
    answers: Answers
    with_grammar: Answers | None  # of a classifier that can write only its labels

    def table(self, type_: str) -> list[list[str]]:
        columns = {type_: self.answers} | (
            {"with the grammar": self.with_grammar} if self.with_grammar else {}
        )
        count = self.data.rows
        table = [["", "trained"], ["answers unchanged", ""]]
        table += [[score_label(name), format_interval(s.trained)] for name, s in self.answers.scores.items()]
        for heading, answers in columns.items():
            cells = [[heading, "change"], [f"{round(answers.unchanged * count):,} of {count:,}", ""]]
            cells[1][0] += f" ({answers.unchanged:.1%})"
            for score in answers.scores.values():
                cells.append([format_interval(score.exported), format_interval(score.change, "+")])
            width = 2 if answers.scores and not self.with_grammar else 1
            table = [row + more[:width] for row, more in zip(table, cells, strict=True)]
        return table

    def lines(self, type_: str) -> list[str]:
        lines = [f"In llama.cpp, on {describe_rows(self.data)}", *left_out_lines(self.data)]
        if self.data.unused:
            lines[-1] += " --rows sets how many are asked."
        lines += ["", *aligned(self.table(type_)), ""]
        if any(has_span(score.change) for score in self.answers.scores.values()):
            lines.append("Beside the scores are 95% intervals.")
        if differing := self.data.rows - self.same_prompts:
            cause = f"llama.cpp renders or tokenizes {counted(differing, 'prompt')} differently from training"
            lines.append(f"{cause}, which may change answers at any precision.")
        else:
            lines.append("Every prompt has the tokens that it had in training.")
        for changed in self.answers.changed[:_CHANGES_SHOWN]:
            texts = {"prompt": changed.prompt, "trained": changed.trained, type_: changed.exported}
            lines += [
                "",
                *aligned(
                    [[f"  {name}", _quoted(text)] for name, text in texts.items() if text or name != "prompt"]
                ),
            ]
        if (more := len(self.answers.changed) - _CHANGES_SHOWN) > 0:
            lines += ["", f"  --json lists these and {counted(more, 'more changed answer')}."]
        return lines


@dataclass(frozen=True)
class Gguf:
    name: str  # of the run
    file: str  # in the export's folder
    type: str
    bytes: int
    context: int  # tokens, as in the Modelfile
    max_new_tokens: int
    has_grammar: bool
    check: GgufCheck | None  # None if it was not asked
    notes: list[str]

    def commands(self, folder: Path) -> list[str]:
        """How to run it. Ollama's names have only a few kinds of character."""
        name = "-".join(re.findall("[a-z0-9]+", self.name.lower()))[:80] or "model"
        server = ["llama-server", "-m", str(folder / self.file), "--jinja", "-n", str(self.max_new_tokens)]
        server += ["--grammar-file", str(folder / GRAMMAR)] if self.has_grammar else []
        create = shlex.join(["ollama", "create", name, "-f", str(folder / MODELFILE)])
        return [shlex.join(server), f"{create} && ollama run {name}"]

    def lines(self, folder: Path) -> list[str]:
        shown = Path(short_path(folder)).expanduser()
        lines = [f"Wrote {shown / self.file} ({self.bytes / 1e6:,.1f} MB), and a {MODELFILE} for Ollama."]
        lines += ["", *self.check.lines(self.type)] if self.check else []
        lines += ["", *self.notes] if self.notes else []
        return [*lines, "", "To run it:", *(f"  {command}" for command in self.commands(shown))]


def _quoted(text: str) -> str:
    cut = text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"
    return repr(cut)
