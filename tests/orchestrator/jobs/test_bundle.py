"""What a submitted job takes with it, and what is refused before anything is sent."""

import shutil
import zipfile

import pytest
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.jobs.bundle import SPECS, Bundle
from orchestrator.run_folder.fingerprint import content_digests
from tests.support.processes import free_port
from workers.data.sources import find_sources


def unpacked(spec, folder):
    bundle = Bundle([spec])
    bundle.write(folder / "job.zip")
    zipfile.ZipFile(folder / "job.zip").extractall(folder / "there")
    return bundle, folder / "there" / SPECS / "0000.json"


def test_a_bundle_is_the_same_run_without_the_files_it_came_from(write_job, tmp_path, monkeypatch):
    (here := tmp_path / "here [1]").mkdir()
    (here / "scores.py").write_text("def one(completions): return [1] * len(completions)")
    (here / "my_scores.py").write_text("def two(completions): return [2] * len(completions)")
    (here / "chat.jinja").write_text("{{ messages }}")
    monkeypatch.syspath_prepend(here)
    monkeypatch.chdir(here)
    metrics = [{"function": "scores.py:one"}, {"function": "my_scores:two"}]
    settings = {"data.train": "*.jsonl", "eval.metrics": metrics, "model.chat_template": "chat.jinja"}
    spec = orc.load_spec(write_job(here), settings)
    before = content_digests(spec, find_sources(spec.data))
    bundle, file = unpacked(spec, tmp_path)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(here)
    monkeypatch.syspath_prepend(tmp_path / "there")
    sent = orc.load_spec(file)
    assert content_digests(sent, find_sources(sent.data)) == before
    assert (sent.name, sent.output, bundle.left) == (spec.name, spec.output, [spec.model.name])
    assert (tmp_path / "there/orchestrator/reporting/templates/report.html").is_file()


def test_entries_keep_their_settings_and_the_hub_is_left_to_the_cluster(write_job, tmp_path):
    entries = [{"path": f"{tmp_path}/*.jsonl", "share": 0.5, "format": {"prompt": "{prompt}?"}}]
    entries += [{"path": "hf://datasets/me/rows", "split": "test"}]
    _, file = unpacked(orc.load_spec(write_job(tmp_path), {"data.train": entries}), tmp_path)
    files, hub = orc.load_spec(file).data.entries("train")
    assert (files.share, files.format.prompt, len(files.paths)) == (0.5, "{prompt}?", 2)
    assert all(path.startswith(f"{tmp_path}/there/") for path in files.paths)
    assert (hub.paths, hub.split) == (["hf://datasets/me/rows"], "test")
    assert (tmp_path / "there/workers/model/templates/chatml.jinja").is_file()


def test_large_files_and_the_clusters_own_stay_where_they_are(write_job, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.jobs.bundle.MAX_BYTES", 10)
    spec = orc.load_spec(write_job(tmp_path), {"data.eval": "/mnt/cluster/only/*.csv"})
    bundle, file = unpacked(spec, tmp_path)
    assert bundle.left[1:] == [spec.data.eval, spec.data.train]
    assert orc.load_spec(file).data.train == [spec.data.train]
    with pytest.raises(orc.InputError, match=r"Did you mean train\.jsonl"):
        Bundle([orc.load_spec(spec, {"data.train": tmp_path / "trian.jsonl"})])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "127.0.0.1:6379"}, "url must be the Ray dashboard's"),
        ({"runtime_env": {"working_dir": "."}}, "has working_dir"),
        ({"runtime_env": {"env_vars": {"HF_TOKEN": "x"}}}, "has a secret in HF_TOKEN"),
        ({"runtime_env": {"py_modules": ["https://me:pw@host/a.zip"]}}, "has a secret in py_modules"),
        ({}, "Ray Jobs does not answer at http://127.0.0.1"),
    ],
)
def test_a_submission_that_cannot_work_says_why(write_job, tmp_path, options, message):
    job = write_job(tmp_path, output="s3://bucket/runs")
    with pytest.raises(orc.OrchestratorError, match=message):
        orc.submit(job, **{"url": f"http://127.0.0.1:{free_port()}"} | options)


@pytest.mark.parametrize("flags", [["--no-wait"], ["--runtime-env=a"], ["--submit=a", "--address=b"]])
def test_no_flag_is_ignored(flags):
    refused = CliRunner().invoke(app, ["run", "job.yaml", *flags])
    assert refused.exit_code == 2 and "--submit" in refused.stderr
