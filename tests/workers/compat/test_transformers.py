"""Each test fails if transformers changes an internal that we use. See test_deepspeed.py for ZeRO-3."""

import ast
import importlib
import inspect

import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import WeightRenaming

from tests.support.local import tensors
from workers.compat.transformers import (
    MIXER_FUNCTIONS,
    attn_implementation,
    can_set_attn_implementation,
    drop_unused_renamings,
    eager_attention,
    open_processor,
    set_max_pixels,
)
from workers.model.load import load_model
from workers.model.tree.attention import use_tree_attention
from workers.sections import Model, Vision

IDS = torch.arange(6)[None]


def test_tree_attention_is_switched_in_the_language_model_alone(seeing):
    model = AutoModelForImageTextToText.from_pretrained(seeing("gemma"))
    configs = model.config.text_config, model.config.vision_config
    for enabled, name in [(True, "workers_prefix_tree"), (False, "sdpa"), (True, "workers_prefix_tree")]:
        assert use_tree_attention(model, enabled) == enabled
        assert [attn_implementation(config) for config in configs] == [name, "sdpa"]


def test_a_model_with_its_own_attention_classes_is_left_alone(tiny):
    old = AutoModelForCausalLM.from_pretrained(tiny("xglm"))
    assert not can_set_attn_implementation(old) and not use_tree_attention(old, True)
    assert can_set_attn_implementation(AutoModelForCausalLM.from_pretrained(tiny()))


def test_any_object_can_be_the_mask_and_eager_attention_can_be_found(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny("gemma2"), attn_implementation="eager")
    expected = model(IDS).logits

    class Wrapped:
        def __init__(self, **request):
            self.mask = transformers.AttentionMaskInterface()["eager"](**request)

    def attend(module, query, key, value, attention_mask, **options):
        return eager_attention(module)(module, query, key, value, attention_mask.mask, **options)

    transformers.AttentionMaskInterface.register("wrapped", Wrapped)
    transformers.AttentionInterface.register("wrapped", attend)
    model.set_attn_implementation("wrapped")
    assert attn_implementation(model.config) == "wrapped"
    assert torch.equal(model(IDS).logits, expected)


DELTA_RULE = "query key value", "g beta chunk_size initial_state output_final_state"
# For each function: a modeling file that has it, the arguments that we pass by position, and those by name.
MIXERS = {
    "causal_conv1d_fn": ("lfm2", "hidden_states weight", ""),
    "torch_chunk_gated_delta_rule": ("qwen3_5", *DELTA_RULE),
    "chunk_kimi_delta_attention": ("kimi_linear", *DELTA_RULE),
    "mamba2_chunk_scan": (
        "nemotron_h",
        "hidden_states dt A B C",
        "chunk_size dt_bias dt_softplus dt_limit initial_states return_final_states",
    ),
    "mamba2_split_conv1d_scan_combined": ("nemotron_h", "", ""),
}


@pytest.mark.parametrize("name", MIXER_FUNCTIONS)
def test_modeling_files_have_the_mixer_functions_that_are_wrapped(name):
    family, by_position, by_name = MIXERS[name]
    file = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    # From the source, since the function may be wrapped by now, by us or for the Hub's kernels.
    (function,) = [
        node for node in ast.parse(inspect.getsource(file)).body if getattr(node, "name", "") == name
    ]
    parameters = [argument.arg for argument in function.args.args]
    assert parameters[: len(by_position.split())] == by_position.split()
    assert set(by_name.split()) <= set(parameters)


def test_saving_reverses_only_the_renamings_that_were_used(seeing, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(seeing("gemma"))
    model._weight_conversions.append(WeightRenaming("old_name", "input_layernorm"))
    model.save_pretrained(tmp_path / "before")
    drop_unused_renamings(model)
    model.save_pretrained(tmp_path / "after")
    original = tensors(seeing("gemma")).keys()
    assert tensors(tmp_path / "after").keys() == original != tensors(tmp_path / "before").keys()


@pytest.mark.parametrize("family", ["smolvlm", "qwen"])
def test_a_processor_loads_and_keeps_its_pixel_limit_when_saved(seeing, tmp_path, family):
    """Qwen's has a video processor, which needs torchvision."""

    def pixels(processor):
        output = processor.image_processor(Image.new("RGB", (64, 64)), return_tensors="pt")
        return output["pixel_values"].numel()

    config_class = type(AutoConfig.from_pretrained(seeing(family)))
    processor = open_processor(seeing(family), config_class)
    unlimited = pixels(processor)
    set_max_pixels(processor.image_processor, 256)
    processor.save_pretrained(tmp_path)
    assert pixels(open_processor(str(tmp_path), config_class)) == pixels(processor) <= unlimited / 4


def test_an_assembled_llava_reloads_as_an_ordinary_one(tiny, seeing, tmp_path):
    model = load_model(Model(name=tiny()), torch.float32, vision=Vision(encoder=seeing("siglip")))
    assert not any(parameter.is_meta for parameter in model.parameters())
    model.save_pretrained(tmp_path)
    reloaded, report = AutoModelForImageTextToText.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    image = torch.full((1, model.config.image_seq_length), model.config.image_token_index)
    inputs = {"input_ids": torch.cat([image, IDS], 1), "pixel_values": torch.rand(1, 3, 16, 16)}
    assert torch.equal(model(**inputs).logits, reloaded(**inputs).logits)
