"""Hooks, against a local server. A run that trains is in integration/test_session.py."""

import json
import signal
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest
from huggingface_hub import HfApi, constants
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.driver import session as driver
from orchestrator.driver.hooks import actions
from orchestrator.run_folder.lock import lock_run
from tests.support.processes import free_port
from tests.support.receiver import Receiver
from workers.storage import Folder, files_under

SECRET = "planted-7f3a"
WEBHOOK, SPACE = {"type": "webhook", "url_env": "CHAT"}, {"type": "pause_space"}
ENDPOINT = {"type": "pause_endpoint", "endpoint": "team/trainer"}
NOTE, PAUSE = "/api/spaces/me/lab/discussions", "/api/spaces/me/lab/pause"


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with Receiver() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "INFERENCE_ENDPOINTS_ENDPOINT", f"{server.url}/v2")
        monkeypatch.setattr(actions, "RETRY_SECONDS", (0, 0))
        monkeypatch.setenv("CHAT", f"{server.url}/{SECRET}")
        monkeypatch.setenv("HF_TOKEN", f"hf_{SECRET}")
        monkeypatch.setenv("SPACE_ID", "me/lab")
        yield server


@pytest.fixture
def broken_job(tmp_path):
    """A job whose data is missing."""
    tree = {"name": "job", "output": tmp_path, "model": {"name": str(tmp_path)}}
    return lambda *hooks: tree | {"data": {"train": tmp_path / "gone.csv"}, "hooks": list(hooks)}


