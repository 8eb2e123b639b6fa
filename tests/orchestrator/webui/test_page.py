"""What a visitor to the page can and cannot reach. The page in a browser is in integration."""

import json
import os
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests

import orchestrator as orc
from orchestrator.webui.column_mapping import DataFile, find_mapping, propose_task
from orchestrator.webui.form import Form, spec_tree
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_processes import RunProcesses
from tests.support.processes import free_port
from tests.support.tiny_vision import noise

FORM = Form(
    **{"model": "team/base", "path": "rows.csv", "columns": {"prompt": "text", "completion": "label"}},
    **{"rank": 4, "alpha": 8, "learning_rate": "1e-3", "epochs": "1", "batch_size": 2, "max_rows": 0},
)
# Of the installed Gradio's routes, by method.
OPEN_ROUTES = {
    "HEAD": "/ /gradio_api/file={path_or_url:path}",
    "POST": "/login /gradio_api/queue/join /gradio_api/upload",
    "GET": """
        / /config /logout /theme.css /favicon.ico /manifest.json /assets/{path:path} /static/{path:path}
        /svelte/{path:path} /gradio_api/startup-events /gradio_api/info /gradio_api/queue/data
        /gradio_api/heartbeat/{session_hash} /gradio_api/upload_progress /gradio_api/file={path_or_url:path}
    """,
}


@pytest.fixture
def policy(tmp_path, monkeypatch):
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    for file in (inside / "rows.csv", inside / ".hidden/rows.csv", outside / "rows.csv"):
        file.parent.mkdir(exist_ok=True)
        file.write_text("text,label\ncat,no\n")
    (inside / "link").symlink_to(outside)
    (inside / "loop").symlink_to(inside / "loop")
    monkeypatch.chdir(tmp_path)
    for name in ("ORCHESTRATOR_LOGIN", "GRADIO_TEMP_DIR"):
        monkeypatch.setenv(name, "")
    return PathPolicy(tmp_path / "runs", (inside,))


def test_the_form_makes_a_spec_of_only_what_was_chosen(policy, tmp_path):
    spec = orc.load_spec(spec_tree(replace(FORM, max_rows=9), policy))
    assert (spec.name, spec.lora.r, spec.train.lr, spec.data.max_rows) == ("rows", 4, 1e-3, 9)
    assert spec.data.columns.named == {"prompt": "text", "completion": "label"}
    searched = orc.load_spec(spec_tree(replace(FORM, search=True, rank=None), policy))
    assert (searched.sweep.search, searched.train.lr, list(searched.sweep.space)) == (
        "auto",
        "auto",
        ["lora.r"],
    )
    (tmp_path / "inside/alpaca.csv").write_text("instruction,input,output\na,b,c\n")
    found = find_mapping(DataFile(tmp_path / "inside/alpaca.csv"))
    alpaca = replace(FORM, path="alpaca.csv", columns=found.roles)
    assert "columns" not in spec_tree(alpaca, policy)["data"]  # which would lose the input


@pytest.mark.parametrize(
    "change",
    [
        *({"path": name} for name in ("../outside/rows.csv", "link/rows.csv", ".hidden/rows.csv", "*.csv")),
        *(
            {"path": name}
            for name in ("{tmp}/outside/rows.csv", ".", "loop", "a\0", "a" * 5000, "s3://a/b.csv")
        ),
        {"path": "", "upload": "{tmp}/outside/rows.csv"},
        *({"model": name} for name in ("{tmp}/outside", "link", "../outside", "inside/link", "~", "")),
        *({"name": name} for name in ("../out", ".page", "/tmp/out")),
    ],
    ids=lambda change: repr(change)[:40],
)
def test_a_visitor_names_nothing_outside_the_folders(policy, tmp_path, change):
    with pytest.raises(orc.InputError, match=r"is not a (file|folder) in|names a folder"):
        spec_tree(replace(FORM, **{key: value.format(tmp=tmp_path) for key, value in change.items()}), policy)


def test_a_visitor_names_no_template_file_no_function_and_no_run_outside_the_output(
    policy, trained, tmp_path
):
    assert "chat_template" not in spec_tree(replace(FORM, template="outside/rows.csv"), policy)["model"]
    with pytest.raises(orc.InputError, match="no such choice"):
        spec_tree(replace(FORM, task="grpo", reward="outside/rows.py:reward"), policy)
    with pytest.raises(orc.InputError, match="no such run"):
        RunProcesses(policy).read(trained.path)


