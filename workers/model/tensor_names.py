"""Makes an adapter fit a multimodal checkpoint's own class, which is the one that servers load.

`AutoModelForCausalLM` may give a text-only class instead. That has its layers in `model`, where the
checkpoint's own has them in, say, `model.language_model`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

PEFT_PREFIX = "base_model.model."
_Value = TypeVar("_Value")


def has_towers(model: PreTrainedModel) -> bool:
    return model.config.get_text_config() is not model.config


def pin_to_class(model: PreTrainedModel, config: LoraConfig) -> bool:
    """Ties a config to the model's class if `AutoModelForCausalLM` would not load that, and says if it did.

    With no task, PEFT's auto classes load the class in `auto_mapping`. With whole names as targets, PEFT
    raises on any other class, where it would otherwise add empty adapters and give the base's output.
    """
    model_class, usual = type(model), MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    if not has_towers(model) or model_class is usual or model.is_remote_code():
        return False
    config.task_type = None
    config.auto_mapping = {"base_model_class": model_class.__name__, "parent_library": "transformers"}
    if usual and config.target_modules and config.target_modules != "all-linear":
        modules = (name for name, _ in model.named_modules() if not re.search(r"\.(base_layer|lora_)", name))
        config.target_modules = {name for name in modules if check_target_module_exists(config, name)}
    if usual and (fused := config.target_parameters):
        parameters = (name.replace(".base_layer", "") for name, _ in model.named_parameters())
        config.target_parameters = [name for name in parameters if ends_with(name, fused)]
    return True


def own_names(model: PreTrainedModel, named: Mapping[str, _Value]) -> dict[str, _Value]:
    """Renames an adapter's tensors, or their optimizer state. Names that fit the model are kept."""
    moves = {PEFT_PREFIX + old: PEFT_PREFIX + new for old, new in _moves(model).items()}
    return {_moved(name, moves): value for name, value in named.items()}


def rename_config(model: PreTrainedModel, config: LoraConfig, tensors: Collection[str]) -> None:
    """Makes the config of an adapter with these tensors select what it selected on the text-only class."""
    if own_names(model, dict.fromkeys(tensors)).keys() == set(tensors):
        return
    if config.layer_replication:
        raise ValueError("it has layer_replication, which PEFT cannot apply to a multimodal model")
    moves = _moves(model)
    back = {new: old for old, new in moves.items()}
    modules, parameters = [*dict(model.named_modules())], [*dict(model.named_parameters())]
    old_names = {name: _moved(name, back) for name in modules + parameters if _is_under(name, back)}

    def selection(setting: Any, names: list[str], selects: Callable[[str], Any]) -> Any:
        """Keeps a setting that selects the same on both classes, so that the adapter loads on both."""
        wanted = [name for name in names if name in old_names and selects(old_names[name])]
        return setting if wanted == list(filter(selects, names)) else wanted

    layers = {name.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for name in tensors}
    stacks = config.target_parameters or []
    adapted = [name for name in old_names.values() if name in layers or ends_with(name, stacks)]
    config.rank_pattern = _spelled_out(config.rank_pattern, adapted)
    config.alpha_pattern = _spelled_out(config.alpha_pattern, adapted)
    if config.target_modules:
        targets = selection(None, modules, lambda name: check_target_module_exists(config, name))
        if targets is not None:
            config.target_modules, config.exclude_modules = set(targets), None
            config.layers_to_transform = config.layers_pattern = None
    if saved := config.modules_to_save:
        config.modules_to_save = selection(saved, modules, lambda name: ends_with(name, saved))
    if stacks:
        config.target_parameters = selection(stacks, parameters, lambda name: ends_with(name, stacks))
    if isinstance(rows := config.trainable_token_indices, dict):
        config.trainable_token_indices = {_moved(name, moves): ids for name, ids in rows.items()}


def ends_with(name: str, ends: Collection[str]) -> bool:
    return any(f".{name}".endswith(f".{end}") for end in ends)


def _spelled_out(pattern: dict[str, _Value] | None, names: Collection[str]) -> dict[str, _Value]:
    """PEFT matches a pattern with a name's end, which is the same on both classes."""
    pattern = pattern or {}
    keys = {name.removeprefix("model."): get_pattern_key(pattern, name) for name in names}
    return {re.escape(end): pattern[key] for end, key in keys.items() if key in pattern}


def _moves(model: PreTrainedModel) -> dict[str, str]:
    """Maps the text-only class's outermost modules to their names in this model."""
    if not has_towers(model):
        return {}
    names = {module: name for name, module in model.named_modules()}
    backbone = model.get_decoder()
    backbone = getattr(backbone, "model", backbone)  # the decoder may be a whole causal model
    moves = {f"model.{name}": names[child] for name, child in backbone.named_children()}
    moves["lm_head"] = names[model.get_output_embeddings()]
    taken = set(names.values())
    return {old: new for old, new in moves.items() if old == new or old not in taken}


def _is_under(name: str, parents: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def _moved(name: str, moves: Mapping[str, str]) -> str:
    old = next((old for old in moves if _is_under(name, [old])), None)
    return name if old is None else moves[old] + name.removeprefix(old)
