"""Submitting and following, against a stand-in job server."""

import io
import json
import zipfile

import pytest
import ray
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.jobs.client import follow
from orchestrator.jobs.result_line import as_line
from orchestrator.results import Run
from orchestrator.run_folder.result import run_from_dict


@pytest.fixture
def job(write_job, tmp_path):
    return write_job(tmp_path, output="s3://bucket/runs")


def test_another_minor_version_of_ray_is_refused_before_anything_is_sent(server, job):
    major, minor, _ = ray.__version__.split(".")
    for server.ray_version in ("2.9.3", f"{major}.{int(minor) + 1}.0"):
        with pytest.raises(
            orc.InputError, match=rf"runs Ray {server.ray_version}, .* Ray {major}\.{minor}\."
        ):
            orc.submit(job, url=server.url)
    assert not server.uploads
    server.ray_version = f"{major}.{minor}.7"
    orc.submit(job, url=server.url)
    assert "job-specs/0000.json" in zipfile.ZipFile(io.BytesIO(server.uploads[0])).namelist()


@pytest.mark.parametrize("is_connected", [True, False])
def test_waiting_times_out_on_a_stalled_connection(server, is_connected):
    job = orc.open_job("a", url=server.url) if is_connected else orc.Job("a", server.url)
    server.stalls = True
    with pytest.raises(TimeoutError, match=r"has not ended after 0\.1 s"):
        job.wait(timeout=0.1)


def test_the_log_is_streamed_with_rays_headers_and_each_line_is_shown_once(server, monkeypatch):
    monkeypatch.setenv("RAY_JOB_HEADERS", '{"X-Gateway": "open"}')
    result = as_line([orc.InputError("Wrong.")]) + "\n"
    server.log = f"one\ntwo\nthree\n{result}for other readers\n"
    server.streams = [["one\ntw"], ["one\n", "two\nthree\n", result[:9], result[9:]]]
    shown = io.StringIO()
    (outcome,) = follow(orc.Job("a", server.url), echo=shown)
    assert (str(outcome), shown.getvalue().strip()) == ("Wrong.", "one\ntwo\nthree")
    asked = [request for request, _ in server.requests]
    assert (asked.count("GET /api/jobs/a/logs"), asked.count("GET /api/jobs/a/logs/tail")) == (1, 2)
    assert {headers.get("X-Gateway") for _, headers in server.requests} == {"open"}


@pytest.mark.parametrize("headers", ["Cookie: planted", '["planted"]', '{"planted": 1}'])
def test_malformed_headers_are_refused_and_not_repeated(server, monkeypatch, headers):
    monkeypatch.setenv("RAY_JOB_HEADERS", headers)
    with pytest.raises(orc.InputError, match="RAY_JOB_HEADERS is not") as refused:
        orc.open_job("a", url=server.url)
    assert "planted" not in str(refused.value)


def test_a_failed_push_keeps_its_exit_status_and_the_job_is_finished(server, job, trained):
    content = orc.open_run(trained.path).to_dict() | {"publish_errors": ["The Hub refused."]}
    server.log = as_line([Run.of(run_from_dict(content, content["path"]))]) + "\n"
    server.job = {"status": "FAILED", "driver_exit_code": 3}
    done = CliRunner().invoke(app, ["run", str(job), "--submit", server.url, "--json"])
    assert (done.exit_code, json.loads(done.stdout)["publish_errors"]) == (3, ["The Hub refused."])
    assert orc.open_job("a", url=server.url).status() == "finished"
    server.job["driver_exit_code"] = 1
    assert orc.open_job("a", url=server.url).status() == "failed"
