"""Streams completions to the terminal, and chats on standard input."""

import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from orchestrator.text import printable
from workers.errors import InputError

if TYPE_CHECKING:
    from orchestrator.inference.tuned_model import TunedModel


def answer(model: "TunedModel", prompt: Any, shown: str, options: dict[str, Any], as_json: bool) -> str:
    if model.labels:
        return _classify(model, prompt, shown, options, as_json)
    show = None if as_json else lambda piece: print(printable(piece), end="", flush=True)
    reply: str = model.generate(prompt, on_text=show, **options)
    print(json.dumps({"prompt": shown, "answer": reply}) if as_json else "", flush=True)
    return reply


def _classify(model: "TunedModel", prompt: Any, shown: str, options: dict[str, Any], as_json: bool) -> str:
    """Keeps the confidence off standard output, where a script expects the label alone."""
    from workers.generation.labels import refuse_decoding

    refuse_decoding(options["max_new_tokens"], options["temperature"])
    (found,) = model.classify([prompt], images=[options.get("images", ())], base=options["base"])
    row = {"prompt": shown, "answer": found.label, "confidence": found.confidence}
    print(json.dumps(row) if as_json else printable(found.label), flush=True)
    if not as_json:
        print(f"confidence {found.confidence:.3f}", file=sys.stderr)
    return found.label


def converse(model: "TunedModel", options: dict[str, Any], as_json: bool) -> None:
    """Takes each line as a turn. A classifier, or a model with no chat template, is given no history."""
    on_terminal = sys.stdin.isatty()
    history: list[dict[str, str]] = []
    if on_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() its line editing)
        print("/new starts again, Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = input("\n> " if on_terminal else "")
        except EOFError:
            return
        if line.strip() == "/new":
            history = []
        elif line.strip():
            messages = [*history, {"role": "user", "content": line}]
            try:
                reply = answer(model, messages, line, options, as_json)
            except (InputError, KeyboardInterrupt) as error:
                if not on_terminal:
                    raise
                print(printable(str(error)), file=sys.stderr)
                continue
            if model.has_history and (reply := model.as_history(reply)).strip():
                history = [*messages, {"role": "assistant", "content": reply}]
