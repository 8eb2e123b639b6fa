"""The configuration of a model that starts from random weights."""

import inspect
import re
import tempfile

import transformers
from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from workers.errors import InputError, nearest
from workers.sections import Init

_DROPOUT_KEY = re.compile(r"dropout|pdrop|layerdrop|drop_path")
_SAMPLE_TEXT = "The same ids, if you please:\n 12,345  naïve words."


def new_config(init: Init, tokenizer: PreTrainedTokenizerBase, dropout: bool) -> PreTrainedConfig:
    config_class = _find_config_class(init.architecture)
    token_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    # A padding token's embedding is never trained.
    pad = None if tokenizer.pad_token_id in token_ids.values() else tokenizer.pad_token_id
    fixed = {"vocab_size": len(tokenizer), "pad_token_id": pad} | token_ids
    known = {*fixed, *config_class().to_dict(), *config_class.attribute_map}
    known.update(inspect.signature(config_class).parameters)
    if "rope_parameters" in known:
        known.add("rope_theta")
    for key, value in init.config.items():
        if key not in known:
            match = nearest(key, known)
            fix = f"Did you mean {match}?" if match else f"See transformers' {config_class.__name__}."
            raise InputError(f"model.init.config: {init.architecture} has no setting {key}. {fix}")
        if key in fixed and value != fixed[key]:
            raise InputError(f"model.init.config: {key} follows the tokenizer ({fixed[key]}). Remove it.")
        is_noise = _DROPOUT_KEY.search(key) or "jitter_noise" in key
        if is_noise and isinstance(value, float) and value and not dropout:
            raise InputError(f"model.init.config: {key} would be off. Set model.dropout: true, or remove it.")
    try:
        config = config_class(**init.config | fixed)
    except Exception as error:  # a configuration's checks raise their own exception types
        raise invalid_config_error(init, error) from None
    for name in ("num_hidden_layers", "hidden_size"):
        if isinstance(size := getattr(config, name, None), int) and size < 1:
            raise invalid_config_error(init, ValueError(f"{name} is {size}"))
    heads, kv_heads = (getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(kv_heads, int) and (kv_heads < 1 or heads % kv_heads):
        raise InputError(
            f"model.init.config: num_key_value_heads is {kv_heads}, which does not divide the {heads} "
            "attention heads. Set it to a number that does."
        )
    return config


def disable_dropout(config: PreTrainedConfig) -> None:
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            disable_dropout(value)
        elif isinstance(value, float) and _DROPOUT_KEY.search(name):
            setattr(config, name, 0.0)


def check_tokenizer_reloads(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuses an architecture for which `AutoTokenizer` would load its own class, and give other ids."""
    if not type(tokenizer).__module__.startswith("transformers."):  # remote code is not run here
        return
    with tempfile.TemporaryDirectory() as saved:
        config.save_pretrained(saved)
        tokenizer.save_pretrained(saved)
        reloaded = AutoTokenizer.from_pretrained(saved, trust_remote_code=False)
    ids = tokenizer.encode(_SAMPLE_TEXT)
    if (reloaded.encode(_SAMPLE_TEXT), reloaded.decode(ids)) != (ids, tokenizer.decode(ids)):
        raise InputError(
            f"model.init.architecture: beside a {config.model_type} model, transformers loads a "
            f"{type(reloaded).__name__}, which would not give model.tokenizer's ids. "
            "Use another, such as llama."
        )


def invalid_config_error(init: Init, error: Exception) -> InputError:
    cause = " ".join(str(error).split()).rstrip(".")
    return InputError(f"model.init.config does not make a {init.architecture} model ({cause}). Correct it.")


def _find_config_class(architecture: str) -> type[PreTrainedConfig]:
    if architecture not in CONFIG_MAPPING:
        match = nearest(architecture.lower(), CONFIG_MAPPING.keys())
        fix = f"Did you mean {match}?" if match else "Name a model type, such as llama or gpt2."
        raise InputError(f"model.init.architecture: transformers has no {architecture}. {fix}")
    config_class: type[PreTrainedConfig] = CONFIG_MAPPING[architecture]
    if (
        config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING
        or "text_config" in config_class.sub_configs
        or config_class().is_encoder_decoder
    ):
        text_only = f"{architecture}_text"
        raise InputError(
            f"model.init.architecture: {architecture} is not a causal language model of text alone. "
            f"Name one that is, such as {text_only if text_only in CONFIG_MAPPING else 'llama'}."
        )
    return config_class