def test_another_address_needs_a_login(policy):
    with pytest.raises(orc.InputError, match="needs a login"):
        orc.ui(host="0.0.0.0")


@pytest.mark.slow
def test_the_server_gives_out_no_file_and_answers_to_no_other_name(policy, tmp_path):
    with orc.ui(folders=policy.folders, port=free_port()) as page:
        config = requests.get(f"{page.url}/config")
        assert config.json()["analytics_enabled"] is False
        assert "default-src 'self'" in config.headers["content-security-policy"]
        for file in (tmp_path / "inside/rows.csv", policy.transfers / "../../../outside/rows.csv", page.url):
            assert requests.get(f"{page.url}/gradio_api/file={file}").status_code == 403
        assert requests.get(f"{page.url}/config", headers={"Host": "elsewhere.test"}).status_code == 403
        with pytest.raises(orc.InputError, match="Choose another --port"):
            orc.ui(port=urlsplit(page.url).port)


@pytest.mark.slow
def test_with_a_login_nothing_is_served_without_it(policy):
    os.environ["ORCHESTRATOR_LOGIN"] = "ada:open:sesame"
    with orc.ui(port=free_port()) as page, requests.Session() as visitor:
        assert visitor.get(f"{page.url}/config").status_code == 401
        for route in ("upload", "queue/join"):
            assert visitor.post(f"{page.url}/gradio_api/{route}", json={"data": []}).status_code == 401
        assert not visitor.post(f"{page.url}/login", data={"username": "ada", "password": "open"}).ok
        assert visitor.post(f"{page.url}/login", data={"username": "ada", "password": "open:sesame"}).ok
        assert visitor.get(f"{page.url}/config").ok
        (stored,) = visitor.post(f"{page.url}/gradio_api/upload", files={"files": ("a b.csv", "x")}).json()
        assert visitor.get(f"{page.url}/gradio_api/file={stored}").text == "x"
        assert requests.get(f"{page.url}/gradio_api/file={stored}").status_code == 401


def is_refused(response):
    """Tells the guard's refusal from Gradio's own, which has a body."""
    return response.status_code == 403 and response.headers["content-length"] == "0"


@pytest.mark.slow
def test_of_all_gradios_routes_only_those_that_the_page_uses_are_open(policy):
    with orc.ui(port=free_port()) as page:
        import gradio as gr
        from fastapi.routing import iter_route_contexts

        opened, routes = set(), list(iter_route_contexts(gr.routes.App.create_app(gr.Blocks()).routes))
        for route in routes:
            path = re.sub(r"{.*?}", "x", route.path.replace("file=", "file=/"))
            for method in route.methods or ["GET"]:
                with requests.request(method, page.url + path, stream=True, allow_redirects=False) as answer:
                    if not is_refused(answer):
                        opened.add((method, route.path))
        assert is_refused(requests.get(f"{page.url}/gradio_api/file={page.url}/config"))
    assert opened == {(method, path) for method, paths in OPEN_ROUTES.items() for path in paths.split()}
    assert len(routes) > 3 * len(opened)


@pytest.mark.slow
@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_route_or_a_websocket_that_gradio_adds_later_is_closed(policy, is_guarded):
    from fastapi import FastAPI, WebSocket, WebSocketDisconnect
    from fastapi.testclient import TestClient

    from orchestrator.webui.server import RouteGuard

    app = FastAPI()
    app.get("/gradio_api/later")(lambda: "open")

    @app.websocket("/gradio_api/queue/join")  # a path that is open to HTTP
    async def accept(socket: WebSocket):
        await socket.accept()

    with TestClient(RouteGuard(app, hosts=()) if is_guarded else app) as client:
        assert is_refused(client.get("/gradio_api/later")) == is_guarded
        expected = pytest.raises(WebSocketDisconnect) if is_guarded else nullcontext()
        with expected, client.websocket_connect("/gradio_api/queue/join"):
            pass


