"""Whether a registered winner takes `tracking.alias`.

It is decided once, and kept as a tag of the trial's MLflow run, which outlasts the version.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from orchestrator.run_folder.result import RunResult, Trial, scores_of
from orchestrator.tracking.score_tags import score_tags
from orchestrator.tracking.sync import Mirror
from workers.sections import LOSS
from workers.spec import Goal, Spec
from workers.storage import Folder, digest

_TRAINED_TAG = "orchestrator_trained_at"  # of a version, in milliseconds
_GIVEN = "given"


def worse_than(other: Mapping[str, float | None], run: RunResult) -> str | None:
    """Shows the scores by which the winner is worse than another model, ranking as the run ranks trials."""
    assert run.best
    own = scores_of(run.best)
    shared = [name for name in other if None not in (other[name], own.get(name))]
    if run.metric not in shared:
        return None
    goal = Goal(run.metric, run.mode)
    theirs, ours = (goal.cost({LOSS: 0} | {name: scores[name] for name in shared}) for scores in (other, own))
    if ours <= theirs:
        return None
    shown = shared if ours[0] == theirs[0] else [run.metric]
    return ", ".join(f"{name} {own[name]:.4g} against {other[name]:.4g}" for name in shown)


@dataclass(frozen=True)
class Candidate:
    """A run's winner, as a version of the model in `tracking.register`."""

    mirror: Mirror
    spec: Spec
    run: RunResult
    winner: Trial

    @property
    def version_tags(self) -> dict[str, str]:
        """What a later candidate compares itself with, if this one has the alias by then."""
        scores = {tag: repr(scores_of(self.winner)[name]) for name, tag in self._score_tags.items()}
        return scores | {_TRAINED_TAG: str(self._trained_at)}

    @property
    def decision(self) -> str | None:
        return self.mirror.tags(self.winner.id).get(self._decision_tag)

    def give_up_for_deleted_version(self) -> None:
        self._decide("this model had a version before, which was deleted")

    def offer_alias(self, version: str, is_late: bool) -> str | None:
        """Gives the version the alias, if it is due. Returns the reason if it never had it."""
        client, model, alias = self.mirror.client, str(self.spec.tracking.register), self.spec.tracking.alias
        assert alias
        if not self.decision:
            # Stores of earlier releases have the decision on the version.
            if f"orchestrator.alias.{alias}" in client.get_model_version(model, version).tags:
                self._decide(_GIVEN)
            elif objection := self._objection(model, alias, is_late):
                self._decide(objection)
            else:
                client.set_registered_model_alias(model, alias, version)
                self._decide(_GIVEN)
        return None if self.decision == _GIVEN else self.decision

    def _objection(self, model: str, alias: str, is_late: bool) -> str | None:
        if scores := worse_than(scores_of(self.run.start or self.run.base), self.run):
            return f"it is worse than the model that the run began with ({scores})"
        if not (version := self.mirror.client.get_registered_model(model).aliases.get(alias)):
            return None
        holder = self.mirror.client.get_model_version(model, version)
        held = {name: float(holder.tags[tag]) for name, tag in self._score_tags.items() if tag in holder.tags}
        if scores := worse_than(held, self.run):
            return f"it is worse than version {version} on the same held-out rows ({scores})"
        if is_late and int(holder.tags.get(_TRAINED_TAG, holder.creation_timestamp)) > self._trained_at:
            return "a newer model has it"
        return None

    @cached_property
    def _score_tags(self) -> dict[str, str]:
        return score_tags(self.spec, self.run)

    @property
    def _trained_at(self) -> int:
        files = (entry for entry in Folder(str(self.winner.path)).entries() if entry.is_file)
        return int(max(file.mtime_ns for file in files)) // 10**6

    @property
    def _decision_tag(self) -> str:
        """A trial that was given more time is another model under the same run."""
        tracking = self.spec.tracking
        return f"orchestrator.alias.{digest([tracking.register, tracking.alias, self.winner.steps])[:16]}"

    def _decide(self, decision: str) -> None:
        self.mirror.set_tags(self.winner.id, {self._decision_tag: decision})
