"""MLflow's files: when they are sent, and what a store that is slow or refuses them holds back."""

import json
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.driver.maintenance import caught_up
from orchestrator.driver.outcomes import exit_code
from orchestrator.jobs.result_line import as_line, from_log
from orchestrator.run_folder.lock import CANCEL
from orchestrator.run_folder.result import Scores
from orchestrator.tracking import Tracker, impatient_client, is_behind, tracker
from orchestrator.tracking.sync import PARENT
from tests.support.commands import eventually
from workers.errors import InputError, RunError
from workers.storage import Folder

pytestmark = pytest.mark.slow

WEIGHTS = "adapter_model.safetensors"


class _Uploads(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.answer(self.path)
        if status == 200:
            self.server.received.append(self.path)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(client):
    """Takes the artifacts of the experiment `job`. Its `answer` gives the status for a path."""
    with impatient_client(), ThreadingHTTPServer(("127.0.0.1", 0), _Uploads) as server:
        server.received, server.answer = [], lambda path: 200
        client.create_experiment("job", f"http://127.0.0.1:{server.server_port}/files")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def with_trials(run, *statuses):
    trials = [replace(run.best, id=f"t{n:03d}", status=status) for n, status in enumerate(statuses, 1)]
    return replace(run, trials=trials, best=trials[0])


def weights_in(paths):
    return [path for path in map(str, paths) if path.endswith(WEIGHTS)]


def test_every_number_arrives_before_any_file_and_a_refused_one_holds_back_no_other(
    finished, client, output, proxy
):
    spec, folder, notes, seen = finished("job", {"tracking.register": "m"}), Folder(f"{output}/job"), [], []
    run = replace(with_trials(orc.open_run(folder.path), *["finished"] * 3), start=Scores(7.0))
    first = Tracker(folder, spec, "id", None, notes.append)

    def refuse_one(path):
        seen.append(seen[-1] if seen else [found.info.status for found in client.search_runs(["1"])])
        return 413 if first.ids["t002"] in path or path.endswith("spec.yaml") else 200

    proxy.answer = refuse_one
    assert first.finish(run, {}).uri == "models:/m/1"
    assert seen[0] == ["FINISHED"] * 4
    assert client.get_run(first.ids[PARENT]).data.metrics["start_eval_loss"] == 7.0
    assert len(weights_in(proxy.received)) == 3 and "413" in notes[-1] and is_behind(folder)

    proxy.received, proxy.answer = [], lambda path: 200
    Tracker(folder, spec, "id", None, notes.append).finish(run, {})
    assert weights_in(proxy.received) == [f"/files/{first.ids['t002']}/artifacts/adapter/{WEIGHTS}"]
    assert not is_behind(folder)


def test_an_upload_may_take_longer_than_another_request(finished, output, proxy, monkeypatch):
    monkeypatch.setattr(tracker, "_STOP_CHECK_SECONDS", 0.01)
    proxy.answer = lambda path: time.sleep(0.5 if path.endswith("spec.yaml") else 0) or 200
    spec, folder = finished("job"), Folder(f"{output}/job")
    run = orc.open_run(folder.path)
    with monkeypatch.context() as impatient:
        impatient.setattr(tracker, "_UPLOAD_SECONDS", 0.2)
        Tracker(folder, spec, "id", None, print).finish(run, {})
    assert is_behind(folder)
    monkeypatch.setattr(tracker, "REQUEST_SECONDS", 0.2)
    Tracker(folder, spec, "other", None, print).finish(replace(run, status="interrupted"), {})
    assert is_behind(folder)  # since Ctrl-C waits no longer for a file than for a metric
    Tracker(folder, spec, "id", None, print).finish(run, {})
    assert not is_behind(folder)


def test_cancel_waits_for_no_upload_and_status_sends_the_rest(finished, output, proxy, monkeypatch):
    monkeypatch.setattr(tracker, "_STOP_CHECK_SECONDS", 0.01)
    spec, folder, returned = (
        finished("job", {"tracking.register": "m"}),
        Folder(f"{output}/job"),
        threading.Event(),
    )

    def cancel_and_stall(path):
        folder.write(CANCEL, b"")
        returned.wait(60)
        return 413

    proxy.answer = cancel_and_stall
    run = orc.run(spec)
    returned.set()
    assert run.status == "finished" and "was stopped" in run.publish_errors["tracking.register"]
    proxy.answer = lambda path: 200
    assert caught_up(run.path).registered_model == "models:/m/1" and not is_behind(folder)


def test_weights_are_sent_once_though_a_trial_is_set_aside_and_goes_on(finished, client, output, proxy):
    spec, folder = finished("job", {"tracking.register": "m"}), Folder(f"{output}/job")
    run = orc.open_run(folder.path)
    halfway = with_trials(run, "stopped", *["finished"] * 5)
    live = Tracker(folder, spec, "id", None, print)
    live.sync_soon(replace(halfway, status="running"), {})
    live.start()
    eventually(lambda: len(live.ids) == 7, pause=0.05)
    live.finish(replace(halfway, status="interrupted"), {})
    for _ in range(2):
        Tracker(folder, spec, "id", None, print).finish(with_trials(run, *["finished"] * 6), {})
        assert len(weights_in(proxy.received)) == 6 + 1  # and the registered model


def test_a_failed_registration_has_an_exit_status_of_its_own(finished, client, output, proxy):
    (file := output / "job.json").write_text(finished("job").model_dump_json())
    proxy.answer = lambda path: 413 if path.endswith(WEIGHTS) else 200
    assert CliRunner().invoke(app, ["run", str(file)]).exit_code == 0
    done = CliRunner().invoke(app, ["run", str(file), "tracking.register=m", "--json"])
    result = json.loads(done.stdout)
    assert (done.exit_code, result["status"], result["registered_model"]) == (3, "finished", None)
    assert "413" in result["publish_errors"]["tracking.register"] and "registering it failed" in done.stderr

    run = orc.open_run(result["path"])
    assert exit_code(from_log(as_line([run]))) == 3  # as the client of a submitted job reads it
    assert [exit_code([run, error]) for error in (RunError(), InputError())] == [1, 2]
    proxy.answer = lambda path: 200
    assert exit_code([caught_up(run.path)]) == 0 and client.get_model_version("m", "1")


def test_an_artifact_root_in_s3_gets_the_weights_and_the_model(finished, client, bucket):
    client.create_experiment("job", f"{bucket}/mlflow")
    run = orc.run(finished("job", {"tracking.register": "m"}))
    stored = Folder(f"{bucket}/mlflow/{run.best.mlflow_run_id}/artifacts")
    assert run.registered_model == "models:/m/1" and stored.has(f"model-{run.best.steps}/MLmodel")
    assert stored.read(f"adapter/{WEIGHTS}") == Path(run.best.path, WEIGHTS).read_bytes()
