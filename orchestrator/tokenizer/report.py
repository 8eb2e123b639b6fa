"""What `train_tokenizer` made. `to_dict()` is what the command's `--json` prints."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator.text import counted

_MOST_NOTES = 5
_SMALL_MODEL = {
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}


@dataclass(frozen=True, repr=False)
class TrainedTokenizer:
    """`characters_per_token` and `unknown_share` (of the tokens) are measured on a sample of the rows."""

    path: str
    type: str
    vocab_size: int
    special_tokens: dict[str, int]  # with their ids
    rows: int
    unused: int  # beyond max_rows
    dropped: dict[str, int]  # by reason
    characters: int
    characters_per_token: float
    unknown_share: float
    notes: list[str]

    @property
    def spec_lines(self) -> str:
        """For a job spec in the current folder, which trains a small new model with this tokenizer."""
        folder = self._folder if re.fullmatch(r"[\w./-]+", self._folder) else json.dumps(self._folder)
        config = ", ".join(f"{key}: {value}" for key, value in _SMALL_MODEL.items())
        return (
            f"task: pretrain\nmodel:\n  tokenizer: {folder}\n"
            f"  init: {{architecture: llama, config: {{{config}}}}}"
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"spec_lines": self.spec_lines}

    @property
    def _folder(self) -> str:
        path = Path(self.path)
        return f"./{path.relative_to(Path.cwd())}" if path.is_relative_to(Path.cwd()) else self.path

    def __repr__(self) -> str:
        from orchestrator.text import printable

        lines = self.notes[:_MOST_NOTES]
        if more := len(self.notes) - len(lines):
            lines.append(f"And {counted(more, 'more note')}, which --json lists.")
        lines += [f"Dropped {counted(count, 'row')} ({reason})." for reason, count in self.dropped.items()]
        lines += [f"The sample leaves out {counted(self.unused, 'row')}."] * bool(self.unused)
        unknown = f", and {self.unknown_share:.2%} of its tokens are unknown" * bool(self.unknown_share)
        lines += [
            f"Trained on {counted(self.rows, 'row')} ({counted(self.characters, 'character')}).",
            f"Wrote a {self.type} tokenizer of {counted(self.vocab_size, 'token')} to {self._folder}.",
            f"On this data it gives {self.characters_per_token:.2f} characters per token{unknown}.",
            f"Special tokens: {', '.join(f'{token} {id_}' for token, id_ in self.special_tokens.items())}.",
            "",
            "To train a new model with it, put these lines in a spec:",
            "",
            self.spec_lines,
        ]
        return printable("\n".join(lines))
