"""Which of a trial's checkpoints are still needed. An ended trial's kept weights are published apart."""

from orchestrator.run_folder.journal import TrialState
from orchestrator.sweep.planner import is_race
from workers.contract.checkpoint import Checkpoints
from workers.contract.plan import Plan
from workers.sections import Train
from workers.storage import Folder

FOR_RESUMING = Train.model_fields["keep_checkpoints"].default  # whoever asks for more wants their weights


def needed_steps(job: Plan, trial: TrialState, checkpoints: Checkpoints, run_is_over: bool) -> set[int]:
    if trial.status in ("running", "failed"):
        return set(checkpoints.steps())
    schedule, kept = trial.schedule_in(job), trial.kept_step(job.spec)
    needed: set[int] = set()
    if trial.status == "stopped" and (trial.cut_short or is_race(job)):
        needed.update([step for step in checkpoints.steps() if step <= len(trial.history)][-1:])
    if trial.status == "finished" and trial.cut_short:  # with more time, it goes on from before its decay
        needed |= checkpoints.with_kept([schedule.decay_start])
    # The default search may yet try a decay from the best step, and then takes over the steps up to it.
    may_be_shared = is_race(job) and trial.status != "diverged" and not run_is_over
    if may_be_shared and kept and kept <= schedule.decay_start:
        needed.add(kept)
    return needed


def trim_checkpoints(run: Folder, job: Plan, trial: TrialState, run_is_over: bool = False) -> None:
    """Deletes what a trial no longer needs. Its end must be in the journal, or a kill would undo it."""
    checkpoints = Checkpoints(run / "trials" / trial.id)
    needed = needed_steps(job, trial, checkpoints, run_is_over)
    if job.spec.train.keep_checkpoints <= FOR_RESUMING:
        checkpoints.keep_only(needed)
        return
    for step in set(checkpoints.steps()) - needed:
        checkpoints.drop_optimizer(step)
