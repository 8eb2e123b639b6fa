"""Settings of tiny models of today's families: each has every kind of layer that the real one has.

An entry is a model type and its settings, for `AutoConfig.for_model`.
"""

VOCABULARY = 320
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 47,  # odd, so that two workers cannot split every tensor evenly
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
_DEEP = SIZES | {"num_hidden_layers": 4, "intermediate_size": 48}  # grouped matmuls need aligned widths
_HEADS = {"head_dim": 8}
_WINDOW = {"sliding_window": 6}
GEMMA = SIZES | _HEADS | _WINDOW | {"query_pre_attn_scalar": 8}


def _alternating(kind, layers=4):
    return {"layer_types": [kind, "full_attention"] * (layers // 2)}


def _experts(count_key, width_key="moe_intermediate_size", active_key="num_experts_per_tok"):
    return {count_key: 4, active_key: 2, width_key: 16}


def _rope(kind="default", **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


_DELTA_NET = _DEEP | _HEADS | _alternating("linear_attention")
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_QWEN_EXPERTS = _experts("num_experts") | {"shared_expert_intermediate_size": 16}
_QWEN3_5 = _DELTA_NET | {"head_dim": 32}
_QWEN3_5 |= _rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 1}
_MAMBA |= {"mamba_d_state": 4, "mamba_chunk_size": 16}
_NEMOTRON = {key: value for key, value in _DEEP.items() if key != "num_hidden_layers"} | _HEADS
_NEMOTRON |= {"layers_block_type": ["mamba", "moe", "attention", "mlp"]}
_NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 4, "chunk_size": 16}
_NEMOTRON |= _experts("n_routed_experts") | {"moe_shared_expert_intermediate_size": 16}
_GRANITE = _DEEP | _MAMBA | _experts("num_local_experts", "shared_intermediate_size")
_GRANITE |= {"layer_types": ["mamba", "attention"] * 2, "logits_scaling": 3.0}

_ROUTED = _experts("n_routed_experts") | {"n_shared_experts": 1}
_LATENT = SIZES | _ROUTED | {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
_LATENT |= {"q_lora_rank": 8, "kv_lora_rank": 8}
_LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}

_GEMMA3 = GEMMA | _alternating("sliding_attention", 2)
_PER_LAYER = _DEEP | _HEADS | _WINDOW | _alternating("sliding_attention") | {"num_kv_shared_layers": 2}
_PER_LAYER |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
_GEMMA3N = _PER_LAYER | {"laurel_rank": 4, "intermediate_size": [48] * 4}
_GEMMA3N |= {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]}
_GEMMA4 = _PER_LAYER | {"global_head_dim": 8, "final_logit_softcapping": 30.0}
_GEMMA4_MOE = _GEMMA4 | _experts("num_experts", active_key="top_k_experts") | {"enable_moe_block": True}
_GEMMA4_MOE |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
_GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

# Its queries are scaled up from position 32 on, which the tests' rows reach.
_MINISTRAL3 = SIZES | _HEADS
_MINISTRAL3 |= _rope(
    "yarn",
    factor=8.0,
    original_max_position_embeddings=32,
    llama_4_scaling_beta=0.1,
    beta_fast=32.0,
    beta_slow=1.0,
    mscale=1.0,
    mscale_all_dim=1.0,
)
_LLAMA4 = _DEEP | _HEADS | {"intermediate_size_mlp": 48, "num_local_experts": 4, "attention_chunk_size": 16}

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {"image_size": 16, "patch_size": 8}
_GEMMA4_TOWER = _TOWER | _HEADS | {"num_key_value_heads": 2}
_GEMMA4_TOWER |= {"position_embedding_size": 16, "use_clipped_linears": True}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 16}


def _with_tower(text, tower, marks=(), **settings):
    """The special tokens named in `marks` get ids that the tests' tokenizer does not use."""
    ids = {mark: VOCABULARY - 1 - index for index, mark in enumerate(marks)}
    return {"text_config": text, "vision_config": tower} | ids | settings


def _qwen_with_tower(text, **tower):
    marks = [f"{name}_token_id" for name in ("image", "video", "vision_start", "vision_end")]
    return _with_tower(text, _QWEN_TOWER | tower, marks)


FAMILIES = {
    "deepseek_v3": ("deepseek_v3", _LATENT | {"first_k_dense_replace": 1}),
    "falcon_h1": ("falcon_h1", SIZES | _HEADS | _MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5}),
    "gemma3": ("gemma3", _with_tower(_GEMMA3, _TOWER | _PATCHES, mm_tokens_per_image=4)),
    "gemma3_text": ("gemma3_text", _GEMMA3),
    "gemma3n_text": ("gemma3n_text", _GEMMA3N),
    "gemma4": (
        "gemma4",
        _with_tower(
            _GEMMA4, _GEMMA4_TOWER, ["image_token_id", "video_token_id", "audio_token_id"], audio_config=None
        ),
    ),
    "gemma4_moe": ("gemma4_text", _GEMMA4_MOE),
    "gemma4_text": ("gemma4_text", _GEMMA4),
    "glm4_moe": ("glm4_moe", SIZES | _HEADS | _ROUTED | {"first_k_dense_replace": 1}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT),
    "gpt_oss": ("gpt_oss", SIZES | _HEADS | _WINDOW | _experts("num_local_experts", "intermediate_size")),
    "granitemoehybrid": ("granitemoehybrid", _GRANITE),
    "lfm2": ("lfm2", SIZES | _alternating("conv", 2) | {"block_multiple_of": 8}),
    "lfm2_moe": (
        "lfm2_moe",
        _DEEP | _alternating("conv") | _experts("num_experts") | {"num_dense_layers": 1},
    ),
    "llama4_text": ("llama4_text", _LLAMA4),
    "ministral": ("ministral", SIZES | _HEADS | _WINDOW | _alternating("sliding_attention", 2)),
    "ministral3": ("ministral3", _MINISTRAL3),
    "mistral3": (
        "mistral3",
        _with_tower(
            _MINISTRAL3 | {"model_type": "ministral3"},
            _TOWER | _PATCHES | _HEADS | {"model_type": "pixtral"},
            ["image_token_index"],
        ),
    ),
    "mixtral": ("mixtral", SIZES | _HEADS | _experts("num_local_experts", "intermediate_size")),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "olmo3": ("olmo3", SIZES | _WINDOW | _alternating("sliding_attention", 2)),
    "phi3": ("phi3", SIZES | _WINDOW),
    "qwen3": ("qwen3", SIZES | _HEADS),
    "qwen3_5": ("qwen3_5", _qwen_with_tower(_QWEN3_5)),
    "qwen3_5_moe": ("qwen3_5_moe", _qwen_with_tower(_QWEN3_5 | _QWEN_EXPERTS)),
    "qwen3_moe": ("qwen3_moe", SIZES | _experts("num_experts")),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _QWEN_EXPERTS),
    "qwen3_vl": (
        "qwen3_vl",
        _qwen_with_tower(SIZES | _HEADS | _rope(mrope_section=[2, 1, 1]), deepstack_visual_indexes=[0]),
    ),
    "smollm3": ("smollm3", SIZES | {"no_rope_layers": [1, 0]}),
}
