"""A push replaces and deletes only what an earlier push wrote."""

import re
import tarfile
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.hub.client import Repository
from orchestrator.hub.manifest import MANIFEST
from orchestrator.hub.pushing import check_before_training

REPO = "me/tuned"
CARD = (
    "---\nbase_model: team/base\nlibrary_name: {}\npipeline_tag: text-generation\n---\n\n# job\n\n"
    "Made with LoRA Orchestrator.\n\n| | |\n|---|---|\n| Base model | team/base |\n| Rank | 3 |\n\n"
    '```python\nsource = "me/tuned"\n\nprint(source)\n```\n'
)
SHARED = {
    "generation.json": '{"format": 1, "stop_ids": [0]}',
    "tokenizer.json": "{}",
    "spec.yaml": "name: job",
}
ADAPTER = SHARED | {
    "adapter_config.json": "{}",
    "adapter_model.safetensors": "a",
    "README.md": CARD.format("peft"),
}
MERGED = SHARED | {"config.json": "{}", "model.safetensors": "m", "README.md": CARD.format("transformers")}


def push(files):
    encoded = {name: text.encode() for name, text in files.items()}
    return Repository(REPO, private=False).commit(encoded, "Upload job", keeping="")


def edit(hub, files, title="Upload folder using huggingface_hub"):
    hub.commit(REPO, hub.files(REPO) | files, title)


def held(hub):
    hidden = (MANIFEST, ".gitattributes")
    return {name: content.decode() for name, content in hub.files(REPO).items() if name not in hidden}


@pytest.fixture(params=["with a manifest", "from before the manifest"])
def first_push(request, hub):
    return push if request.param == "with a manifest" else lambda files: hub.commit(REPO, files, "Upload job")


@pytest.mark.parametrize("name", ["model.safetensors", "q4.gguf", "onnx/model.onnx", "best.pt", "model.bin"])
def test_a_repository_of_other_weights_is_left_alone(hub, name):
    hub.commit(REPO, files := {name: "w", "config.json": "{}", "tokenizer.json": "mine", "README.md": "Mine"})
    with pytest.raises(orc.InputError, match=r"not pushed from here"):
        push(ADAPTER)
    assert held(hub) == files


@pytest.mark.parametrize(("first", "second"), [(ADAPTER, MERGED), (MERGED, ADAPTER)])
def test_an_earlier_push_is_replaced_and_what_was_added_stays(hub, first_push, first, second):
    first_push(first | {"chat_template.jinja": "old", "metrics/t001.jsonl": "{}"})
    added = {"q4.gguf": "g", "tokenizer.model": "t", "generation_config.json": "{}", "metrics/notes.md": "n"}
    edit(hub, added)
    assert not push(second)
    assert held(hub) == second | added


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("pipeline_tag", "license: mit\npipeline_tag"),
        ("| Rank", "| Owner | Ada |\n| Rank"),
        ("print", "show"),
    ],
)
def test_an_edited_card_stays_through_every_later_push(hub, first_push, old, new):
    first_push(ADAPTER)
    edit(hub, card := {"README.md": ADAPTER["README.md"].replace(old, new)}, "Update README.md")
    for files in (MERGED, ADAPTER):
        assert push(files)
        assert held(hub) == files | card


def test_an_old_card_that_was_edited_stays_whatever_its_commit_is_called(hub):
    hub.commit(REPO, files := ADAPTER | {"README.md": ADAPTER["README.md"] + "My notes."}, "Upload job")
    assert push(ADAPTER) and held(hub) == files


@pytest.mark.parametrize("name", ["tokenizer.json", "adapter_config.json"])
def test_a_changed_file_that_is_in_the_way_refuses_the_push(hub, first_push, name):
    first_push(ADAPTER)
    edit(hub, {name: "mine"}, f"Upload {name}")
    with pytest.raises(orc.InputError, match=f"has {name} from another source"):
        push(MERGED)
    assert held(hub) == ADAPTER | {name: "mine"}


def test_a_file_that_is_the_same_already_stays_its_owners(hub):
    hub.commit(REPO, {"tokenizer.json": SHARED["tokenizer.json"]})
    push(ADAPTER)
    push({"generation.json": "{}"})
    assert held(hub).keys() == {"generation.json", "tokenizer.json"}


def test_metrics_that_go_up_first_do_not_disown_an_earlier_push(hub, first_push):
    first_push(ADAPTER)
    Repository(REPO, private=False).commit({"metrics/t001.jsonl": b"{}"}, "Upload metrics")
    assert held(hub) == ADAPTER | {"metrics/t001.jsonl": "{}"}
    push(MERGED)
    assert held(hub) == MERGED


def test_a_file_in_the_way_is_found_before_training(hub, write_job, tmp_path):
    hub.commit(REPO, {"config.json": "mine", "README.md": "Mine"})
    spec = orc.load_spec(
        write_job(tmp_path, model={"name": "team/base"}, hub={"repo": REPO, "private": False})
    )
    assert check_before_training(spec) is None
    with pytest.raises(orc.InputError, match=r"has config\.json from another source"):
        check_before_training(spec.with_params({"hub.merge": True}))


def test_the_files_of_the_first_release_are_recognised(hub):
    with tarfile.open(Path(__file__).parents[2] / "stored/format-1.tar.gz") as archive:
        winners = [file for file in archive if file.isfile() and "runs/finished/adapter/" in file.name]
        files = {Path(file.name).name: archive.extractfile(file).read() for file in winners}
    assert {"README.md", "adapter_config.json"} < files.keys()
    hub.commit(REPO, files | SHARED, "Upload finished")
    push(MERGED)
    assert held(hub) == MERGED


def test_a_real_push_without_its_manifest_is_recognised_whole(trained, hub, capsys):
    orc.push(trained, REPO)
    newer = (MANIFEST, "generation_config.json")  # which a released adapter's push did not have
    files = {name: content for name, content in hub.files(REPO).items() if name not in newer}
    files["README.md"] = re.sub(rb"\| Caution .*\n", b"", files["README.md"])  # nor its card this row
    hub.commit(REPO, files, "Upload job")
    Repository(REPO, private=True).commit({}, "Upload nothing", keeping="")
    assert held(hub) == {}
    edit(hub, {"README.md": "Mine"})
    orc.push(trained, REPO)
    assert hub.files(REPO)["README.md"] == b"Mine" and "keeps its own README.md" in capsys.readouterr().err
