"""What another process can do for a run: stop it, or send MLflow what it missed."""

import os

from orchestrator.driver.recorder import Recorder
from orchestrator.filenames import IDENTITY, LOG
from orchestrator.process import diverted_output
from orchestrator.reporting.progress import Progress
from orchestrator.results import Run, open_run
from orchestrator.run_folder.folder import find_run, read_identity, read_spec
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.lock import ask_to_stop, try_lock
from orchestrator.run_folder.s3_lease import fenced
from orchestrator.tracking import find_artifacts, impatient_client, is_behind, tracking_uri
from workers.storage import Folder


def cancel(run: str | os.PathLike[str]) -> bool:
    """Stops a run that another process is running, and waits until it has checkpointed.

    `run` is its folder, or its name in the default output. Returns whether it was running.
    """
    return ask_to_stop(find_run(run))


def caught_up(path: str) -> Run:
    """Opens a run. If its driver has gone and left MLflow behind, sends the rest first."""
    run = open_run(path)
    folder = fenced(Folder(run.path), visitor=True)
    if not folder.is_remote and folder.has(IDENTITY):
        spec = read_spec(folder)
        find_artifacts(tracking_uri(spec.tracking.uri, spec.output), spec.output)
    if not is_behind(folder):
        return run
    with try_lock(folder) as acquired:
        if not (acquired and (identity := read_identity(folder))):
            return run
        log = folder.on_disk / LOG
        with diverted_output(log) as terminal, Progress(terminal) as progress, impatient_client():
            progress.stage(f"Catching MLflow up with {folder.name}")
            note = progress.of(folder).note
            # This shell may lack the WANDB_MODE=offline that kept the run off the network.
            spec, journal = read_spec(folder), Journal(folder)
            recorder = Recorder(folder, identity.id, spec, run.data, journal, note, only_mlflow=True)
            return recorder.finish("interrupted" if run.status == "running" else run.status, run.error)
