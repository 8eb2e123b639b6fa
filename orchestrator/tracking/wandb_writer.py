"""A W&B run for each trial, written by a process of its own: wandb_process.py.

It has no terminal to prompt on, shares nothing with a run that the user has open, and can be killed.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.run_folder.result import RunResult, Trial, scores_of
from orchestrator.tracking.scalars import (
    marked_winner,
    named_scores,
    settings_with,
    settled_steps,
    trial_params,
)
from workers.contract.protocol import StepRecord
from workers.errors import RunError
from workers.spec import Spec
from workers.storage import Folder

# These describe the caller's own run, in a notebook or under `wandb agent`.
_OF_ANOTHER_RUN = (
    "WANDB_SERVICE",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_LAUNCH",
    "WANDB_RESUME_FROM",
    "WANDB_FORK_FROM",
)
# W&B itself ends a run with 255 on Ctrl-C.
_EXIT_CODES = {"running": None, "finished": 0, "stopped": 0, "interrupted": 255}


class WandbWriter:
    title = "W&B"
    pause_seconds = 3.0

    def __init__(self, folder: Folder, spec: Spec, run_id: str) -> None:
        self._folder, self._spec, self._run_id = folder, spec, run_id
        self._process: subprocess.Popen[bytes] | None = None
        self._next_steps: dict[str, int] = {}

    def write(self, run: RunResult, trial: Trial, records: list[StepRecord]) -> str:
        spec, tracking = self._spec, self._spec.tracking
        status = run.status if trial.status == "running" else trial.status
        tags = {f"tracking.tags.{name}": value for name, value in tracking.tags.items()}
        steps = settled_steps(spec, run, trial, records, self._next_steps.get(trial.id, 0))
        request = {
            "init": {
                "id": f"{self._run_id}-{trial.id}",
                "name": f"{run.name}/{trial.id}",
                "group": f"{run.name[:100]}-{self._run_id[:6]}",  # two outputs may have runs of one name
                "project": tracking.wandb_project,
                "entity": tracking.wandb_entity,
                "config": settings_with(spec, trial_params(trial)) | tags,
            },
            "summary": {"status": status, "steps": trial.steps} | named_scores(scores_of(trial), "kept"),
            "is_winner": trial.id == marked_winner(run),
            "exit_code": _EXIT_CODES.get(status, 1),
            "steps": sorted(steps.items()),
        }
        reply = self._ask(request)
        self._next_steps[trial.id] = reply["next_step"]
        return str(reply["where"])

    def close(self) -> None:
        """Ends the process at once, from any thread. W&B's own service ends with it."""
        process, self._process, self._next_steps = self._process, None, {}
        if process:
            process.kill()
            process.wait()

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
            process.stdin.flush()
        if not (line := process.stdout.readline()):
            raise RunError(f"its process ended with status {process.wait()}")
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise RunError(reply["error"])
        return reply

    def _start(self) -> "subprocess.Popen[bytes]":
        environment = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_RUN}
        environment.setdefault("WANDB_ERROR_REPORTING", "false")
        script = str(Path(__file__).with_name("wandb_process.py"))
        return subprocess.Popen(
            [sys.executable, "-P", script, str(self._folder.on_disk), self._spec.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # so that Ctrl-C leaves it time to send the last steps
        )
