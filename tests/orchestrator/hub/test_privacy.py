"""What a push says of this machine, and what the Hub says of a refusal."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import orchestrator as orc
from orchestrator.hub.paths import spec_without_paths
from orchestrator.hub.pushing import push_at_end
from orchestrator.reporting.model_card import in_repository
from tests.support.finished import finished_run
from workers.sections import Hub


def test_no_pushed_file_has_a_local_path(tiny, tmp_path, hub):
    home = tmp_path / "planted-home"
    base = Path(shutil.copytree(tiny(), home / "base"))
    left = {"trained_from": f"{home}/first.jsonl", "origin": {"store": "s3://planted-home/base"}}
    for name in ("config.json", "tokenizer_config.json"):
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | left))
    run = finished_run(str(base), home, {"data.system": "/no_think/please"})
    for private in (True, False):
        with pytest.raises(orc.InputError, match=r"The base model is the folder .* Add --merge"):
            orc.push(run, "me/tuned", private=private)
    assert ("me/tuned", "main") not in hub.commits

    assert push_at_end(run, Hub(repo="me/tuned", private=False, merge=True, metrics=True))[0]
    files = hub.files("me/tuned")
    assert not [name for name, content in files.items() if b"planted-home" in content]
    assert hub.messages == ["Upload job"] and b"| Base model | base |" in files["README.md"]
    assert json.loads(files["config.json"])["trained_from"] == "first.jsonl"
    data = yaml.safe_load(files["spec.yaml"])["data"]
    assert (data["train"], data["system"]) == ("train.jsonl", "/no_think/please")
    assert orc.open_model("me/tuned").generate("Hello") == run.generate("Hello")


def test_a_pushed_spec_has_file_names_only():
    entries = [
        {"path": ["/planted/a.csv", "s3://planted/rows/*.jsonl"]},
        "s3://planted",
        "hf://datasets/me/rows",
    ]
    model = {"name": "team/base", "adapter": "s3://planted/old/adapter", "special_tokens": ["/end"]}
    model |= {"tokenizer": "/planted/words", "chat_template": "/planted/chat.jinja"}
    tree = {
        "name": "job",
        "output": "s3://planted",
        "model": model,
        "data": {"train": entries, "eval": "/planted/b.csv"},
    }
    tree |= {
        "eval": {"metrics": [{"function": "/planted/scores.py:right"}]},
        "vision": {"encoder": "/planted/eye"},
    }
    pushed = spec_without_paths(orc.Spec.model_validate(tree | {"tracking": {"uri": "http://planted"}}))
    spec = orc.Spec.model_validate(yaml.safe_load(pushed))
    assert b"planted" not in pushed and spec.data.paths == [
        "a.csv",
        "*.jsonl",
        ".",
        "hf://datasets/me/rows",
        "b.csv",
    ]
    assert (spec.model.name, spec.model.special_tokens) == ("team/base", ["/end"])
    assert spec.eval.metrics[0].function == "scores.py:right"


def test_a_card_from_an_older_export_loses_its_paths():
    card = "| Base model | /planted/base |\n| Vision encoder | team/eye |\n"
    assert in_repository(card, "me/tuned") == "| Base model | base |\n| Vision encoder | team/eye |\n"


@pytest.mark.parametrize("named_as", ["model.name", "model.tokenizer", "RUN"])
def test_a_gated_model_gives_the_hubs_own_reason(hub, write_job, tmp_path, named_as):
    hub.gated["team/base"] = reason = "Your request to access this model is awaiting a review"
    with pytest.raises(orc.InputError, match=reason):
        if named_as == "RUN":
            orc.open_model("team/base")
        else:
            orc.check(orc.load_spec(write_job(tmp_path), {named_as: "team/base"}))
