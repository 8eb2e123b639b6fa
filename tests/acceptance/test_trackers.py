"""A real sweep that reports to TensorBoard and offline W&B, and is killed on the way."""

import json
import os
import signal

import pytest

import orchestrator as orc
from tests.support.commands import eventually, everything_is_free
from tests.support.paced import Paced
from tests.support.trackers import tensorboard_scalars, wandb_runs


def test_a_killed_sweep_goes_on_in_the_same_runs_with_each_step_once(
    write_job, tiny, tmp_path, cluster, command
):
    paced = Paced(tiny(), tmp_path)
    job = write_job(
        tmp_path,
        model=paced.model,
        train={"max_steps": 40, "lr": 0.01, "eval_every": 20, "checkpoint_every": 4, "batch_size": 2},
        sweep={"search": "grid", "space": {"lora.r": [2, 4]}},
        compute={"groups": 1},
        tracking={"report_to": ["tensorboard", "wandb"]},
    )
    folder, home = tmp_path / "runs/job", {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG")}
    events = folder / "tensorboard/t001"
    first = command("run", job, "--address", cluster, **home)
    first.until(lambda: "W&B is offline" in first.stderr)
    first.until(lambda: events.exists() and len(tensorboard_scalars(events).get("train/loss", [])) > 5)
    os.killpg(first.process.pid, signal.SIGKILL)
    assert orc.open_run(folder).trials[0].status == "running"
    assert eventually(everything_is_free)
    paced.release()
    assert "not being updated" not in command("run", job, "--address", cluster, **home).finish().stderr

    run, logged = orc.open_run(folder), wandb_runs(folder)
    assert len(logged) == len(run.trials) == 2
    assert len({one.info["run_group"] for one in logged.values()}) == 1
    for trial in run.trials:
        (one,) = (logged[id_] for id_ in logged if id_.endswith(trial.id))
        assert ("winner" in one.info.get("tags", [])) == (trial.id == run.best.id)
        lines = (folder / "trials" / trial.id / "metrics.jsonl").read_text().splitlines()
        records = [{"step": 0, "eval_loss": run.base.eval_loss}, *map(json.loads, lines)]
        for name, tag in (("loss", "train/loss"), ("eval_loss", "eval/loss")):
            expected = [(r["step"], pytest.approx(r[name])) for r in records if name in r]
            assert one.scalars(tag) == expected
            assert tensorboard_scalars(folder / "tensorboard" / trial.id)[tag] == expected
