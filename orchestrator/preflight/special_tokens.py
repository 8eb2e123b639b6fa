"""Finds special tokens where they do harm: in a row's text, or in a template that the model never learned."""

import re
from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

from orchestrator.preflight.report import Problem
from orchestrator.text import counted
from workers.data.formats.conversations import texts_of
from workers.data.tokenize.encode import Kept
from workers.model.pretrained import load_tokenizer
from workers.model.special_tokens import get_trained_tokens
from workers.sections import TEMPLATES, Model

_USUAL = r"<\|\w+\|>|\[/?INST\]|<(?:start|end)_of_turn>|<<SYS>>"


class SpecialTokenChecker:
    """Looks for this model's special tokens and other models'. Those in model.special_tokens are allowed."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model: Model) -> None:
        self._tokenizer, self._model = tokenizer, model
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._pattern = re.compile("|".join([_USUAL, *map(re.escape, filter(str.strip, special))]))
        self._allowed = {token for token in model.special_tokens if token not in str(tokenizer.chat_template)}
        self._rows, self._first = 0, ""

    def check_row(self, row: Kept, place: str) -> None:
        text = "\n".join(texts_of(row.content))
        if found := [token for token in self._pattern.findall(text) if token not in self._allowed]:
            self._rows += 1
            self._first = self._first or f"{found[0]} at {place}"

    def problems(self) -> Iterator[Problem]:
        if self._rows:
            cause = f"Chat markers are inside the text of {counted(self._rows, 'row')}, first {self._first}"
            yield Problem("markers", f"{cause}. The template adds its own, so take them out.", self._rows)
        if unlearned := self._unlearned():
            cause = f"The template writes {', '.join(unlearned)}, which the model's own does not"
            fix = "To train each as a token, list them in model.special_tokens"
            yield Problem("unlearned_markers", f"{cause}. {fix}.")

    def _unlearned(self) -> list[str]:
        """Lists the tokens of the user's template that are neither in the model's own, nor to be trained."""
        if self._model.chat_template in (None, "none", *TEMPLATES):
            return []
        no_template: dict[str, object] = {"chat_template": None, "chat_template_kwargs": {}}
        own = load_tokenizer(self._model.model_copy(update=no_template))
        known = {*get_trained_tokens(self._tokenizer), own.bos_token, own.eos_token}
        template = str(self._tokenizer.chat_template)
        added = [token for token in own.get_added_vocab() if token.strip() and token in template]
        written = dict.fromkeys(re.findall(_USUAL, template) + added)
        return [token for token in written if token not in known and token not in str(own.chat_template)]
