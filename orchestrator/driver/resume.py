"""What is left to do in a run folder that has a result already."""

from orchestrator.driver.recorder import Note, Recorder
from orchestrator.driver.request import Request
from orchestrator.results import Run
from orchestrator.run_folder.folder import read_identity, read_result, read_spec, write_spec
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.run_folder.time_budget import TimeBudget
from orchestrator.sweep.planner import next_trials
from orchestrator.sweep.race import shared_start
from workers.contract.checkpoint import Checkpoints
from workers.contract.protocol import StepRecord
from workers.sections.sweep import trial_limit
from workers.spec import Spec
from workers.storage import Folder


def finished_result(request: Request, note: Note) -> Run | None:
    """Returns the stored result, synced to MLflow, if the spec asks for nothing that the run lacks."""
    folder, spec = request.folder, request.spec
    identity, result = read_identity(folder), read_result(folder)
    if not (identity and result and result.status == "finished"):
        return None
    journal, budget = Journal(folder), TimeBudget(folder, spec)
    trials = list(journal.trials.values())
    if trials_to_reopen(folder, spec, journal, budget) or any(trial.status == "running" for trial in trials):
        return None
    if next_trials(result.data.plan(spec), trials, budget.is_up):
        return None
    note(f"{folder.path} is already finished.")
    before = read_spec(folder).sweep
    if spec.sweep and before and spec.sweep.space != before.space and len(trials) >= trial_limit(spec.sweep):
        note(f"To search the changed space, set sweep.trials above {len(trials)}.")
    write_spec(folder, identity, spec)
    return Recorder(folder, identity.id, spec, result.data, journal, note).finish("finished")


def take_over_steps(folder: Folder, journal: Journal, new: TrialState) -> list[StepRecord]:
    """Gives a new trial the checkpoint of one that began with the same steps, and returns those steps."""
    if not (shared := shared_start(list(journal.trials.values()), new)):
        return []
    earlier, steps = shared
    source, target = (Checkpoints(folder / "trials" / trial.id) for trial in (earlier, new))
    return target.copy_from(source, steps)


def trials_to_reopen(folder: Folder, spec: Spec, journal: Journal, budget: TimeBudget) -> list[TrialState]:
    """Lists the trials that ran out of time, if there is more, and the failed ones, if a retry may help."""
    if not (result := read_result(folder)):
        return []
    retry = result.status == "failed" or read_spec(folder).compute != spec.compute
    return [
        trial
        for trial in journal.trials.values()
        if (trial.status == "failed" and retry and not (budget.is_up and result.best))
        or (trial.status == "stopped" and trial.cut_short and not budget.is_up)
    ]
