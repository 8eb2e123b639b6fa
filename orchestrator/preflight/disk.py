"""Estimates the most disk that a job takes in its output folder."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from orchestrator.preflight.report import Problem
from orchestrator.sweep.planner import is_race, max_trials
from orchestrator.sweep.retention import FOR_RESUMING
from orchestrator.text import size
from workers.contract.plan import Plan
from workers.storage import is_remote

_WEIGHT_BYTES = 4  # trained weights are saved in fp32
_BYTES_PER_TOKEN = 8  # compressed: the shards, and two temporary copies while they are prepared


def disk_bytes(job: Plan, parameters: int, trainable: int, tokens: int) -> int:
    """Takes every trial to be as large as the largest, and MLflow's store to be in the output folder."""
    spec, trials = job.spec, max_trials(job)
    weights = _WEIGHT_BYTES * (trainable if spec.lora else parameters)
    checkpoint = weights + trainable * (2 if "8bit" in spec.train.optimizer else 8)
    copies = 2 * trials + 1 + bool(spec.tracking.register)  # each trial's and MLflow's, and the winner's
    at_once = min(trials, spec.compute.groups if isinstance(spec.compute.groups, int) else 1)
    # A trial in training has its newest checkpoints, the kept one, and the one that is being written.
    kept = spec.train.keep_checkpoints + 1
    set_aside = trials - at_once if is_race(job) else 0
    if spec.train.keep_checkpoints > FOR_RESUMING:
        copies += kept * (trials - at_once)
    return copies * weights + (at_once * (kept + 1) + set_aside) * checkpoint + _BYTES_PER_TOKEN * tokens


def disk_problems(output: str, needed: int) -> Iterator[Problem]:
    if is_remote(output):
        return
    nearest = next(folder for folder in (Path(output), *Path(output).parents) if folder.exists())
    if needed > (free := shutil.disk_usage(nearest).free):
        cause = f"The job may need {size(needed)} of disk, but {output} has {size(free)} free"
        yield Problem("disk", f"{cause}. Run `orchestrator clean`, or name another output.")
