"""transformers' internals that relate a checkpoint's tensors to a model's, which it may rename or fuse."""

from collections.abc import Iterable

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion


def loaded_names(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, tuple[str, bool]]:
    """For each key that the model loads: its name in the model, and whether it is converted on the way."""
    rules, state = getattr(model, "_weight_conversions", None) or [], model.state_dict()
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    names = {}
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            names[key] = name, pattern is not None
    return names


def forget_conversions(model: PreTrainedModel) -> None:
    """Makes the architecture's usual format the model's. Dequantizing is not a step to undo."""
    model._weight_conversions = None


def in_checkpoint_format(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes what loading did to these of the model's tensors, as `save_pretrained` would."""
    skipped = model._keys_to_ignore_on_save or ()
    kept = {name: tensor for name, tensor in tensors.items() if name not in skipped}
    return dict(revert_weight_conversion(model, kept))
