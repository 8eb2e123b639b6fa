"""Hooks, against a local server. A run that trains is in integration/test_session.py."""

import json
import signal
import tarfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.driver import session as driver
from orchestrator.driver.hooks import HookRunner, actions, disk
from orchestrator.driver.request import make_requests
from orchestrator.run_folder.lock import lock_run
from tests.support.processes import free_port
from tests.support.receiver import Receiver
from workers.errors import StoreError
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
        monkeypatch.setenv("CHAT", f"{server.url}/{SECRET}")
        monkeypatch.setenv("HF_TOKEN", f"hf_{SECRET}")
        monkeypatch.setenv("SPACE_ID", "me/lab")
        yield server


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Lists the seconds that the HTTP libraries would have waited between tries."""
    seconds = []
    clock = SimpleNamespace(sleep=seconds.append)
    monkeypatch.setattr("urllib3.util.retry.time", clock)
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    return seconds


@pytest.fixture
def mount(monkeypatch):
    """mount(folder, "nfs4") makes it seem to be such a file system."""
    mounts = [SimpleNamespace(mountpoint="/", fstype="overlay")]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    return lambda folder, kind: mounts.append(SimpleNamespace(mountpoint=str(folder), fstype=kind))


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
    fail(broken_job(SPACE, WEBHOOK, WEBHOOK | {"when": ["finished"]}))
    assert paths(server) == [f"/{SECRET}", NOTE, PAUSE]
    sent, error = server.calls[0], "Its spec, data or model was refused."
    facts = {"format": 1, "name": "job", "status": "failed", "path": None, "best": None, "error": error}
    facts |= {"mrkdwn": False, "allowed_mentions": {"parse": []}}
    summaries = dict.fromkeys(("text", "content"), f"job failed. {error}")
    assert (sent.body, sent.authorization) == (facts | summaries, None)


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


@pytest.mark.parametrize("kind", [orc.InputError, orc.RunError, StoreError, KeyError])
def test_an_errors_words_reach_only_the_terminal(server, broken_job, capsys, kind):
    server.answer = {"private": True}
    with pytest.raises(kind), HookRunner([orc.load_spec(broken_job(WEBHOOK, SPACE))]):
        raise kind("line 3: my card ends in 4417")
    assert paths(server) == [f"/{SECRET}", NOTE, PAUSE] and "card ends" not in repr(server.calls)
    assert "my card ends in 4417" in capsys.readouterr().err


def test_a_runs_name_mentions_nobody_and_is_no_markup(server, broken_job):
    fail(broken_job(WEBHOOK, SPACE) | {"name": "@here <!channel> [a](b.example) **c**"})
    message, note, _ = (call.body for call in server.posts())
    assert message["text"].startswith("@\u200bhere &lt;!channel&gt; [a](b.example) **c** failed.")
    assert message["content"].startswith(
        "@\u200bhere \\<!channel\\> \\[a\\](b.example) \\*\\*c\\*\\* failed."
    )
    shown = MarkdownIt().render(note["description"])
    assert shown.startswith("<p>@\u200bhere &lt;!channel&gt; [a](b.example) **c** failed.")
    assert "here" not in note["title"]


@pytest.mark.parametrize(
    ("hook", "path"), [(WEBHOOK, f"/{SECRET}"), (SPACE, PAUSE), (ENDPOINT, "/v2/endpoint/team/trainer/pause")]
)
def test_a_server_that_asks_for_a_wait_gets_it(server, broken_job, waits, capsys, hook, path):
    server.statuses[path], server.headers = [429], {"Retry-After": "37"}
    fail(broken_job(hook))
    assert paths(server)[-2:] == [path, path] and len(waits) == 1 and 37 <= waits[0] <= 38
    assert "billed" not in capsys.readouterr().err


@pytest.mark.parametrize("hook", [SPACE, ENDPOINT, SPACE | {"when": ["interrupted"]}])
def test_a_pause_that_would_erase_the_result_is_refused(server, write_job, tmp_path, mount, hook):
    with pytest.raises(orc.InputError, match=r"a pause erases this machine's disk.*Set hub\.repo"):
        orc.run(write_job(tmp_path, hooks=[hook]))
    assert server.calls == [] and not (tmp_path / "runs").exists()


def test_a_job_without_the_hook_is_not_erased_by_anothers(server, write_job, tmp_path, mount):
    mount(tmp_path / "volume", "nfs4")
    plain = orc.load_spec(write_job(tmp_path))
    pausing = orc.load_spec(plain, {"name": "other", "output": tmp_path / "volume", "hooks": [SPACE]})
    with pytest.raises(orc.InputError, match="job would be only there"):
        orc.run_all([pausing, plain])
    assert server.calls == []


def test_a_pause_that_would_erase_a_registered_model_is_refused(write_job, tmp_path, mount):
    def check(settings):
        spec = orc.load_spec(
            write_job(tmp_path), {"hub.repo": "me/tuned", "tracking.register": "m"} | settings
        )
        disk.check_nothing_is_erased(make_requests([spec]))

    mount(volume := tmp_path / "volume", "nfs4")
    check({"output": volume})
    check({"tracking.uri": "http://mlflow:5000"})
    own_disk, attached = (f"sqlite:///{folder}/mlflow.db" for folder in (tmp_path, volume))
    for settings in ({}, {"tracking.uri": attached}, {"output": volume, "tracking.uri": own_disk}):
        with pytest.raises(orc.InputError, match="where job would be registered"):
            check(settings)


def test_only_s3_and_attached_volumes_outlast_the_machine(tmp_path, mount):
    for folder, kind in {"/data": "xfs", "/mnt/a": "fuse.hf", "/mnt/b": "nfs4", "/mnt/b/c": "tmpfs"}.items():
        mount(folder, kind)
    mount("/scratch", "ext4")
    (tmp_path / "link").symlink_to("/mnt/b")
    lasting = ["s3://b/runs", "/data/runs", "/mnt/a", "/mnt/b/runs", str(tmp_path / "link/runs")]
    erased = ["/app/runs", "/database", "/mnt/b/c/runs", "/scratch/runs", str(tmp_path)]
    assert list(filter(disk.outlasts_machine, lasting + erased)) == lasting


@pytest.mark.parametrize("error", [orc.RunError("It broke."), KeyboardInterrupt()])
@pytest.mark.parametrize("on_volume", [False, True])
def test_a_run_that_ends_early_keeps_the_machine_that_has_its_checkpoints(
    server, finished, mount, capsys, error, on_volume
):
    if on_volume:
        mount(finished.parent, "nfs4")
    hook = SPACE | {"when": ["failed", "interrupted"]}
    spec = orc.load_spec(finished, {"hooks": [hook], "hub.repo": "me/tuned"})
    with pytest.raises(type(error)), HookRunner([spec]):
        raise error
    assert (PAUSE in paths(server)) == on_volume
    assert ("still billed: its disk has the only copy of" in capsys.readouterr().err) != on_volume


def test_an_earlier_run_that_is_only_on_the_disk_is_named_at_the_start(server, finished, mount):
    spec = orc.load_spec(finished, {"name": "later", "hooks": [SPACE], "hub.repo": "me/tuned"})
    with pytest.raises(orc.InputError, match=r"has the only copy of .*/runs/finished\."):
        orc.run(spec)
    assert server.calls == []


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
    server.headers = {"X-Error-Message": f"hf_{SECRET} cannot manage this Space"}
    caplog.set_level("DEBUG", "urllib3")
    fail(broken_job(WEBHOOK, SPACE, ENDPOINT))
    printed = capsys.readouterr().err + caplog.text
    assert "The webhook hook failed: the server could not be reached" in printed and SECRET not in printed
    assert "No note was left on me/lab" in printed
    assert (
        "me/lab was not paused, and is still billed: 403 Forbidden: *** cannot manage this Space" in printed
    )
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
    assert [line[:9] for line in server.posts()[2].body["description"].split("\n\n")[:2]] == [
        "a failed.",
        "b failed.",
    ]


def test_sigterm_before_training_is_an_interruption(server, broken_job, monkeypatch):
    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(driver, "make_requests", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        orc.run(broken_job(SPACE, WEBHOOK | {"when": ["interrupted"]}))
    assert [call.body["text"] for call in server.calls] == ["job was interrupted."]
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_run_that_another_process_has_is_not_paused_by_any_job(server, finished, mount):
    mount(finished.parent, "nfs4")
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
def test_a_run_that_had_finished_only_pauses_and_stores_no_secret(server, finished, mount):
    mount(finished.parent, "nfs4")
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
