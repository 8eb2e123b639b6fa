"""The configuration of a model that starts from random weights."""

import inspect
import re
import tempfile
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from workers.errors import InputError, nearest
from workers.sections import Init

_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter_noise")  # in the name of a setting
_PROBE = "The same ids, if you please:\n 12,345  naïve words."


def new_config(init: Init, tokenizer: PreTrainedTokenizerBase, dropout: bool) -> Any:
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
        if _NOISE.search(key) and isinstance(value, float) and value and not dropout:
            raise InputError(f"model.init.config: {key} would be off. Set model.dropout: true, or remove it.")
    try:
        config = kind(**init.config | own)
    except Exception as error:  # a configuration's checks raise errors of their own kinds
        raise wrong_sizes(init, error) from None
    for name in ("num_hidden_layers", "hidden_size"):
        if isinstance(size := getattr(config, name, None), int) and size < 1:
            raise wrong_sizes(init, ValueError(f"{name} is {size}"))
    heads, shared = (getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(shared, int) and (shared < 1 or heads % shared):
        raise InputError(
            f"model.init.config: num_key_value_heads is {shared}, which does not divide the {heads} "
            "attention heads. Set it to a number that does."
        )
    return config


def silence_dropout(config: Any) -> None:
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            silence_dropout(value)
        elif isinstance(value, float) and _NOISE.search(name):
            setattr(config, name, 0.0)


def check_reloads(config: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """Beside some architectures, `AutoTokenizer` builds a class of their own, whatever was saved."""
    with tempfile.TemporaryDirectory() as saved:
        config.save_pretrained(saved)
        tokenizer.save_pretrained(saved)
        again = (
            AutoTokenizer.from_pretrained(saved, trust_remote_code=False)
            if _is_built_in(tokenizer)
            else tokenizer
        )
    ids = tokenizer.encode(_PROBE)
    if (again.encode(_PROBE), again.decode(ids)) != (ids, tokenizer.decode(ids)):
        raise InputError(
            f"model.init.architecture: beside a {config.model_type} model, transformers loads a "
            f"{type(again).__name__}, which would not give model.tokenizer's ids. Use another, such as llama."
        )


def _is_built_in(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(type(tokenizer).__module__.startswith("transformers."))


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
        or kind in MODEL_FOR_MASKED_LM_MAPPING
        or "text_config" in kind.sub_configs
        or kind().is_encoder_decoder
    ):
        text_only = f"{architecture}_text"
        raise InputError(
            f"model.init.architecture: {architecture} is not a causal language model of text alone. "
            f"Name one that is, such as {text_only if text_only in CONFIG_MAPPING else 'llama'}."
        )
    return kind
