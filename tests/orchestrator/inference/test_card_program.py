"""The program in a model card runs, and shows the model what `generate` does."""

import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import GenerationMixin

import orchestrator as orc
from tests.support.finished import card_output, finished_run
from tests.support.served import watching_prompts
from tests.support.tiny_vision import EVAL_ROWS, TRAIN_ROWS

SETTINGS = {"train.max_steps": 3, "train.lr": 0.02, "train.select": "last"}
slow = pytest.mark.acceptance


def output_in(folder, capsys):
    card = Path(folder, "README.md").read_text()
    return card_output(card.replace('"."', repr(str(folder))), capsys)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral3", {}),
        pytest.param("qwen3_vl", {}, marks=slow),
        pytest.param("qwen3_5", {"lora": None}, marks=slow),
        pytest.param("smolvlm", {"data.system": "sun"}, marks=slow),  # whose template wants content parts
        pytest.param("llama", {"model.quantization": "nf4"}, marks=slow),
        pytest.param("llama", {"model.quantization": "int8"}, marks=slow),
        pytest.param("qwen3_moe", {"model.quantization": "nf4"}, marks=slow),
        pytest.param("qwen3_vl", {"model.quantization": "nf4"}, marks=slow),
        pytest.param("llama", {"model.chat_template": "none"}, marks=slow),
        pytest.param("gpt2", {"model.chat_template": "chatml"}, marks=slow),
    ],
    ids=str,
)
def test_the_program_of_a_run_on_text_gives_generates_answer(
    tiny, seeing, tmp_path, capsys, family, settings
):
    run = finished_run(seeing(family) if family == "smolvlm" else tiny(family), tmp_path, SETTINGS | settings)
    folders = [Path(run.path, Path(run.best.path).name), orc.export(run, tmp_path / "export").path]
    if not settings.keys() & {"lora", "model.quantization"}:
        folders.append(orc.export(run, tmp_path / "merged", merge=True).path)
    with watching_prompts() as prompts:
        answer = run.generate("Hello")
        assert [output_in(folder, capsys) for folder in folders] == [answer] * len(folders)
    assert prompts == prompts[:1] * (len(folders) + 1)
    assert answer != orc.open_model(run).generate("Hello", base=True)


def test_the_program_shows_an_image_as_training_did(seeing, tmp_path, capsys, monkeypatch):
    settings = SETTINGS | {"vision": {}, "train.max_steps": 1, "data.system": "sun"}
    run = finished_run(seeing("smolvlm"), tmp_path, settings, TRAIN_ROWS[:2], EVAL_ROWS[:1])
    monkeypatch.chdir(shutil.copytree(Path(run.path, "adapter"), tmp_path / "copy"))
    noise = np.random.default_rng(0).integers(256, size=(16, 16, 4), dtype=np.uint8)
    palette = Image.fromarray(noise[..., :3]).quantize(4)
    palette.info["transparency"] = 1
    shown, generate = [], GenerationMixin.generate

    def watched(model, **inputs):
        shown.append(inputs["pixel_values"])
        return generate(model, **inputs)

    for image in (Image.fromarray(noise), palette, Image.fromarray(noise[..., 0].astype(np.uint16) * 257)):
        image.save("image.png")
        Image.fromarray(np.asarray(image.convert("RGB"))).save("naive.png")
        with patch.object(GenerationMixin, "generate", watched):
            assert output_in(".", capsys) == run.generate("Hello", images=["image.png"])
            run.generate("Hello", images=["naive.png"], max_new_tokens=1)
        by_card, by_generate, naive = shown[-3:]
        assert torch.equal(by_card, by_generate) and not torch.equal(by_card, naive)