@pytest.fixture
def finished(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "stored/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "finished.json"


def fail(spec):
    with pytest.raises(orc.InputError, match=r"gone\.csv") as caught:
        orc.run(spec)
    return str(caught.value)


def paths(server):
    return [call.path for call in server.posts()]


def test_wrong_data_is_reported_and_then_billing_stops(server, broken_job):
    error = fail(broken_job(SPACE, WEBHOOK, WEBHOOK | {"when": ["finished"]}))
    assert paths(server) == [f"/{SECRET}", NOTE, PAUSE]
    sent, text = server.calls[0], f"job failed. {error}"
    facts = {"format": 1, "name": "job", "status": "failed", "path": None, "best": None, "error": error}
    assert (sent.body, sent.authorization) == (facts | {"text": text, "content": text}, None)


def test_the_hub_is_asked_as_its_own_client_asks(server, broken_job):
    fail(broken_job(SPACE, ENDPOINT))
    ours, server.calls, hub = server.posts(), [], HfApi(server.url)
    title, description = ours[0].body["title"], ours[0].body["description"]
    with suppress(KeyError):  # each, on reading the empty answer
        hub.create_discussion("me/lab", title, description=description, repo_type="space")
    with suppress(KeyError):
        hub.pause_space("me/lab")
    with suppress(KeyError):
        hub.pause_inference_endpoint("trainer", namespace="team")
    assert ours == server.posts() and len(ours) == 3


@pytest.mark.parametrize("private", [True, False])
def test_only_a_private_space_is_told_the_error(server, broken_job, private):
    server.answer = {"private": private}
    error = fail(broken_job(SPACE))
    assert (error in server.posts()[0].body["description"]) == private


@pytest.mark.parametrize(
    ("statuses", "tries", "printed"),
    [
        ([503, 429], 3, ""),
        ([500] * 3, 3, "answered 500"),
        ([404], 1, "answered 404"),
        ([302], 1, "answered 302"),
    ],
)
def test_a_busy_server_is_tried_again_and_a_refusing_one_is_not(
    server, broken_job, capsys, statuses, tries, printed
):
    server.statuses[f"/{SECRET}"] = statuses
    fail(broken_job(WEBHOOK))
    assert len(server.calls) == tries
    assert capsys.readouterr().err == (f"The webhook hook failed: the server {printed}.\n" if printed else "")


def test_no_failure_hides_the_result_holds_up_the_pause_or_shows_a_secret(
    server, broken_job, monkeypatch, capsys, caplog
):
    monkeypatch.setenv("CHAT", f"http://me:{SECRET}@127.0.0.1:{free_port()}/{SECRET}")
    monkeypatch.setattr(actions, "TIMEOUT_SECONDS", 0.3)
    server.statuses = {NOTE: [None] * 3, PAUSE: [403] * 3}
    fail(broken_job(WEBHOOK, SPACE, ENDPOINT))
    printed = capsys.readouterr().err + caplog.text
    assert "The webhook hook failed: the server could not be reached" in printed and SECRET not in printed
    assert "No note was left on me/lab" in printed
    assert "me/lab was not paused, and is still billed: the server answered 403." in printed
    assert paths(server)[-1] == "/v2/endpoint/team/trainer/pause"


def test_a_redirected_pause_is_not_taken_for_a_success(server, broken_job, capsys):
    server.statuses[PAUSE] = [302]
    fail(broken_job(SPACE))
    assert "is still billed: the server answered 302." in capsys.readouterr().err


def test_a_machine_that_loads_its_models_offline_is_paused_too(server, broken_job, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fail(broken_job(SPACE))
    assert paths(server) == [NOTE, PAUSE]


def test_a_missing_variable_is_reported_at_the_start(broken_job, monkeypatch, capsys):
    monkeypatch.delenv("CHAT")
    monkeypatch.delenv("SPACE_ID")
    fail(broken_job(WEBHOOK, SPACE))
    assert capsys.readouterr().err.splitlines()[:2] == [
        "The webhook hook will not work: CHAT is not set.",
        "The pause_space hook will not work: SPACE_ID is not set, and the hook names no space.",
    ]


def test_several_jobs_each_report_and_pause_once(server, broken_job):
    with pytest.raises(orc.InputError):
        orc.run_all([broken_job(SPACE, WEBHOOK) | {"name": name} for name in "ab"])
    assert paths(server) == [f"/{SECRET}"] * 2 + [NOTE, PAUSE]
    assert server.posts()[2].body["description"].startswith("a failed.\n\nb failed.")


def test_sigterm_before_training_is_an_interruption(server, broken_job, monkeypatch):
    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(driver, "make_requests", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        orc.run(broken_job(SPACE, WEBHOOK | {"when": ["interrupted"]}))
    assert [call.body["text"] for call in server.calls] == ["job was interrupted."]
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_run_that_another_process_has_is_not_paused_by_any_job(server, finished):
    held = orc.load_spec(finished, {"hooks": [WEBHOOK, SPACE]})
    unwritable = orc.load_spec(held, {"name": "other", "output": finished / "runs"})
    with lock_run(Folder(str(finished.parent / "runs/finished"))):
        assert [type(error) for error in orc.run_all([held, unwritable])] == [orc.RunError, orc.InputError]
    assert [call.body["name"] for call in server.calls] == ["other"]


def test_a_job_that_is_to_keep_the_machine_keeps_it(server, broken_job):
    with pytest.raises(orc.InputError):
        orc.run_all([broken_job(SPACE), broken_job(SPACE | {"when": ["finished"]}) | {"name": "other"}])
    assert server.calls == []


def test_a_pause_that_is_answered_with_sigterm_hides_nothing(broken_job, monkeypatch, capsys):
    monkeypatch.setitem(actions.PAUSES, "pause_space", lambda *_: signal.raise_signal(signal.SIGTERM))
    error = fail(broken_job(SPACE))
    assert capsys.readouterr().err == f"job failed. {error}\nPausing me/lab.\n"


@pytest.mark.slow
def test_a_run_that_had_finished_only_pauses_and_stores_no_secret(server, finished):
    done = CliRunner().invoke(app, ["run", str(finished), f"hooks={json.dumps([WEBHOOK, SPACE])}", "--json"])
    assert (done.exit_code, json.loads(done.stdout)["path"]) == (0, str(finished.parent / "runs/finished"))
    assert paths(server) == [PAUSE] and done.stderr.endswith("Pausing me/lab.\n")
    assert orc.load_spec(finished.parent / "runs/finished/spec.yaml").hooks[0].url_env == "CHAT"
    assert not [file for file in files_under(finished.parent) if SECRET.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (WEBHOOK, "hooks must be a list such as"),
        ([f"https://{SECRET}"], "hooks must be a list such as"),
        ([WEBHOOK, {"type": "pause-space"}], "hooks entry 2 has no known type. Use pause_space."),
        ([{"type": "webhook"}], "needs url_env to be the name of the variable"),
        (
            [{"type": "webhook", "url_env": f"https://{SECRET}"}],
            "needs url_env to be the name of the variable",
        ),
        ([{"type": "webhook", "url": f"https://{SECRET}"}], "has url, which a webhook hook does not take"),
        ([SPACE | {"endpoint": "a/b"}], "has endpoint, which a pause_space hook does not take"),
        ([SPACE | {"space": "../models/x"}], "needs space to be owner/name"),
        ([SPACE | {"when": "finished"}], "needs when to be a list with any of finished, failed, interrupted"),
        ([SPACE | {"when": []}], "needs when to be a list"),
    ],
)
def test_a_wrong_hook_is_refused_without_quoting_it(broken_job, hooks, message):
    with pytest.raises(orc.InputError, match=message) as caught:
        orc.load_spec(broken_job() | {"hooks": hooks})
    assert SECRET not in str(caught.value)
