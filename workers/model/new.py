"""The configuration of a model that starts from random weights."""

import inspect
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from workers.errors import InputError, nearest
from workers.spec import Init


def new_config(init: Init, tokenizer: Any) -> Any:
    kind = _config_class(init.architecture)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    # A padding token's embedding is never trained.
    pad = None if tokenizer.pad_token_id in ends.values() else tokenizer.pad_token_id
    own = {"vocab_size": len(tokenizer), "pad_token_id": pad} | ends
    known = {*kind().to_dict(), *kind.attribute_map, *inspect.signature(kind).parameters, *own}
    known |= {"rope_theta"} if "rope_parameters" in known else set()
    for key, value in init.config.items():
        if key not in known:
            match = nearest(key, known)
            fix = f"Did you mean {match}?" if match else f"See transformers' {kind.__name__}."
            raise InputError(f"model.init.config: {init.architecture} has no setting {key}. {fix}")
        if key in own and value != own[key]:
            raise InputError(f"model.init.config: {key} follows the tokenizer, and is {own[key]}. Remove it.")
    try:
        config = kind(**init.config | own)
    except Exception as error:  # a configuration's checks raise errors of their own kinds
        raise wrong_sizes(init, error) from None
    heads, shared = (getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(shared, int) and (shared < 1 or heads % shared):
        raise InputError(
            f"model.init.config: num_key_value_heads is {shared}, which does not divide the {heads} "
            "attention heads. Set it to a number that does."
        )
    return config


def wrong_sizes(init: Init, error: Exception) -> InputError:
    cause = " ".join(str(error).split()).rstrip(".")
    return InputError(f"model.init.config does not make a {init.architecture} model ({cause}). Correct it.")


def _config_class(architecture: str) -> Any:
    if architecture not in CONFIG_MAPPING:
        match = nearest(architecture.lower(), CONFIG_MAPPING.keys())
        fix = f"Did you mean {match}?" if match else "Name a model type, such as llama or gpt2."
        raise InputError(f"model.init.architecture: transformers has no {architecture}. {fix}")
    kind = CONFIG_MAPPING[architecture]
    if (
        kind not in MODEL_FOR_CAUSAL_LM_MAPPING
        or "text_config" in kind.sub_configs
        or kind().is_encoder_decoder
    ):
        text_only = f"{architecture}_text"
        raise InputError(
            f"model.init.architecture: {architecture} is not a causal language model of text alone. "
            f"Name one that is, such as {text_only if text_only in CONFIG_MAPPING else 'llama'}."
        )
    return kind
