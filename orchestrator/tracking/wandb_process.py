"""The program that talks to W&B. It answers each line of JSON, about one trial, with another.

It imports nothing of this package. If its driver is killed, it ends the open runs and exits.
"""

import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock

_STEP = "train/global_step"  # as transformers names it
_WINNER = "winner"
_TIMEOUT_SECONDS = 60
# W&B would send this machine's name, command line, packages, git state, code and output, and may ask a
# cloud's metadata address. Its system metrics would be the driver's, which does not train.
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "host": "",
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class _Runs:
    def __init__(self, home: Path, default_project: str) -> None:
        import wandb

        self._home, self._default_project = home, default_project
        self._settings = wandb.setup().settings
        self._is_offline = self._settings.mode in ("offline", "dryrun")
        self._open: dict[str, wandb.Run] = {}
        self._next_steps: dict[str, int] = {}

    def write(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._settings.mode == "disabled":
            return {"next_step": 0, "where": "W&B gets nothing, since its mode is disabled."}
        init = request["init"]
        init["project"] = init["project"] or self._settings.project or self._default_project
        init["entity"] = init["entity"] or self._settings.entity
        server = "offline" if self._is_offline else self._settings.base_url
        # What W&B had of this trial when its run last ended. Another project or server has none of that.
        note = self._home / "wandb/.sent" / _digest([server, init["entity"], init["project"], init["id"]])
        ended: dict[str, Any] = {"state": None, "next_step": 0}
        if note.exists():
            ended = json.loads(note.read_text())
        state = _digest([request["summary"], request["is_winner"], init["config"]])
        if init["id"] not in self._open:
            if ended["state"] == state and all(step < ended["next_step"] for step, _ in request["steps"]):
                return {"next_step": ended["next_step"], "where": ended["where"]}
            self._resume(init, ended["next_step"])
        run, next_step = self._open[init["id"]], self._next_steps[init["id"]]
        for step, scalars in request["steps"]:
            if step == next_step:  # after a restart, those before a checkpoint may arrive late
                run.log(scalars | {_STEP: step}, step=step, commit=True)
                next_step = self._next_steps[run.id] = step + 1
        reply = {"next_step": next_step, "where": self._where(run)}
        run.summary.update(request["summary"])
        if request["is_winner"] != (_WINNER in (tags := set(run.tags or ()))):
            run.tags = sorted(tags ^ {_WINNER})
        if request["exit_code"] is not None:
            self._open.pop(run.id).finish(request["exit_code"])
            note.with_suffix(".partial").write_text(json.dumps(reply | {"state": state}))
            note.with_suffix(".partial").replace(note)
        return reply

    def abandon(self) -> None:
        for run in self._open.values():
            run.finish(exit_code=1)

    def _resume(self, init: dict[str, Any], noted_step: int) -> None:
        import wandb

        # A server says where a run stands. Offline, the files do, unless they have been synced and deleted.
        written = max([noted_step, *self._offline_steps(init)]) if self._is_offline else 0
        settings = wandb.Settings(
            silent=True,
            symlink=False,
            use_dot_wandb=False,
            init_timeout=_TIMEOUT_SECONDS,
            finish_timeout=_TIMEOUT_SECONDS,
            finish_timeout_raises=True,
            **_PRIVATE,
        )
        run = wandb.init(**init, dir=self._home, resume="allow", reinit="create_new", settings=settings)
        run.define_metric("*", step_metric=_STEP)
        self._open[run.id], self._next_steps[run.id] = run, max(written, run.step)

    def _offline_steps(self, init: dict[str, Any]) -> list[int]:
        """Returns the step after the last in each of a run's files."""
        steps = []
        for file in self._home.glob(f"wandb/offline-run-*/run-{init['id']}.wandb"):
            command = [sys.executable, "-P", "-m", "wandb", "leet", "inspect", "--json", str(file)]
            lines = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE).stdout
            records = [json.loads(line) for line in lines.splitlines()]
            runs = (record["run"] for record in records if "run" in record)
            if any((run["project"], run.get("entity")) == (init["project"], init["entity"]) for run in runs):
                steps += [record["history"]["item"]["_step"] + 1 for record in records if "history" in record]
        return steps

    def _where(self, run: Any) -> str:
        if self._is_offline:
            files = f"{shlex.quote(str(self._home / 'wandb'))}/offline-run-*"
            return f"W&B is offline. To upload this run: wandb sync {files}"
        return f"W&B has this run in the group {run.group}, at {run.project_url}"


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def main(home: Path, default_project: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what a library prints goes to the run's log
    try:
        (home / "wandb/.sent").mkdir(parents=True, exist_ok=True)
        with FileLock(home / "wandb/.lock"):  # the process of a killed driver may still be ending its runs
            runs = _Runs(home, default_project)
            for line in sys.stdin:
                if line.endswith("\n"):
                    print(json.dumps(runs.write(json.loads(line))), file=replies)
            signal.alarm(_TIMEOUT_SECONDS)
            runs.abandon()
    except Exception as error:
        signal.alarm(_TIMEOUT_SECONDS)
        print(json.dumps({"error": str(error) or type(error).__name__}), file=replies)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
