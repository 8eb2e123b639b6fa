"""What is trained: the adapter, its targets, and the base's precision."""

import re
from collections.abc import Collection

from orchestrator.preflight.importing.draft import Draft
from workers.errors import InputError

ALL_LINEAR = "all-linear"
_NOT_LINEAR = ("lm_head", "embed_tokens")
_EXPERT_STACKS = {"gate_up_proj", "down_proj"}
_USUAL_TARGETS = ["q_proj", "v_proj"]


def set_lora(
    draft: Draft, r: float | None, alpha: float | None, dropout: float, variant_prefix: str = ""
) -> None:
    config = draft.config
    draft.set("lora.r", r)
    draft.set("lora.alpha", alpha)
    if dropout and (draft.task == "dpo" or config.values.get("disable_dropout")):
        draft.set("lora.dropout", 0, f"{config.tool} turns all dropout off in this job")
    else:
        draft.set("lora.dropout", dropout)
    variants = [name for name in ("rslora", "dora") if config.flag(f"{variant_prefix}use_{name}")]
    if len(variants) > 1:
        config.refuse(f"{variant_prefix}use_dora", "cannot be combined with rsLoRA here. Keep one")
    draft.set("lora.variant", next(iter(variants), None))


def set_full(draft: Draft, lora_names: str) -> None:
    draft.settings["lora"] = None
    draft.config.skip(lora_names, "There is no adapter, so all weights are trained")


def set_adapter(draft: Draft, name: str, lora_names: str) -> None:
    """Goes on training an adapter, whose own config decides the rest."""
    draft.set("model.adapter", draft.local(name))
    draft.config.skip(lora_names, "The adapter that training starts from has its own")
    if draft.task == "dpo":
        draft.note("DPO's reference here is the model with that adapter. Theirs may be the base without it.")


def set_targets(draft: Draft, name: str, targets: str | list[str]) -> None:
    """Takes what PEFT does: a list of names, a regular expression, `all-linear`, or nothing."""
    config = draft.config
    if targets in (ALL_LINEAR, [ALL_LINEAR]):
        draft.set("lora.targets", ALL_LINEAR)
    elif not targets:
        draft.set("lora.targets", _default_targets(draft, name), "PEFT's default for the model")
    elif isinstance(targets, str) and not re.fullmatch(r"\w+", targets):
        if (matched := draft.attempt(lambda: _matching(draft, targets))) is None:
            draft.refuse_unmeasured(config, name, "the names of the model's layers", "list the layers")
        draft.set("lora.targets", matched)
    else:
        names = [targets] if isinstance(targets, str) else targets
        if found := [target for target in names if target in _NOT_LINEAR]:
            config.refuse(name, f"has {found[0]}, which gets no LoRA here. Move it to the modules to save")
        draft.set("lora.targets", names)


def read_experts(draft: Draft) -> None:
    config, name = draft.config, "lora_target_parameters"
    if not (parameters := config.texts(name)):
        return
    if {parameter.rpartition("experts.")[2] for parameter in parameters} != _EXPERT_STACKS:
        config.refuse(name, "can only name all the experts here: experts.gate_up_proj and experts.down_proj")
    draft.set("lora.experts", draft.settings.get("lora.r"), "at the adapter's rank")


def leave_experts_frozen(draft: Draft) -> None:
    """For a tool whose own search for linear layers does not find fused experts."""
    if draft.settings.get("lora.targets") == ALL_LINEAR and "lora.experts" not in draft.settings:
        draft.set("lora.experts", False, f"{draft.config.tool} adapts no fused experts unless they are named")


def set_precision(draft: Draft, dtype: str, quantization: str | None, experts: bool = False) -> None:
    draft.set("model.dtype", dtype)
    draft.set("model.quantization", quantization)
    if quantization:
        draft.set("model.quantize_experts", experts)
    if draft.task != "dpo" and not draft.config.flag("disable_dropout"):
        draft.set("model.dropout", True, f"{draft.config.tool} leaves the model's own dropout on")
    draft.config.skip("disable_dropout", "The model's own dropout is off unless model.dropout is set")


def _default_targets(draft: Draft, name: str) -> list[str]:
    from workers.model.pretrained import load_config

    if not (model_config := draft.attempt(lambda: load_config(draft.model()))):
        draft.note(
            f"{name} is not set, and the model's type is unknown ({draft.unreadable}). lora.targets is "
            f"assumed to be {' and '.join(_USUAL_TARGETS)}, PEFT's default for Llama, Qwen and Mistral."
        )
        return _USUAL_TARGETS
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    if not (targets := TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model_config.model_type)):
        draft.config.refuse(
            name, f"is missing, and PEFT has no default for {model_config.model_type}. Add it"
        )
    return list(targets or [])


def _matching(draft: Draft, pattern: str) -> list[str]:
    """The layers whose whole names match, by the shortest endings that mean no other layer."""
    from workers.model.load import load_skeleton

    layers = [
        name for name, module in load_skeleton(draft.model()).named_modules() if hasattr(module, "weight")
    ]
    try:
        matched = [name for name in layers if re.fullmatch(pattern, name)]
    except re.error as error:
        raise InputError(f"it is not a regular expression: {error}") from None
    if not matched:
        raise InputError("it matches none of them")
    # An encoder's layers get no LoRA unless `vision.train` says so, whatever their names.
    in_encoder = {name for name in layers if re.search(r"vis(ion|ual)|audio|projector", name)}
    if not in_encoder.isdisjoint(matched):
        draft.set("vision.train.encoder", "lora", "the targets include its layers")
        in_encoder = set()
    taken = {end for name in {*layers} - {*matched} - in_encoder for end in _endings(name)}
    return list(
        dict.fromkeys(next((end for end in _endings(name) if end not in taken), name) for name in matched)
    )


def _endings(name: str) -> Collection[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]
