"""Chat markers where they do harm: inside users' text, or in a template whose model never learned them."""

import re
from typing import Any

from orchestrator.preflight.report import Problem
from orchestrator.text import counted
from workers.data.formats.conversations import Conversation
from workers.model.pretrained import load_tokenizer
from workers.model.special_tokens import TRAINED
from workers.sections import TEMPLATES, Model

_USUAL = r"<\|\w+\|>|\[/?INST\]|<(?:start|end)_of_turn>|<<SYS>>"


class MarkerFinder:
    """This model's and other models'. Those in model.special_tokens are meant to be there."""

    def __init__(self, tokenizer: Any, model: Model) -> None:
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._pattern = re.compile("|".join([_USUAL, *(re.escape(one) for one in special if one.strip())]))
        self._meant = {token for token in model.special_tokens if token not in str(tokenizer.chat_template)}
        self._rows, self._first = 0, ""

    def look(self, content: Conversation | str, place: str) -> None:
        text = content if isinstance(content, str) else "\n".join(one["content"] for one in content.messages)
        if found := [marker for marker in self._pattern.findall(text) if marker not in self._meant]:
            self._rows += 1
            self._first = self._first or f"{found[0]} at {place}"

    def problems(self) -> list[Problem]:
        message = (
            f"Chat markers are inside the text of {counted(self._rows, 'row')}, first {self._first}. "
            "The template adds its own, so take them out."
        )
        return [Problem("markers", message, self._rows)] * bool(self._rows)


def unlearned_markers(tokenizer: Any, model: Model) -> list[Problem]:
    """Those of the user's template that are in neither the model's own, nor the tokens to be trained."""
    if model.chat_template in (None, "none", *TEMPLATES):
        return []
    own = load_tokenizer(model.model_copy(update={"chat_template": None, "chat_template_kwargs": {}}))
    known = {*tokenizer.init_kwargs.get(TRAINED, []), own.bos_token, own.eos_token}
    template = str(tokenizer.chat_template)
    written = [
        *re.findall(_USUAL, template),
        *(one for one in own.get_added_vocab() if one.strip() and one in template),
    ]
    new = [one for one in dict.fromkeys(written) if one not in known and one not in str(own.chat_template)]
    message = (
        f"The template writes {', '.join(new)}, which the model's own does not. "
        "To train each as a token, list them in model.special_tokens."
    )
    return [Problem("unlearned_markers", message)] * bool(new)
