"""A run that began before a key existed goes on as it began."""

import json

import pytest

import orchestrator as orc
from orchestrator.run_folder.folder import choose_folder, start_run
from tests.support.tiny import rows, write_jsonl
from workers.storage import Folder


@pytest.mark.parametrize("format_", [1, 2])
def test_an_earlier_run_keeps_its_layers_and_its_lack_of_a_router_loss(tiny, tmp_path, format_):
    data = {"train": write_jsonl(tmp_path / "rows.jsonl", rows(8))}
    spec = orc.load_spec({"name": "job", "output": str(tmp_path), "model": {"name": tiny()}, "data": data})
    start_run(Folder(str(tmp_path / "job")), spec, None, {})
    assert choose_folder(spec, {})[1].lora.experts == "auto"

    stored = json.loads((file := tmp_path / "job/run.json").read_text()) | {"format": format_}
    for section, key in (("lora", "experts"), ("model", "router_loss")):
        del stored["spec"][section][key], stored["defaults"][f"{section}.{key}"]
    file.write_text(json.dumps(stored))
    folder, resumed, note = choose_folder(spec, {})
    assert (folder.name, resumed.lora.experts, resumed.model.router_loss) == ("job", "legacy", "skip")
    assert "keeps the defaults that it began with" in note
    assert choose_folder(spec.with_params({"lora.experts": 2}), {})[0].name == "job-2"
