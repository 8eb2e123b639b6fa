"""Who is answered, on which routes, and what is left when a client or the server goes."""

import gc
import http.client
import importlib.util
import json
import socket
import threading
import time
import weakref
from contextlib import closing
from functools import wraps
from urllib.parse import urlsplit

import openai
import pytest
import torch
from transformers import LlamaForCausalLM

import orchestrator as orc
from orchestrator.inference.load import ModelLoader
from orchestrator.inference.model_source import open_source
from orchestrator.serving import endpoint
from tests.support.commands import eventually
from tests.support.endpoints import ask, client_of, refusal, user


def connect(server):
    return closing(http.client.HTTPConnection(urlsplit(server.url).netloc))


def status_of(server, method="GET", path="/v1/models", body=None, **headers):
    with connect(server) as connection:
        connection.request(method, path, body, headers)
        return connection.getresponse().status


def test_the_models_name_is_the_runs(served):
    with client_of(served.url) as client:
        assert [model.id for model in client.models.list()] == [client.models.retrieve("job").id] == ["job"]
    error = refusal(served, 404, model="gpt-4o")
    assert error.code == "model_not_found" and "job" in error.message


def test_only_our_routes_exist(served):
    assert status_of(served) == 200
    for path in ("/reset", "/load_model", "/v1/responses", "/docs"):
        assert {status_of(served, method, path) for method in ("GET", "POST")} == {404}


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", rb'{"model": "\ud800"}'])
def test_a_body_that_is_no_json_object_is_refused(served, body):
    assert status_of(served, "POST", "/v1/chat/completions", body) == 400


def test_without_a_key_no_web_page_is_answered(served):
    assert status_of(served, Host="localhost:1") == 200
    assert status_of(served, Host="pages.example") == status_of(served, Origin="https://pages.example") == 403


def test_a_key_is_needed_on_every_route_and_never_shown(trained, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_API_KEY", "sesame-123")
    with orc.serve(trained, port=0) as server:
        assert ask(server, "cat", key="sesame-123").message.content
        assert status_of(server, Authorization="Bearer sesame-123", Host="models.example") == 200
        assert status_of(server) == status_of(server, path="/other") == 401
        for key in ("sesame-12", "sesame-1234"):
            with pytest.raises(openai.AuthenticationError) as raised:
                ask(server, "cat", key=key)
            assert "sesame" not in f"{raised.value} {server!r} {server.to_dict()}"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"host": "0.0.0.0"}, "not loopback, so it needs a key"),
        ({"api_key": ""}, "key is empty"),
        ({"port": 70000}, "--port"),
        ({"engine": "other"}, "--engine"),
    ],
)
def test_arguments_are_checked_before_the_run_is_opened(options, words):
    with pytest.raises(orc.InputError, match=words):
        orc.serve("no-such-run", **{"port": 0} | options)


def test_a_taken_port_is_named_before_the_run_is_opened(served):
    with pytest.raises(orc.InputError, match=r"already in use.*Choose another --port"):
        orc.serve("no-such-run", port=urlsplit(served.url).port)


def test_a_missing_extra_gets_the_way_to_install_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "openai")
    with pytest.raises(orc.InputError, match=r"pip install 'lora-orchestrator\[serve\]'"):
        orc.serve("no-such-run", port=0)


@pytest.fixture
def passes(monkeypatch):
    """Lists the model's forward passes, each of which takes a while."""
    counted, forward = [], LlamaForCausalLM.forward

    def hook(model):
        counted.append(weakref.ref(model))
        time.sleep(0.02)

    monkeypatch.setattr(LlamaForCausalLM, "forward", _hooked(forward, hook))
    return counted


def _hooked(forward, hook):
    @wraps(forward)
    def hooked(self, *arguments, **options):
        hook(self)
        return forward(self, *arguments, **options)

    return hooked


def long_request(connection, stream):
    body = {"messages": user("cat"), "max_tokens": 200, "stream": stream}
    connection.request("POST", "/v1/chat/completions", json.dumps(body))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_generation(served, passes, stream):
    with connect(served) as connection:
        long_request(connection, stream)
        eventually(lambda: passes, pause=0.01)
    assert ask(served, "cat", max_tokens=1).message.content  # which waits for its turn
    assert len(passes) < 200


def test_closing_ends_the_requests_and_frees_the_port_the_threads_and_the_model(trained, passes):
    before = set(threading.enumerate())
    server = orc.serve(trained, port=0, engine="transformers")
    with connect(server) as connection:
        long_request(connection, stream=True)
        eventually(lambda: passes, pause=0.01)
        server.close()
    server.wait()
    socket.create_server(("127.0.0.1", urlsplit(server.url).port)).close()
    eventually(
        lambda: all(thread.name.startswith("Tqdm") for thread in set(threading.enumerate()) - before), 20
    )
    gc.collect()
    assert len(passes) < 200 and passes[0]() is None


def test_a_failure_of_the_model_ends_only_its_request(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LlamaForCausalLM, "forward", _hooked(LlamaForCausalLM.forward, lambda _: 1 / 0))
        assert "ZeroDivisionError" in refusal(served, 500).message
    assert ask(served, "cat").message.content


@pytest.mark.parametrize(
    ("program", "device", "quantization", "is_vllm"),
    [
        ("vllm", "cuda", None, True),
        ("vllm", "cpu", None, False),
        (None, "cuda", None, False),
        ("vllm", "cuda", "nf4", False),
    ],
)
def test_vllm_is_chosen_where_it_is_installed_and_has_a_gpu(
    trained, monkeypatch, program, device, quantization, is_vllm
):
    monkeypatch.setattr(endpoint, "find_vllm", lambda: program)
    monkeypatch.setattr(endpoint, "local_device", lambda _: torch.device(device))
    with open_source(trained) as source:
        loader = ModelLoader(source)
    loader.settings["quantization"] = quantization
    assert bool(endpoint._vllm_for(loader, "auto")) == is_vllm
    assert not endpoint._vllm_for(loader, "transformers")
