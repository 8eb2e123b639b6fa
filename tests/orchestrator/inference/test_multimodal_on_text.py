"""A multimodal checkpoint that is trained on text keeps its own class."""

import json
import shutil
from contextlib import contextmanager

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM, AutoTokenizer

import orchestrator as orc
from tests.support import local, plain
from tests.support import tiny as tiny_models
from tests.support.adapters import logits, save_adapter
from tests.support.finished import finished_run
from tests.workers.model.test_special_tokens import CHATML
from workers.contract.protocol import Segment
from workers.model import load, saved
from workers.model.special_tokens import Vocabulary
from workers.model.weights import BaseModelCache
from workers.runtime.worker import Worker

ROWS = local.EVAL_ROWS[:2]
ONE_STEP = {"train.lr": 0.02, "train.max_steps": 1}
_TOWER = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_LLAMA4_TOWER = {"image_size": 16, "patch_size": 8, "vision_output_dim": 16}
_LLAMA4_TOWER |= {"projector_input_dim": 16, "projector_output_dim": 16}
OTHERS = {  # a tower with the language model's names for its layers, and one for sound
    "llama4": {"text_config": tiny_models.CONFIGS["llama4"][1], "vision_config": _TOWER | _LLAMA4_TOWER},
    "voxtral": {"text_config": tiny_models.SIZES | {"model_type": "llama"}, "audio_config": _TOWER},
}


def published(tiny, family, folder):
    if family not in OTHERS:
        return tiny(family)
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **json.loads(json.dumps(OTHERS[family])))
    for part in (AutoModelForMultimodalLM.from_config(config), tiny_models.tokenizer()):
        part.save_pretrained(folder / "base")
    return str(folder / "base")


def loss_of(model, base):
    with torch.no_grad():
        return plain.mean_nll(model.eval(), AutoTokenizer.from_pretrained(base), ROWS).item()


def assert_is_whole(folder, base):
    assert local.tensors(folder).keys() == local.tensors(base).keys()
    assert type(AutoConfig.from_pretrained(folder)) is type(AutoConfig.from_pretrained(base))
    for name, tensor in local.tensors(base).items():
        if "language_model" not in name and "lm_head" not in name:
            assert torch.equal(local.tensors(folder)[name], tensor)


def in_acceptance(*values):
    return [pytest.param(value, marks=pytest.mark.acceptance) for value in values]


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_5", *in_acceptance("qwen3_5_moe", "gemma3", "gemma4", "mistral3", "qwen3_vl", *OTHERS)]
)
def test_the_adapter_works_on_the_checkpoints_class_and_a_merge_keeps_the_towers(tiny, tmp_path, family):
    base = published(tiny, family, tmp_path)
    run = finished_run(base, tmp_path, ONE_STEP, local.TRAIN_ROWS[:2], ROWS)
    assert all(".language_model." in name for name in local.tensors(run.best.path))
    own = PeftModel.from_pretrained(AutoModelForMultimodalLM.from_pretrained(base), run.best.path)
    assert all(".language_model." in name for name, _ in own.named_parameters() if "lora_" in name)
    assert (logits(own) - logits(AutoModelForMultimodalLM.from_pretrained(base))).abs().max() > 0.01
    merged = orc.export(run, tmp_path / "out", merge=True).path
    auto = AutoPeftModelForCausalLM.from_pretrained(run.best.path)
    for model in (own, auto, AutoModelForMultimodalLM.from_pretrained(merged)):
        assert loss_of(model, base) == pytest.approx(run.best.eval_loss, rel=1e-5)
    assert_is_whole(merged, base)
    if family.startswith(("qwen3_5", "llama4")):  # where it would change nothing, it does not load
        with pytest.raises(ValueError, match=r"Target modules .* not found"):
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.best.path)


@pytest.mark.slow
def test_training_all_weights_keeps_the_architecture_and_the_towers(tiny, tmp_path):
    run = finished_run(tiny("qwen3_5"), tmp_path, ONE_STEP | {"lora": None}, local.TRAIN_ROWS[:2], ROWS)
    assert_is_whole(run.best.path, tiny("qwen3_5"))
    assert plain.saved_loss(run.best.path, ROWS) == pytest.approx(run.best.eval_loss, rel=1e-5)


