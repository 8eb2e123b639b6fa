"""Optional tokenizer files on the Hub."""

from pathlib import Path

from workers.model.pretrained import load_tokenizer
from workers.sections import Model


def test_the_hub_is_asked_only_once_for_a_file_that_a_commit_lacks(hub, tiny):
    files = {file.name: file.read_bytes() for file in Path(tiny()).glob("*") if file.suffix != ".safetensors"}
    model_spec = Model(name="me/tiny", revision=hub.commit("me/tiny", files))
    for asked in (True, False):
        hub.paths.clear()
        assert load_tokenizer(model_spec).eos_token == "</s>"
        assert any(path.endswith("special_tokens_map.json") for path in hub.paths) == asked
