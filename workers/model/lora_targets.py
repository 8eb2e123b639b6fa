"""Chooses what LoRA adapts, and the experts' rank. Every name in the spec must match something."""

import math
import re
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from workers.compat.deepspeed import full_shape
from workers.compat.peft import CONVERTED_NAMES, refused_names
from workers.errors import InputError, nearest
from workers.model.direct_reads import is_read_directly, is_stack_read_directly
from workers.model.experts import Mixture, find_mixtures, router_layers
from workers.model.tensor_names import ends_with
from workers.model.vision.parts import modules_of, parts_in
from workers.sections import Lora, Modes

_EXPERT_SHARE = 0.01  # of the experts' parameters, which are nearly all of such a model


@dataclass(frozen=True)
class LoraTargets:
    """The arguments of PEFT's `LoraConfig` that say what is adapted."""

    target_modules: list[str]
    target_parameters: list[str] | None = None
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)


def resolve_targets(model: PreTrainedModel, lora: Lora, modes: Modes | None = None) -> LoraTargets:
    adapted = parts_in(modes, "lora") if modes else ["language"]
    modules = modules_of(model, *adapted)
    mixtures = [
        mixture
        for mixture in find_mixtures(model)
        if mixture.block in modules and not any(is_stack_read_directly(model, n) for n in mixture.stacks)
    ]
    with_weights = [name for name, module in modules.items() if name and list(module.parameters())]
    saved = _match("lora.modules_to_save", lora.modules_to_save, with_weights)
    if lora.experts == "legacy":
        chosen, mixtures = _legacy_choice(model, modules, lora), []
    else:
        chosen = _choose(model, modules, mixtures, lora)
    chosen = [name for name in chosen if not f"{name}.".startswith(tuple(f"{parent}." for parent in saved))]
    if not chosen:
        raise InputError("lora.modules_to_save covers every target. Set lora: null to train all weights.")
    holders = {name if name in modules else name.rpartition(".")[0] for name in chosen}
    for part in adapted:
        if not modules_of(model, part).keys() & holders:
            raise InputError(f"vision.train.{part} is lora, but lora.targets has no layer in it. Change one.")
    return _for_peft(model, lora, chosen, mixtures)


def _choose(
    model: PreTrainedModel, modules: dict[str, nn.Module], mixtures: list[Mixture], lora: Lora
) -> list[str]:
    """Returns the full names of the linear layers and the stacks of experts to adapt."""
    linear, routers = _adaptable_layers(model, modules), router_layers(model)
    stacks = [name for mixture in mixtures for name in mixture.stacks]
    experts = dict.fromkeys([*stacks, *(name for mixture in mixtures for name in mixture.layers)])
    is_asked_for = lora.experts not in ("auto", False)
    if is_asked_for and not experts:
        raise InputError("lora.experts is set, but this model has no experts that PEFT can adapt. Remove it.")
    if lora.targets == "all-linear":
        chosen = [name for name in linear if name not in routers] + stacks
    else:
        # A router of its own class returns more than its logits, which PEFT cannot add to.
        linear = [name for name in linear if name not in routers or type(modules[name]) is nn.Linear]
        chosen = _listed(lora.targets, linear, mixtures)
        if is_asked_for and experts.keys().isdisjoint(chosen):
            chosen += experts
    if lora.experts is not False:
        return chosen
    chosen = [name for name in chosen if name not in experts]
    for target in [] if lora.targets == "all-linear" else lora.targets:
        if not _ending_in(target, chosen):
            raise InputError(
                f'lora.targets: "{target}" names experts, but lora.experts is false. Remove one.'
            )
    return chosen


def _listed(targets: list[str], linear: list[str], mixtures: list[Mixture]) -> list[str]:
    """A name means the linear layers that have it, and stacks of experts only if there are none."""
    stacks = {name: mixture.local(name) for mixture in mixtures for name in mixture.stacks}
    chosen: list[str] = []
    for target in targets:
        if not (found := _ending_in(target, linear) or _ending_in(target, list(stacks))):
            raise _unknown("lora.targets", target, _short_names(linear) + sorted(set(stacks.values())))
        chosen += found
    return list(dict.fromkeys(chosen))


def _legacy_choice(model: PreTrainedModel, modules: dict[str, nn.Module], lora: Lora) -> list[str]:
    """The layers of a run that began before `lora.experts`. PEFT takes some of their names for experts'."""

    def is_left_out(name: str) -> bool:
        parent, _, leaf = name.rpartition(".")
        is_mixer = hasattr(holder := model.get_submodule(parent), "A_log")
        return (is_mixer or type(holder) is nn.MultiheadAttention) and leaf in ("out_proj", "dt_proj")

    linear = [name for name in _linear_layers(model, modules) if not is_left_out(name)]
    return linear if lora.targets == "all-linear" else _match("lora.targets", lora.targets, linear)


