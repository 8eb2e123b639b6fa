"""Answers that appear as they are made, and a chat on standard input."""

import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from orchestrator.text import printable
from workers.errors import InputError

if TYPE_CHECKING:
    from orchestrator.inference.tuned_model import TunedModel


def answer(model: "TunedModel", prompt: Any, shown: str, options: dict[str, Any], as_json: bool) -> str:
    def show(piece: str) -> None:
        print(printable(piece), end="", flush=True)

    reply = model.generate(prompt, on_text=None if as_json else show, **options)
    print(json.dumps({"prompt": shown, "answer": reply}) if as_json else "", flush=True)
    return reply


def converse(model: "TunedModel", options: dict[str, Any], as_json: bool) -> None:
    """A line is a turn. A model with no chat template takes each by itself."""
    on_terminal, history = sys.stdin.isatty(), list[dict[str, str]]()
    if on_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() its line editing)
        print("/new starts again, Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = input("\n> " * on_terminal)
        except EOFError:
            return
        if line.strip() == "/new":
            history = []
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = answer(model, asked, line, options, as_json)
            except (InputError, KeyboardInterrupt) as error:
                if not on_terminal:
                    raise
                print(printable(str(error)), file=sys.stderr)
                continue
            if model.is_chat and reply.strip():
                history = [*asked, {"role": "assistant", "content": reply}]
