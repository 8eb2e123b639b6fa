"""`run`: from a spec to a finished run folder. Heavy libraries load only once there is work for them."""

import os
from pathlib import Path

from orchestrator.identity import content_digests
from orchestrator.record import Recorder
from orchestrator.results import Run
from orchestrator.runs import LOG, RESULT, choose_folder, claim, open_run, read_identity, write_spec
from orchestrator.specs import SpecLike, load_spec
from orchestrator.sweep.journal import Journal
from orchestrator.sweep.search import propose
from orchestrator.terminal.progress import Progress
from orchestrator.terminal.streams import diverted_output
from workers.data.sources import find_sources
from workers.spec import Spec
from workers.storage import Folder


def run(spec: SpecLike, *, address: str | None = None, progress: bool = True) -> Run:
    """Trains, or sweeps if the spec has `sweep`. Run again, it resumes or returns the finished result.

    It uses this process's Ray connection if there is one, else the cluster at `address` or RAY_ADDRESS,
    else a private local cluster. Progress goes to standard error, and other output to the run's ray.log.

    Raises `InputError` if the spec or the data is wrong, and `RunError` if no trial ends well. On Ctrl-C it
    checkpoints, then raises `KeyboardInterrupt`.
    """
    spec = load_spec(spec)
    sources = find_sources(spec.data)
    contents = content_digests(spec, sources)
    folder, change = choose_folder(spec, contents)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    with (
        claim(folder),
        diverted_output(Path(folder.file(LOG))) as terminal,
        Progress(terminal, enabled=progress) as display,
    ):
        if change:
            display.note(change)
        identity, journal = read_identity(folder), Journal(folder)
        if identity and _is_complete(folder, spec, journal):
            display.note(f"{folder.path} is already finished.")
            write_spec(folder, spec)
            return Recorder(folder, identity, spec, open_run(folder.path).data, journal, display).finish(
                "finished"
            )

        display.stage(f"Resuming {folder.name}: checking the inputs" if identity else "Checking the inputs")
        from orchestrator.launch import launch

        return launch(spec, sources, contents, folder, journal, address, display)


def _is_complete(folder: Folder, spec: Spec, journal: Journal) -> bool:
    if not folder.has(RESULT):
        return False
    result, trials = open_run(folder.path), list(journal.trials.values())
    return result.status == "finished" and propose(spec, trials) is None