@pytest.mark.acceptance
@pytest.mark.parametrize("settings", [{"model.quantization": "nf4"}, CHATML], ids=["nf4", "new tokens"])
def test_a_quantized_base_and_new_tokens_are_exported_with_the_towers(tiny, tmp_path, settings):
    run = finished_run(tiny("qwen3_5"), tmp_path, ONE_STEP | settings, local.TRAIN_ROWS[:2], ROWS)
    done = orc.export(run, tmp_path / "out", merge=True)
    assert_is_whole(done.path, tiny("qwen3_5"))
    losses = (
        [done.loss_as_trained]
        if done.loss_as_trained
        else [plain.saved_loss(p, ROWS) for p in (done.path, run.best.path)]
    )
    assert losses == [pytest.approx(run.best.eval_loss, rel=1e-5)] * len(losses)


def test_lora_on_text_holds_no_weights_of_the_encoder(tiny, tmp_path):
    spec = local.make_job(tiny("qwen3_5"), tmp_path).spec
    model = BaseModelCache(spec, torch.float32, load.CPU).attach_adapter(spec, Vocabulary(), None)
    assert model.get_encoder("image").num_parameters() == 0
    assert load.load_model(spec.model, torch.float32).get_encoder("image").num_parameters() > 0


def test_a_checkpoint_that_was_published_without_its_tower_trains_and_gains_no_random_one(tiny, tmp_path):
    base = shutil.copytree(tiny("qwen3_5"), tmp_path / "base")
    language = {name: t.clone() for name, t in local.tensors(base).items() if "visual" not in name}
    save_file(language, base / "model.safetensors", {"format": "pt"})
    local.train(job := local.make_job(str(base), tmp_path, ONE_STEP | {"lora": None}, ROWS, ROWS))
    assert local.tensors(local.weights_folder(job)).keys() == language.keys()


@pytest.mark.acceptance
def test_an_adapter_of_the_text_only_class_stays_out_of_a_tower_with_the_same_names(tiny, tmp_path):
    base = published(tiny, "llama4", tmp_path)
    expected = logits(save_adapter(base, tmp_path / "theirs"))
    copy = orc.export(tmp_path / "theirs", tmp_path / "copy").path
    own = PeftModel.from_pretrained(AutoModelForMultimodalLM.from_pretrained(base), copy)
    torch.testing.assert_close(logits(own), expected)
    assert not [name for name, _ in own.named_parameters() if "vision" in name and "lora_" in name]


@contextmanager
def text_only_class():
    """Loads models as the releases did whose stored runs have that class's names."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (load, saved):
            patch.setattr(module, "auto_class", lambda *_, **__: AutoModelForCausalLM)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, *in_acceptance({"lora": None})], ids=["lora", "all weights"])
def test_a_checkpoint_of_the_text_only_class_resumes_to_the_same_end(tiny, tmp_path, settings):
    settings = settings | {"train.max_steps": 2, "train.checkpoint_every": 1, "train.lr": 0.02}
    whole, cut = (local.make_job(tiny("qwen3_5"), tmp_path / name, settings, ROWS, ROWS) for name in "ab")
    with text_only_class():
        expected = local.train(whole)
        Worker(cut, local.Listener()).do(Segment("t", {}, 1))
    assert not any("language_model" in name for name in local.first_moments(cut))
    local.assert_same_training(local.train(cut), expected)


@pytest.mark.acceptance
@pytest.mark.parametrize("settings", [{}, {"lora": None}], ids=["lora", "all weights"])
def test_a_run_of_the_text_only_class_is_exported_for_the_checkpoints_own(tiny, tmp_path, settings):
    base = tiny("qwen3_5")
    with text_only_class():
        run = finished_run(base, tmp_path, ONE_STEP | settings, local.TRAIN_ROWS[:2], ROWS)
    assert_is_whole(merged := orc.export(run, tmp_path / "merged", merge=True).path, base)
    models = [AutoModelForMultimodalLM.from_pretrained(merged)]
    if not settings:
        assert not any("language_model" in name for name in local.tensors(run.best.path))
        copy = orc.export(run, tmp_path / "copy").path
        models.append(PeftModel.from_pretrained(AutoModelForMultimodalLM.from_pretrained(base), copy))
    for model in models:
        assert loss_of(model, base) == pytest.approx(run.best.eval_loss, rel=1e-5)