def _for_peft(model: PreTrainedModel, lora: Lora, chosen: list[str], mixtures: list[Mixture]) -> LoraTargets:
    wanted = set(chosen)
    all_stacks = {name: mixture.local(name) for mixture in mixtures for name in mixture.stacks}
    stacks = {name: local for name, local in all_stacks.items() if name in wanted}
    if stacks and lora.variant == "dora":
        raise InputError(
            "lora.variant: PEFT cannot put dora on this model's experts. "
            "Set lora.experts: false, or use another variant."
        )
    layers = [name for name in chosen if name not in stacks]
    # Told `down_proj`, PEFT would adapt the stacks too. With the parent's name, it does not.
    short = [_tail(name, 2 if all_stacks and _tail(name) in CONVERTED_NAMES else 1) for name in layers]
    target_modules = _short_if_exact(short, layers, [name for name, _ in model.named_modules()])
    parameters = [name for name, _ in model.named_parameters()] if stacks else []
    target_parameters = _short_if_exact(list(stacks.values()), list(stacks), parameters) or None
    experts = {mixture.local(name) for mixture in mixtures for name in mixture.names if name in wanted}
    if not experts or (rank := _expert_rank(lora, mixtures)) == lora.r:
        return LoraTargets(target_modules, target_parameters)
    patterns = sorted({re.sub(r"(?<=\.)\d+(?=\\)", r"\\d+", re.escape(name)) for name in experts})
    # The same scale as in other layers, which is also what a server assumes that reads only r and alpha.
    ratio = math.sqrt(rank / lora.r) if lora.variant == "rslora" else rank / lora.r
    ranks, alphas = dict.fromkeys(patterns, rank), dict.fromkeys(patterns, lora.effective_alpha * ratio)
    return LoraTargets(target_modules, target_parameters, ranks, alphas)


def _expert_rank(lora: Lora, mixtures: list[Mixture]) -> int:
    if type(lora.experts) is int:
        return lora.experts
    shapes = [tuple(full_shape(stack)) for mixture in mixtures for stack in mixture.stacks.values()]
    shapes += [(m.out_features, m.in_features) for mixture in mixtures for m in mixture.layers.values()]
    for_each_rank = sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes)
    affordable = int(_EXPERT_SHARE * sum(map(math.prod, shapes)) / for_each_rank)
    return max(1, min(lora.r, affordable))


def _adaptable_layers(model: PreTrainedModel, modules: dict[str, nn.Module]) -> list[str]:
    called = [name for name in _linear_layers(model, modules) if not is_read_directly(model, name)]
    refused = refused_names(model, set(_short_names(called)))
    return [name for name in called if _tail(name) not in refused]


def _linear_layers(model: PreTrainedModel, modules: dict[str, nn.Module]) -> list[str]:
    head = model.get_output_embeddings()  # which is never adapted
    return [name for name, m in modules.items() if isinstance(m, nn.Linear | Conv1D) and m is not head]


def _match(key: str, suffixes: list[str], names: list[str]) -> list[str]:
    for suffix in suffixes:
        if not _ending_in(suffix, names):
            raise _unknown(key, suffix, _short_names(names))
    return [name for name in names if ends_with(name, suffixes)]


def _unknown(key: str, name: str, choices: list[str]) -> InputError:
    match = nearest(name, choices)
    fix = f'Did you mean "{match}"?' if match else "Name one of those."
    return InputError(f'{key}: "{name}" is none of the modules it can name ({", ".join(choices)}). {fix}')


def _short_if_exact(short: list[str], chosen: list[str], names: list[str]) -> list[str]:
    """Returns the short names, unless they match other names than the chosen ones."""
    short = sorted({name for name in short if not name.isdigit()})
    return (
        short if {name for suffix in short for name in _ending_in(suffix, names)} == set(chosen) else chosen
    )


def _ending_in(suffix: str, names: list[str]) -> list[str]:
    return [name for name in names if ends_with(name, [suffix])]


def _short_names(names: list[str]) -> list[str]:
    return sorted({leaf for name in names if not (leaf := _tail(name)).isdigit()})


def _tail(name: str, parts: int = 1) -> str:
    return ".".join(name.split(".")[-parts:])
