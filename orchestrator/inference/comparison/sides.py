"""One of the two models in a comparison: what it was trained on, and how it reads a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from orchestrator.dataprep.subsample import Numbers
from orchestrator.filenames import SETTINGS, SETTINGS_FORMAT
from orchestrator.inference.held_out import ChangedData, RunSplit, split_again
from orchestrator.inference.model_source import ModelSource
from orchestrator.run_folder.trained_rows import has_record, history_of, runs_behind, trained_on
from workers.data.formats.conversations import Conversation
from workers.generation.prompt_defaults import PromptDefaults
from workers.spec import Spec
from workers.storage import Folder


@dataclass(frozen=True)
class Side:
    label: str  # A or B
    source: ModelSource
    spec: Spec  # that `eval` would use

    @cached_property
    def split(self) -> RunSplit | ChangedData:
        """The split of its run, which it must have. Repeating that reads all the run's rows."""
        assert self.source.origin
        try:
            return split_again(self.source.origin, self.spec)
        except ChangedData as changed:
            return changed

    @cached_property
    def own_rows(self) -> Numbers | None:
        """The hashes of what it was trained on, if known. A run that has no record may have its files."""
        weights = self.source.stored_weights
        if has_record(weights):
            return trained_on(weights)
        if self.source.origin and isinstance(self.split, RunSplit):
            return np.concatenate([self.split.trained, trained_on(weights)])
        return None

    @property
    def trained(self) -> Numbers:
        return trained_on(self.source.stored_weights) if self.own_rows is None else self.own_rows

    def unknown_rows_note(self) -> str | None:
        origin, unknown = self.source.origin, None
        if self.own_rows is None:
            unknown = self.label
        elif origin and origin.spec.model.adapter:
            history = history_of(origin.spec, Folder(origin.run.path), origin.run.data)
            unknown = None if len(history.trained) else f"The adapter that {self.label} began from"
        if not unknown:
            return None
        return f"{unknown} has no record of its training rows. If it was trained on these, they flatter it."

    def prompt_defaults(self) -> list[PromptDefaults]:
        """Its own, and those of the runs that it began from, under which their rows were hashed."""
        earlier = [run for run in runs_behind(self.source.stored_weights) if run.has(SETTINGS)]
        stored = [PromptDefaults.model_validate(run.read_json(SETTINGS, SETTINGS_FORMAT)) for run in earlier]
        return [self.source.saved, *stored]


Sides = Sequence[Side]


def with_system(chat: Conversation, system: str | None) -> Conversation:
    """Replaces, adds or removes the system prompt."""
    rest = chat.messages[1:] if system_of(chat) else chat.messages
    messages = [{"role": "system", "content": system}, *rest] if system else rest
    shift = len(messages) - len(chat.messages)
    return replace(chat, messages=messages, replies=[index + shift for index in chat.replies])


def system_of(chat: Conversation) -> str | None:
    return str(chat.messages[0]["content"]) if chat.messages[0]["role"] == "system" else None
