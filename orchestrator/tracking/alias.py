"""Whether a registered winner takes `tracking.alias`.

It is decided once, and kept as a tag of the trial's MLflow run, which outlasts the version.
"""

from dataclasses import dataclass

from orchestrator.run_folder.result import RunResult, Trial, scores_of
from orchestrator.tracking.sync import Mirror
from workers.sections import LOSS
from workers.spec import Goal
from workers.storage import Folder, digest

TRAINED_TAG = "orchestrator_trained_at"  # of a version, in milliseconds
_GIVEN = "given"
_DELETED = "this model had a version before, which was deleted"
_SUPERSEDED = "a newer model has it"


def trained_at(trial: Trial) -> int:
    return int(max(entry.mtime_ns for entry in Folder(str(trial.path)).entries() if entry.is_file)) // 10**6


def worse_than_at_start(run: RunResult) -> str | None:
    """Says how the winner is worse than the model that the run began with, by what ranks its trials."""
    assert run.best
    before, after = scores_of(run.start or run.base), scores_of(run.best)
    shared = [name for name in before if None not in (before[name], after.get(name))]
    if run.metric not in shared:
        return None
    goal = Goal(run.metric, run.mode)
    start, end = (
        goal.cost({LOSS: 0} | {name: scores[name] for name in shared}) for scores in (before, after)
    )
    if end <= start:
        return None
    shown = [name for name in shared if name == run.metric or end[0] == start[0]]
    changes = ", ".join(f"{name} {before[name]:.4g} → {after[name]:.4g}" for name in shown)
    return f"it is worse than the model that the run began with ({changes})"


@dataclass(frozen=True)
class Alias:
    mirror: Mirror
    model: str
    name: str
    winner: Trial

    @property
    def decision(self) -> str | None:
        return self.mirror.tags(self.winner.id).get(self._tag)

    def give_up_for_deleted_version(self) -> None:
        self._decide(_DELETED)

    def offer(self, version: str, run: RunResult, is_late: bool) -> str | None:
        """Gives the version the alias, if it is due. Returns the reason if it never had it."""
        client = self.mirror.client
        if not self.decision:
            # Stores of earlier releases have the decision on the version.
            if f"orchestrator.alias.{self.name}" in client.get_model_version(self.model, version).tags:
                self._decide(_GIVEN)
            elif reason := worse_than_at_start(run):
                return reason
            elif is_late and self._holder_is_newer():
                self._decide(_SUPERSEDED)
            else:
                client.set_registered_model_alias(self.model, self.name, version)
                self._decide(_GIVEN)
        return None if self.decision == _GIVEN else self.decision

    @property
    def _tag(self) -> str:
        """A trial that was given more time is another model under the same run."""
        return f"orchestrator.alias.{digest([self.model, self.name, self.winner.steps])[:16]}"

    def _decide(self, decision: str) -> None:
        self.mirror.set_tags(self.winner.id, {self._tag: decision})

    def _holder_is_newer(self) -> bool:
        client = self.mirror.client
        if not (version := client.get_registered_model(self.model).aliases.get(self.name)):
            return False
        holder = client.get_model_version(self.model, version)
        return int(holder.tags.get(TRAINED_TAG, holder.creation_timestamp)) > trained_at(self.winner)
