"""Seeded kills, closed terminals and outages of the store. CHAOS_SEED chooses their order and moments."""

import json
import os
import random
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import orchestrator as orc
from orchestrator.reporting.leaderboard import leaderboard
from tests.chaos.outages import Bucket, Mount
from tests.integration.replay import metrics
from tests.support import tiny as tiny_data
from tests.support.clusters import Cluster
from tests.support.commands import OnTerminal, eventually, is_alive
from tests.support.local import without_times
from workers.storage import PARTIAL, Folder, files_under

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

FAULTS = ["worker"] * 5 + ["node"] * 4 + ["driver"] * 4 + ["terminal"] * 5 + ["store"] * 7
OUTAGE_SECONDS = (0.2, 1, 5, 30)
SEED = int(os.environ.get("CHAOS_SEED") or 0)
STEPS = 300


def checkpoints(run):
    """The steps that all trials have saved, and what is half-written."""
    saved, unfinished = 0, set()
    for trial in (run / "trials").names():
        has_ended = (run / "trials" / trial).has("metrics.jsonl")  # and then it keeps no checkpoint
        folder, steps = run / "trials" / trial / "checkpoints", [STEPS if has_ended else 0]
        with suppress(FileNotFoundError):  # pruned meanwhile
            paths = [
                entry.path.split("/checkpoints/")[1] for entry in folder.entries(recursive=folder.is_remote)
            ]
            names = {path.partition("/")[0] for path in paths}
            whole = {
                n for n in names if (f"{n}/manifest.json" in paths if folder.is_remote else PARTIAL not in n)
            }
            steps += [int(name[5:]) for name in whole]
            unfinished |= {(trial, n) for n in names - whole if PARTIAL in n or int(n[5:]) > max(steps)}
        saved += max(steps)
    return saved, unfinished


def freeze_while_writing(processes, run, old):
    while True:
        eventually(lambda: checkpoints(run)[1] - old, pause=0)
        for process in processes:
            process.suspend()
        if checkpoints(run)[1] - old:
            return processes
        for process in processes:
            process.resume()


def adapters(run):
    found = {}
    for trial in run.trials:
        with Folder(trial.path).fetched() as folder:
            found |= {(trial.id, file.name): file.read_bytes() for file in files_under(folder)}
    return found


def kill(kind, cluster, driver, folder, chance, while_writing):
    """Kills a worker, a node or the driver, and returns whether that left half a checkpoint."""
    worker, node = chance.choice(running := cluster.workers())
    victims = {"worker": [worker], "node": node.family(), "driver": driver.family()[:1]}[kind]
    old = checkpoints(folder)[1]
    if while_writing and kind != "driver":  # either worker may be the one that writes
        victims += freeze_while_writing([process for process, _ in running], folder, old)
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    assert eventually(lambda: not any(is_alive(process) for process, _ in running))
    left_half = bool(checkpoints(folder)[1] - old)
    if kind == "node":
        cluster.kill_node(node)
        cluster.add_nodes()
    return left_half


@pytest.mark.parametrize(("place", "workers"), [("s3", 1), ("folder", 2)])
def test_no_fault_loses_a_run_or_changes_an_adapter(place, workers, bucket, s3, write_job, command, tmp_path):
    chance, counts = random.Random(f"{SEED} {place}"), Counter()
    store = Bucket(s3, bucket) if place == "s3" else Mount(tmp_path)
    job = write_job(
        tmp_path,
        output=store.output,
        lora={"dropout": 0.1},
        train={"batch_size": 4, "max_steps": STEPS, "checkpoint_every": 1, "eval_every": STEPS // 20},
        sweep={"search": "grid", "scheduler": "none", "space": {"lora.r": [2, 4]}},
        compute={"workers": workers, "groups": 1, "autoscale": True},
    )
    output = Folder(store.behind)
    folder = output / "job"
    with closing(store), Cluster(tmp_path) as cluster:
        cluster.add_nodes(2)

        def start(*overrides):
            environment = cluster.environment | store.environment
            return command(
                "run", job, *overrides, "--address", cluster.address, kind=OnTerminal, **environment
            )

        start("name=undisturbed", "train.checkpoint_every=null").finish()
        driver = start()
        for number, kind in enumerate(chance.sample(FAULTS, len(FAULTS))):
            goal = checkpoints(folder)[0] + chance.randint(3, 10)
            driver.until(lambda goal=goal: checkpoints(folder)[0] >= goal)
            time.sleep(chance.uniform(0, 0.1))
            saved = checkpoints(folder)[0]
            counts[kind] += 1
            if kind == "terminal":
                driver.close_terminal()
                driver.finish(130)
                assert json.loads(folder.read("result.json"))["status"] == "interrupted"
            elif kind == "store":
                with store.outage():
                    time.sleep(chance.choice(OUTAGE_SECONDS))
                goal, process = checkpoints(folder)[0] + 10, driver.process
                eventually(
                    lambda goal=goal, process=process: process.poll() or checkpoints(folder)[0] >= goal
                )
                if process.poll():
                    assert "Traceback" not in driver.finish(1).stderr
                    counts["outages that ended the command"] += 1
            else:
                counts["kills that left half a checkpoint"] += kill(
                    kind, cluster, driver, folder, chance, number % 2
                )
            assert checkpoints(folder)[0] >= saved, kind
            if kind == "driver" or driver.process.poll():
                driver.process.wait()
                driver = start()
        driver.finish()

    print(f"\nSeed {SEED}, {place}, {workers} to a trial: {dict(counts)}")
    disturbed, undisturbed = (orc.open_run(output.file(name)) for name in ("job", "undisturbed"))
    assert [trial.status for trial in disturbed.trials] == ["finished"] * 2
    assert adapters(disturbed) == adapters(undisturbed)
    for trial in disturbed.trials:
        assert without_times(metrics(disturbed, trial)) == without_times(metrics(undisturbed, trial))
    assert counts["kills that left half a checkpoint"]


def test_the_default_search_killed_at_three_random_moments_ends_as_an_unbroken_one(tiny, command, tmp_path):
    data = {"train": tiny_data.write_jsonl(tmp_path / "rows.jsonl", tiny_data.rows(200))}
    spec = {"output": "runs", "model": {"name": tiny()}, "data": data, "lora": {"dropout": 0.1}, "sweep": {}}
    (job := tmp_path / "job.json").write_text(json.dumps(spec | {"train": {"batch_size": 4}}))
    command("run", job, "name=unbroken").finish()
    unbroken, journal = orc.open_run(tmp_path / "runs/unbroken"), tmp_path / "runs/job/journal"

    chance, events = random.Random(SEED), len(list(Path(unbroken.path, "journal").iterdir()))
    moments = sorted(chance.sample(range(2, events - 3), 3))
    for moment in moments:
        driver = command("run", job)
        driver.until(lambda moment=moment: len(list(journal.glob("*.json"))) >= moment)
        time.sleep(chance.uniform(0, 0.5))
        for process in driver.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        driver.process.wait()
        assert orc.open_run(journal.parent).status == "interrupted"
    command("run", job).finish()

    print(f"\nSeed {SEED}: killed after events {moments} of {events}")
    broken = orc.open_run(journal.parent)
    assert leaderboard(broken) == leaderboard(unbroken) and broken.findings == unbroken.findings
    assert adapters(broken) == adapters(unbroken)
