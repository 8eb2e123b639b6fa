"""What LoRA adapts in a mixture of experts, and at which rank."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.families import FAMILIES, SIZES
from workers.errors import InputError
from workers.model.experts import find_mixtures
from workers.model.lora_targets import resolve_targets
from workers.sections import Lora

MIXTURES = ["qwen3_moe", "qwen3_next", "qwen3_5_moe", "gemma4_moe", "gpt_oss", "mixtral", "deepseek_v3"]
MIXTURES += ["glm4_moe", "glm4_moe_lite", "granitemoehybrid", "nemotron_h", "lfm2_moe", "llama4_text"]
OTHERS = {
    "phimoe": ("phimoe", SIZES | {"num_local_experts": 4}),
    "jetmoe": ("jetmoe", {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}),
}
# The published sizes of an expert layer: model type, hidden size, experts, their width.
PUBLISHED = {
    "Qwen3-30B-A3B": ("qwen3_moe", 2048, {"num_experts": 128, "moe_intermediate_size": 768}),
    "gpt-oss-20b": ("gpt_oss", 2880, {"num_local_experts": 32, "intermediate_size": 2880}),
    "Mixtral-8x7B": ("mixtral", 4096, {"num_local_experts": 8, "intermediate_size": 14336}),
    "Qwen3-Next-80B": ("qwen3_next", 2048, {"num_experts": 512, "moe_intermediate_size": 512}),
    "GLM-4.5-Air": ("glm4_moe", 4096, {"n_routed_experts": 128, "moe_intermediate_size": 1408}),
    "DeepSeek-V3": ("deepseek_v3", 7168, {"n_routed_experts": 256, "moe_intermediate_size": 2048}),
}


def skeleton(kind, settings):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))


def family(name):
    kind, settings = (FAMILIES | OTHERS)[name]
    config = AutoConfig.for_model(kind, **settings).get_text_config()
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def with_lora(model, **keys):
    lora = Lora(**keys)
    options = vars(resolve_targets(model, lora)) | {"use_rslora": lora.variant == "rslora"}
    with torch.device("meta"):
        return get_peft_model(model, LoraConfig(r=lora.r, lora_alpha=lora.effective_alpha, **options))


def adapted(model, **keys):
    """The last two parts of the names of all that PEFT adapts."""
    tuner = with_lora(model, **keys).base_model
    return {
        ".".join(name.split(".")[-2:])
        for name in tuner.targeted_module_names + tuner.targeted_parameter_names
    }


@pytest.mark.parametrize("name", [*MIXTURES, *OTHERS])
def test_by_default_every_expert_is_adapted_and_no_router(name):
    model = family(name)
    fused = {n for n, p in model.named_parameters() if p.ndim == 3 and "conv" not in n}
    tuner = with_lora(model).base_model
    assert set(tuner.targeted_parameter_names) == fused != set()
    layers = tuner.targeted_module_names
    assert layers and not [n for n in layers if "router" in n or n.endswith((".gate", "expert_gate"))]


@pytest.mark.parametrize("name", ["recurrent_gemma", "xlnet", "zamba", "llama"])
def test_other_parameters_of_three_dimensions_are_no_experts(name):
    assert not find_mixtures(skeleton(name, {"num_hidden_layers": 8}))


class _ListedExperts(nn.Module):
    """As in models with remote code, under names that say nothing."""

    def __init__(self):
        super().__init__()
        self.chooser = nn.Linear(32, 3)
        layers = ({"up_proj": nn.Linear(32, 48), "down_proj": nn.Linear(48, 32)} for _ in range(3))
        self.panel = nn.ModuleList(map(nn.ModuleDict, layers))


def test_experts_in_a_list_of_modules_follow_the_same_rule():
    def ranks(**keys):
        model = skeleton("llama", SIZES)
        model.model.layers[0].mlp = _ListedExperts()
        layers = with_lora(model, **keys).named_modules()
        return {
            (name.split(".")[6], m.r["default"]) for name, m in layers if ".mlp." in name and hasattr(m, "r")
        }

    dense = {("gate_proj", 16), ("up_proj", 16), ("down_proj", 16)}
    assert ranks() == dense | {("panel", 1)} and ranks(experts=5) == dense | {("panel", 5)}
    assert ranks(experts=False) == dense
    assert ranks(targets=["chooser"]) == {("chooser", 16)}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_adapter_of_a_real_model_stays_near_one_percent_at_any_rank(name):
    kind, hidden, experts = PUBLISHED[name]
    settings = {"hidden_size": hidden, "num_hidden_layers": 4, "vocab_size": 320, "first_k_dense_replace": 0}
    for rank in (16, 64):
        model = skeleton(kind, settings | experts | {"pad_token_id": 1})
        total = model.num_parameters()
        assert 0.004 < with_lora(model, r=rank).num_parameters(only_trainable=True) / total < 0.015


@pytest.mark.parametrize(
    "keys", [{"r": 4}, {"r": 64, "alpha_ratio": 2.0}, {"variant": "rslora"}, {"experts": 32}]
)
def test_the_experts_update_has_the_scale_of_the_other_layers(keys):
    layers = [
        module for module in with_lora(family("glm4_moe"), **keys).modules() if hasattr(module, "scaling")
    ]
    layers = [layer for layer in layers if isinstance(layer.scaling, dict)]
    assert {layer.r["default"] for layer in layers} == {keys.get("experts", 1), keys.get("r", 16)}
    assert len({round(layer.scaling["default"], 9) for layer in layers}) == 1


STACKS = {"experts.gate_up_proj", "experts.down_proj"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"targets": ["q_proj"]}, {"self_attn.q_proj"}),
        ({"targets": ["down_proj"]}, {"mlp.down_proj", "shared_experts.down_proj"}),
        ({"targets": ["gate_proj"]}, {"mlp.gate_proj", "shared_experts.gate_proj"}),
        ({"targets": ["experts.down_proj"]}, {"experts.down_proj"}),
        ({"targets": ["gate_up_proj"], "experts": 2}, {"experts.gate_up_proj"}),
        ({"targets": ["q_proj"], "experts": 2}, {"self_attn.q_proj", *STACKS}),
        ({"targets": ["q_proj"], "experts": True}, {"self_attn.q_proj", *STACKS}),
    ],
)
def test_a_list_of_targets_is_obeyed_exactly(keys, expected):
    assert adapted(family("glm4_moe"), **keys) == expected


@pytest.mark.parametrize("keys", [{"experts": False}, {"modules_to_save": ["mlp.experts"]}])
def test_the_experts_can_be_left_out_while_shared_ones_stay(keys):
    assert adapted(family("glm4_moe"), **keys) == adapted(family("glm4_moe")) - STACKS


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        (
            "qwen3_next",
            {"variant": "dora"},
            "cannot put dora on this model's experts. Set lora.experts: false",
        ),
        ("qwen3", {"experts": 4}, "has no experts"),
        (
            "mixtral",
            {"targets": ["gate_up_proj"], "experts": False},
            "names experts, but lora.experts is false",
        ),
        ("mixtral", {"targets": ["up_proj"]}, r'"up_proj" is none of .*experts\.gate_up_proj'),
        ("llama4_text", {"targets": ["router"]}, '"router" is none of'),
    ],
)
def test_what_cannot_be_adapted_is_refused(name, keys, message):
    with pytest.raises(InputError, match=message):
        resolve_targets(family(name), Lora(**keys))


def test_a_run_from_before_the_rule_keeps_its_layers():
    assert not adapted(family("mixtral"), experts="legacy") & STACKS
    earlier = adapted(family("qwen3_next"), experts="legacy")
    assert earlier >= {*STACKS, "mlp.shared_expert_gate"} and "linear_attn.out_proj" not in earlier
