"""Pushing, with the real client and a stand-in for the Hub. A run that trains is in integration."""

import json
import threading
from pathlib import Path

import pytest
import yaml
from huggingface_hub import get_session, set_client_factory
from huggingface_hub.utils._http import default_client_factory
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.hub.client import Repository
from orchestrator.hub.metrics import MetricsUploader
from tests.support import tiny as tiny_data
from tests.support.finished import card_output, finished_run
from tests.support.hub import FINE_READER, FINE_WRITER, READER, WRITER
from tests.support.local import EVAL_ROWS, TRAIN_ROWS
from tests.support.served import TEMPLATE
from workers.sections import Hub

COMMON = {".gitattributes", "README.md", "spec.yaml", "generation.json", "chat_template.jinja"}
COMMON |= {"tokenizer.json", "tokenizer_config.json", "generation_config.json", ".pushed.json"}


def test_it_is_private_repeatable_and_holds_no_checkpoint_row_or_token(trained, hub):
    done = CliRunner().invoke(app, ["push", trained.path, "me/tuned"])
    assert done.stdout == f"Pushed to {hub.url}/me/tuned (private).\n", done.stderr
    files = hub.files("me/tuned")
    assert "me/tuned" in hub.tokens
    assert files.keys() == COMMON | {"adapter_config.json", "adapter_model.safetensors"}
    for secret in (WRITER, *(row["prompt"] for row in TRAIN_ROWS + EVAL_ROWS)):
        assert not any(secret.encode() in content for content in files.values())
    assert orc.Spec.model_validate(yaml.safe_load(files["spec.yaml"])).train.lr == 0.02
    orc.push(trained, "me/tuned")
    assert hub.messages == ["Upload job"]

    orc.push(trained, "me/tuned", merge=True)
    assert hub.files("me/tuned").keys() == COMMON | {"config.json", "model.safetensors"}


@pytest.mark.parametrize("merge", [False, True])
def test_the_card_has_the_facts_and_a_program_that_works(trained, hub, capsys, merge):
    commit = hub.commits["team/base", "main"][0]
    hub.commit("team/base", {"config.json": "a later commit, which must not be used"})
    orc.push(trained, "me/tuned", merge=merge)
    card = hub.files("me/tuned")["README.md"].decode()
    scores = f"{trained.base.eval_loss:.4f} before, {trained.best.eval_loss:.4f} after"
    for fact in ("base_model: team/base", commit, "7 to train on, 7 held out", "| Rank | 3 |", scores):
        assert fact in card
    assert yaml.safe_load(hub.files("me/tuned")["spec.yaml"])["model"]["revision"] == commit
    assert (
        card_output(card, capsys) == trained.generate("Hello") == orc.open_model("me/tuned").generate("Hello")
    )


def test_a_system_prompt_and_tools_from_the_rows_go_only_to_a_private_repository(trained, hub, tmp_path):
    texts = {"system": "Ledger 4471", "tools": [{"type": "function", "function": {"name": "wire_funds"}}]}
    tiny_data.tokenizer(TEMPLATE).save_pretrained(tmp_path)
    settings = {"model.chat_template": str(tmp_path / "chat_template.jinja"), "data.system": "Unused"}
    settings["data.columns"] = {name: name for name in texts}
    rows = [[row | texts for row in split] for split in (TRAIN_ROWS, EVAL_ROWS)]
    run = finished_run("team/base", tmp_path, settings | {"train.max_steps": 1}, *rows, reads_files=True)

    def holders(repo, text):
        return {name for name, content in hub.files(repo).items() if text.encode() in content}

    orc.push(run, "me/closed")
    orc.push(run, "me/open", private=False)
    for text in ("Ledger 4471", "wire_funds"):
        assert holders("me/closed", text) == {"README.md", "chat_template.jinja", "generation.json"}
        assert not holders("me/open", text)
    assert holders("me/open", "lack the system prompt and tools") == {"README.md"}
    orc.push(trained, "me/from-spec", private=False)
    assert "chat_template.jinja" in holders("me/from-spec", 'Say \\"sun')


