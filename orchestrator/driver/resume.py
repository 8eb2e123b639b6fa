"""What is left to do in a run folder that has a result already."""

from orchestrator.driver.recorder import Note, Recorder
from orchestrator.driver.request import Request
from orchestrator.filenames import SETTINGS, SETTINGS_FORMAT
from orchestrator.results import Run
from orchestrator.run_folder.folder import read_identity, read_result, read_spec, start_run
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.run_folder.result import RunResult
from orchestrator.run_folder.time_budget import TimeBudget
from orchestrator.sweep.planner import next_trials
from orchestrator.sweep.race import shared_start
from workers.contract.checkpoint import Checkpoints
from workers.contract.protocol import StepRecord
from workers.sections.sweep import is_tune_object, trial_limit
from workers.spec import Spec
from workers.storage import Folder


def finished_result(request: Request, note: Note) -> Run | None:
    """Returns the stored result, synced to MLflow, if the spec asks for nothing that the run lacks."""
    folder, spec = request.folder, request.spec
    identity, result, journal = read_identity(folder), read_result(folder), Journal(folder)
    if not (identity and result) or _has_work_left(folder, spec, result, journal):
        if request.refusal:
            raise request.refusal
        return None
    note(f"{folder.path} is already finished.")
    if request.tune:
        note("Ray Tune's objects were not used. Raise sweep.trials to go on, or choose another name.")
    before, trials = read_spec(folder).sweep, journal.trials
    if spec.sweep and before and spec.sweep.space != before.space and len(trials) >= trial_limit(spec.sweep):
        note(f"To search the changed space, set sweep.trials above {len(trials)}.")
    if spec.eval.generation != read_spec(folder).eval.generation:
        settings = folder.read_json(SETTINGS, SETTINGS_FORMAT)
        folder.write_json(SETTINGS, settings | {"max_new_tokens": spec.eval.generation.max_new_tokens})
        forget_stale_samples(folder, spec, journal)
    start_run(folder, spec, identity.commit, request.contents, request.commits)
    return Recorder(folder, identity.id, spec, result.data, journal, note).finish("finished")


def _has_work_left(folder: Folder, spec: Spec, result: RunResult, journal: Journal) -> bool:
    if result.status != "finished":
        return True
    budget, trials = TimeBudget(folder, spec), list(journal.trials.values())
    if trials_to_reopen(folder, spec, journal, budget) or any(trial.status == "running" for trial in trials):
        return True
    if spec.eval.samples and result.data.eval_rows and _has_stale_samples(folder, spec, journal):
        return True
    if spec.sweep and is_tune_object(spec.sweep.search):  # which may have ended the sweep before its limit
        has_room = len(trials) < trial_limit(spec.sweep) and not budget.is_up
        return has_room and spec.sweep != read_spec(folder).sweep
    return bool(next_trials(result.data.plan(spec), trials, budget.is_up))


def _has_stale_samples(folder: Folder, spec: Spec, journal: Journal) -> bool:
    """Whether the spec asks for sample completions that the stored one did not, and the journal lacks."""
    before = read_spec(folder).eval
    most = max(before.samples, min(map(len, journal.samples.values()), default=0))
    return spec.eval.generation != before.generation or spec.eval.samples > most


def forget_stale_samples(folder: Folder, spec: Spec, journal: Journal) -> None:
    """Has the samples generated again, if the spec asks for others. Call it before the spec is stored."""
    if journal.samples and _has_stale_samples(folder, spec, journal):
        journal.record_samples_forgotten()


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
