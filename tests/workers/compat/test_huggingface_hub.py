import json
import pickle

import huggingface_hub
from transformers import AutoConfig

import orchestrator as orc
from orchestrator.cluster.node_checks import worker_env_for
from tests.support.hub import READER, Hub

SPEC = {"model": {"name": "org/model"}, "data": {"train": "a.csv"}}


def test_a_warm_worker_sends_a_token_only_to_the_hub_that_it_is_for(hub, monkeypatch):
    for name in ("HF_ENDPOINT", "HUB_DATASETS_URL"):  # so that they are restored
        monkeypatch.setattr(f"datasets.config.{name}", hub.url)
    hub.commit("org/warm", {"config.json": json.dumps({"model_type": "gpt2"})})
    AutoConfig.from_pretrained("org/warm")
    with Hub() as private:
        private.commit("org/model", {"config.json": json.dumps({"model_type": "llama"})})
        private.tokens["org/model"] = READER
        monkeypatch.setenv("HF_ENDPOINT", private.url + "/")
        monkeypatch.setenv("HF_TOKEN", READER)
        message = pickle.dumps(worker_env_for(orc.load_spec(SPEC)))
        monkeypatch.delenv("HF_ENDPOINT")
        monkeypatch.delenv("HF_TOKEN")
        hub.paths.clear()

        pickle.loads(message).apply()
        assert AutoConfig.from_pretrained("org/model").model_type == "llama"
        assert huggingface_hub.list_repo_files("org/model") == ["config.json"]
        assert huggingface_hub.snapshot_download("org/model") and hub.paths == []


def test_a_token_and_an_endpoint_never_travel_alone(hub, monkeypatch):
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    spec = orc.load_spec(SPEC)
    assert worker_env_for(spec).variables == {}
    monkeypatch.setenv("HF_TOKEN", READER)
    assert worker_env_for(spec).variables == {"HF_TOKEN": READER, "HF_ENDPOINT": hub.url}
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    assert worker_env_for(spec).variables == {"HF_TOKEN": None, "HF_ENDPOINT": "http://127.0.0.1:1"}
