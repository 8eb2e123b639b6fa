"""What `train_tokenizer` made. `to_dict()` is what the command's `--json` prints."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator.text import counted, printable

_MAX_NOTES = 5
_SMALL_MODEL = "{hidden_size: 256, intermediate_size: 704, num_hidden_layers: 4, num_attention_heads: 4}"


@dataclass(frozen=True, repr=False)
class TrainedTokenizer:
    """A summary of a new tokenizer. `characters_per_token` and `unknown_share` come from a sample of rows."""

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
        """Lines for a job spec in the current folder, which train a small new model with this tokenizer."""
        folder = self._folder if re.fullmatch(r"[\w./-]+", self._folder) else json.dumps(self._folder)
        init = f"{{architecture: llama, config: {_SMALL_MODEL}}}"
        return f"task: pretrain\nmodel:\n  tokenizer: {folder}\n  init: {init}"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"spec_lines": self.spec_lines}

    @property
    def _folder(self) -> str:
        path = Path(self.path)
        return f"./{path.relative_to(Path.cwd())}" if path.is_relative_to(Path.cwd()) else self.path

    def __repr__(self) -> str:
        lines = self.notes[:_MAX_NOTES]
        if more := len(self.notes) - len(lines):
            lines.append(f"And {counted(more, 'more note')}, which --json lists.")
        lines += [f"Dropped {counted(count, 'row')} ({reason})." for reason, count in self.dropped.items()]
        if self.unused:
            lines.append(f"The sample leaves out {counted(self.unused, 'row')}.")
        unknown = f", and {self.unknown_share:.2%} of its tokens are unknown" if self.unknown_share else ""
        lines += [
            f"Trained on {counted(self.rows, 'row')} ({counted(self.characters, 'character')}).",
            f"Wrote a {self.type} tokenizer of {counted(self.vocab_size, 'token')} to {self._folder}.",
            f"On this data it gives {self.characters_per_token:.2f} characters per token{unknown}.",
            f"Special tokens: {', '.join(f'{token} {id_}' for token, id_ in self.special_tokens.items())}.",
            f"\nTo train a new model with it, put these lines in a spec:\n\n{self.spec_lines}",
        ]
        return printable("\n".join(lines))
