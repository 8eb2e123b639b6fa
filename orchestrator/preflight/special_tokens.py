"""Finds special tokens where they do harm: in a row's text, or in a template that the model never learned."""

from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

from orchestrator.preflight.report import Problem
from orchestrator.text import counted
from workers.data.tokenize.encode import Kept
from workers.data.tokenize.turn_markers import USUAL_MARKERS, TurnMarkers, strings_in
from workers.model.pretrained import load_tokenizer
from workers.model.special_tokens import get_trained_tokens
from workers.sections import TEMPLATES, Model


class SpecialTokenChecker:
    """Looks for other models' chat markers. A row with this model's own is a bad row, or they are meant."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model: Model) -> None:
        self._tokenizer, self._model = tokenizer, model
        self._own = {*tokenizer.get_added_vocab(), *TurnMarkers(tokenizer).markers}
        self._rows, self._first = 0, ""

    def marker_in(self, row: Kept) -> str | None:
        found = USUAL_MARKERS.findall("\n".join(strings_in(row.content)))
        return next((marker for marker in found if marker not in self._own), None)

    def note(self, marker: str, place: str) -> None:
        self._rows += 1
        self._first = self._first or f"{marker} at {place}"

    def problems(self) -> Iterator[Problem]:
        if self._rows:
            cause = f"Another model's chat markers are in {counted(self._rows, 'row')}, first {self._first}"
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
        written = dict.fromkeys(USUAL_MARKERS.findall(template) + added)
        return [token for token in written if token not in known and token not in str(own.chat_template)]