def test_visibility_is_never_changed_or_mistaken(trained, hub):
    orc.push(trained, "me/open", private=False)
    orc.push(trained, "me/closed")
    assert hub.tokens.keys() == {"me/closed"}
    for repo, private, message in (("me/open", True, "is public"), ("me/closed", False, "is private")):
        with pytest.raises(orc.InputError, match=message):
            orc.push(trained, repo, private=private, merge=True)
    assert len(hub.messages) == 2


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("", "me/tuned", "needs a Hugging Face token"),
        ("hf_expired", "me/tuned", "refuses this token"),
        (READER, "me/tuned", "can only read"),
        (READER, "me/there", "This token has no write permission here"),
        (FINE_READER, "me/there", "This token has no write permission here"),
        (FINE_READER, "me/tuned", "cannot write to the repositories of me"),
        (FINE_WRITER, "you/tuned", "cannot write to the repositories of you"),
        (FINE_WRITER, "me/tuned", "The base model is the folder .* Set hub.merge: true"),
        (WRITER, "you/tuned", "Use the owner me"),
    ],
)
def test_a_push_that_cannot_work_is_reported_before_training(
    write_job, tmp_path, monkeypatch, hub, token, repo, message
):
    hub.commit("me/there", {".gitattributes": ""})
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(orc.InputError, match=message):
        orc.run(write_job(tmp_path, hub={"repo": repo}))
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_failed_push_leaves_the_run_whole_and_its_machine_on(tmp_path, hub, monkeypatch):
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [])
    run = finished_run("team/base", tmp_path)
    keys = {
        "hub.repo": "me/tuned",
        "hub.metrics": True,
        "hooks": [{"type": "pause_space", "space": "me/lab"}],
    }
    spec = orc.load_spec(f"{run.path}/spec.yaml", keys)
    weights = Path(run.path, "adapter/adapter_model.safetensors")
    before, hub.on_commit = weights.read_bytes(), lambda: 500
    (tmp_path / "again.json").write_text(spec.model_dump_json())
    done = CliRunner().invoke(app, ["run", str(tmp_path / "again.json"), "--json"])
    again, printed = json.loads(done.stdout), done.stderr
    assert (done.exit_code, list(again["publish_errors"])) == (3, ["hub.repo"])
    assert (again["path"], again["status"], weights.read_bytes()) == (run.path, "finished", before)
    assert "was not pushed" in printed and "was not paused" in printed and WRITER not in printed
    assert "/api/spaces/me/lab/pause" not in hub.paths

    hub.on_commit = lambda: None
    assert orc.run(spec).publish_errors == {}
    assert (
        hub.files("me/tuned")["metrics/t001.jsonl"]
        == Path(run.path, "trials/t001/metrics.jsonl").read_bytes()
    )
    assert hub.paths[-1] == "/api/spaces/me/lab/pause"


def test_metrics_go_up_at_most_every_ten_minutes_and_never_hold_training_up(hub):
    clock, notes, released = [0], [], threading.Event()
    uploader = MetricsUploader(Hub(repo="me/tuned", metrics=True), notes.append, lambda: clock[0])
    hub.on_commit = lambda: None if released.wait(60) else 500
    for step, clock[0] in enumerate([0, 300, 599, 600, 1199], 1):
        uploader.offer({"t001": [{"step": step}]})
        assert released.is_set() or not hub.messages
        released.set()
        uploader.wait()
    assert len(hub.messages) == 2 and json.loads(hub.files("me/tuned")["metrics/t001.jsonl"]) == {"step": 4}
    hub.on_commit, clock[0] = lambda: 500, 1200
    uploader.offer({"t001": [{"step": 6}]})
    uploader.wait()
    assert len(notes) == 1 and "training goes on" in notes[0]


def test_the_repository_is_not_inherited_and_no_key_is_ignored(write_job, tmp_path):
    base = write_job(tmp_path, hub={"repo": "me/tuned", "merge": True})
    assert orc.load_spec({"extends": base}).hub == Hub()
    assert orc.load_spec({"extends": base, "hub": {"repo": "me/other"}}).hub.merge
    for hub, message in (({"merge": True}, "names no repository"), ({"repo": "tuned"}, "owner/name")):
        with pytest.raises(orc.InputError, match=message):
            orc.load_spec(base, {"hub": hub})


def test_a_later_push_leaves_nothing_of_an_earlier_one(trained, tmp_path, hub):
    run = finished_run(
        "team/base", tmp_path, {"model.chat_template": "none", "tracking.tags": {"team": "inside"}}
    )
    for pushed in (trained, run):
        orc.push(pushed, "me/tuned")
    assert b"inside" not in hub.files("me/tuned")["spec.yaml"]
    loss = orc.evaluate("me/tuned", data=EVAL_ROWS).scores["eval_loss"].tuned.value
    assert loss == pytest.approx(run.best.eval_loss, rel=1e-5)
    Path(run.best.path, "adapter_model.safetensors").write_bytes(b"cut off")
    with pytest.raises(orc.InputError, match="no whole adapter_model"):
        orc.push(run, "me/tuned")


def test_a_silent_hub_is_given_up_on(trained, hub, monkeypatch):
    monkeypatch.setattr("orchestrator.hub.client._UPLOAD_SECONDS", 1)
    over = threading.Event()
    hub.on_commit = lambda: None if over.wait(60) else 500
    with pytest.raises(orc.RunError, match="timed out"):
        orc.push(trained, "me/tuned")
    over.set()


@pytest.fixture
def own_client():
    """Installs a client factory as a user would. Lists the path and read time-out of each request."""
    answered = []

    def record(response):
        answered.append((response.url.path, response.request.extensions["timeout"]["read"]))

    def factory():
        client = default_client_factory()
        client.event_hooks["response"].append(record)
        return client

    set_client_factory(factory)
    yield answered
    set_client_factory(default_client_factory)


def test_a_users_own_client_is_used_and_has_our_time_out_only_meanwhile(hub, own_client):
    Repository("me/tuned", private=True).commit({"model.safetensors": b"weights"}, "Upload")
    assert ("/large", 300) in own_client  # which the client sends from a thread of its own
    assert all(seconds for _, seconds in own_client)
    get_session().get(f"{hub.url}/api/whoami-v2")
    assert own_client[-1] == ("/api/whoami-v2", None)


def test_a_call_that_ends_leaves_another_threads_time_out_in_place(hub, own_client):
    repository = Repository("me/tuned", private=True)

    def meanwhile():  # in the server's thread, while the commit waits for its answer
        repository.check(None)
        get_session().get(f"{hub.url}/meanwhile")

    hub.on_commit = meanwhile
    repository.commit({"notes.txt": b"text"}, "Upload")
    assert ("/meanwhile", 300) in own_client
