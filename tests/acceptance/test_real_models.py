"""The main job on real models, as a user runs it. These download models and take minutes each."""

import csv
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from mlflow import MlflowClient

import orchestrator as orc
from tests.integration.replay import prepared
from tests.support import plain
from tests.support.processes import fresh_process_loss
from workers.data.shards import SplitReader

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parents[2]


def run_command(folder, *arguments, program=(sys.executable, "-m", "orchestrator")):
    done = subprocess.run(
        [*program, "run", *arguments, "--json"], cwd=folder, stdout=subprocess.PIPE, check=True
    )
    return orc.open_run(json.loads(done.stdout)["path"])


def assert_plain_peft_agrees(run, scratch):
    spec = orc.load_spec(Path(run.path, "spec.yaml"))
    held_out = prepared(spec).eval
    with Path(spec.data.train).open(newline="", encoding="utf-8") as file:
        answers = dict(list(csv.reader(file))[1:])
    rows = [
        {"system": spec.data.system, "prompt": example.prompt, "completion": answers[example.prompt]}
        for example in SplitReader(held_out).take(range(held_out.rows))
    ]
    loss = fresh_process_loss(Path(run.path, "adapter"), rows, scratch)
    assert loss == pytest.approx(run.best.eval_loss, rel=1e-5)


def test_the_quickstart_learns_its_task(tmp_path):
    run = run_command(tmp_path, ROOT / "configs/quickstart.yaml")
    assert len(run.samples) == 3 and run.best.eval_loss < run.base.eval_loss / 20
    assert [sample.after for sample in run.samples] == [sample.reference for sample in run.samples]
    assert_plain_peft_agrees(run, tmp_path)


def test_a_sweep_on_banking77_cuts_the_held_out_loss_to_a_fifth(public, tmp_path):
    data = public / "banking77/train.csv"
    run = run_command(tmp_path, ROOT / "configs/banking77.yaml", f"data.train={data}")
    assert len(run.trials) >= 4 and run.best.eval_loss < run.base.eval_loss / 5
    assert_plain_peft_agrees(run, tmp_path)
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    for trial in run.trials:
        assert client.get_run(trial.mlflow_run_id).data.metrics["kept_eval_loss"] == trial.eval_loss


def test_the_benchmarks_perplexity_equals_a_plain_calculation_on_distilgpt2(public, tmp_path):
    paragraphs = [
        one.strip("\n") for one in (public / "shakespeare/input.txt").read_text().split("\n\n")[:40]
    ]
    (tmp_path / "plays.txt").write_text("\n\n".join(paragraphs))
    found = orc.benchmark("distilbert/distilgpt2", only="perplexity", data=tmp_path / "plays.txt")
    expected, tokens = plain.perplexity("distilbert/distilgpt2", paragraphs)
    print(f"perplexity {found.perplexity}, plainly {expected}, on {tokens} tokens")
    assert (found.perplexity, found.data.tokens) == (pytest.approx(expected, rel=1e-5), tokens)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_from_another_folder(tmp_path, source):
    """The new environment borrows this one's dependencies, but not its link to the source tree."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run(
        [*pip, "--python", tmp_path / "venv/bin/python", "install", "--no-deps", requirement], check=True
    )
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "workers/runtime/ray_entry.py").is_file()

    (tmp_path / "job.yaml").write_text(
        f"model: {{name: distilbert/distilgpt2}}\ndata: {{train: {ROOT}/configs/reminders.csv}}\n"
        "train: {batch_size: 8}\nsweep: {space: {train.lr: [1e-3, 3e-3]}}\neval: {samples: 0}\n"
    )
    run = run_command(tmp_path, "job.yaml", program=[tmp_path / "venv/bin/orchestrator"])
    assert len(run.trials) == 2 and run.best.eval_loss < run.base.eval_loss