@pytest.mark.slow
def test_a_runs_live_panels_have_one_writer_whose_calls_cannot_overlap(policy):
    with orc.ui(port=free_port()) as page:
        config = requests.get(f"{page.url}/config").json()
    ids = {component["props"].get("elem_id"): component["id"] for component in config["components"]}
    for panel in ("status", "log", "spec", "images"):
        writers = [event for event in config["dependencies"] if ids[panel] in event["outputs"]]
        assert [event["trigger_mode"] for event in writers] == ["always_last"], panel


def test_a_hub_model_cannot_take_a_file_of_the_servers_for_its_vocabulary(policy, tiny, hub, tmp_path):
    settings = {"tokenizer_class": "BertTokenizer", "vocab": str(tmp_path / "outside/rows.csv")}
    files = {
        "config.json": Path(tiny(), "config.json").read_bytes(),
        "tokenizer_config.json": json.dumps(settings),
    }
    hub.commit("team/base", files)
    with pytest.raises(orc.InputError, match="names a file on this machine"):
        orc.check(spec_tree(FORM, policy))


def test_the_form_finds_images_and_keeps_them_inside_the_folders(policy, seeing, tmp_path):
    shutil.copytree(seeing(), tmp_path / "inside/seeing")
    form = replace(FORM, model="seeing", path="shown.csv", columns={"completion": "said", "image": "picture"})
    for folder in ("inside", "outside"):
        noise(0).save(tmp_path / folder / "a.png")
    (file := tmp_path / "inside/shown.csv").write_text("picture,said\na.png,cat\n")
    assert (
        find_mapping(DataFile(file)).roles == find_mapping(DataFile(file), "classify").roles == form.columns
    )
    assert spec_tree(form, policy)["data"]["columns"] == {"image": "picture", "completion": "said"}
    for name in (
        "../outside/a.png",
        "../outside/missing.png",
        "link/a.png",
        ".hidden/missing.png",
        f"file://{tmp_path}/outside/a.png",
        "http://127.0.0.1:9/a.png",
    ):
        file.write_text(f"picture,said\na.png,cat\n{name},dog\n")
        with pytest.raises(orc.InputError, match=r"shown\.csv line 3: the image .* is not a file in"):
            spec_tree(form, policy)
    file.write_text("picture,said\na.png,cat\nmissing.png,dog\n")
    assert spec_tree(form, policy)  # that is a bad row, which can be skipped


def test_the_form_keeps_a_passage_and_a_system_prompt_beside_the_chosen_columns(policy, tmp_path):
    (tmp_path / "inside/rows.csv").write_text("text,label,context,system\ncat,no,a passage,be brief\n")
    columns = spec_tree(FORM, policy)["data"]["columns"]
    assert columns == {"prompt": "text", "completion": "label", "input": "context", "system": "system"}


def test_the_form_leaves_out_the_columns_that_the_visitor_chooses(policy, tmp_path):
    (file := tmp_path / "inside/rows.csv").write_text("prompt,answer,context,system\ncat,no,a passage,crm\n")
    assert find_mapping(DataFile(file)).names == ["prompt", "answer", "system", "context"]
    form = replace(FORM, columns={"prompt": "prompt", "completion": "answer"}, ignored=["context", "system"])
    assert spec_tree(form, policy)["data"] == {"train": str(file), "ignore_columns": ["context", "system"]}


def test_the_form_takes_the_encoding_of_a_file_that_is_not_unicode(policy, tmp_path):
    (tmp_path / "inside/rows.csv").write_bytes("text,label\nżółw,tak\n".encode("cp1250"))
    with pytest.raises(orc.InputError, match="line 2 is not valid UTF-8"):
        spec_tree(FORM, policy)
    assert spec_tree(replace(FORM, encoding="windows-1250"), policy)["data"]["encoding"] == "cp1250"
    with pytest.raises(orc.InputError, match='encoding "zlib" is not a known encoding'):
        spec_tree(replace(FORM, encoding="zlib"), policy)


@pytest.mark.parametrize(("answers", "is_proposed"), [("ab" * 5, True), ("abcdefghij", False)])
def test_the_form_proposes_a_classifier_for_labels(policy, tmp_path, answers, is_proposed):
    file = tmp_path / "inside/rows.csv"
    file.write_text("text,label\n" + "".join(f"row {n},{answer}\n" for n, answer in enumerate(answers)))
    task = spec_tree(replace(FORM, task=propose_task(DataFile(file))), policy).get("task")
    assert task == ("classify" if is_proposed else "sft")
