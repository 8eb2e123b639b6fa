"""`model.adapter`: the keys that a job takes from the adapter that it goes on training."""

import json
from typing import Any

from orchestrator.filenames import RESULT
from orchestrator.specs.document import Document
from orchestrator.specs.errors import shown
from workers.sections.vision import PROCESSOR_FILE
from workers.spec import value_at
from workers.storage import Folder

# The starts that change the base in a way that loading cannot repeat: they need data, or are random.
_UNREPEATABLE_INITS = ("corda", "astra", "lora_ga", "loftq", "pissa_niter")
# The options of `LoraConfig` that make another method of LoRA.
OTHER_METHODS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "megatron_config",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)


def why_unusable(config: dict[str, Any]) -> str | None:
    """Says why an adapter_config.json cannot be used, and what to do. The text follows the folder's name."""
    if config.get("peft_type") != "LORA":
        return f"is a {config.get('peft_type')} adapter. Name a LoRA adapter"
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        return f"has task_type {config['task_type']}. Name an adapter of a causal language model"
    if option := next((option for option in OTHER_METHODS if config.get(option)), None):
        return f"has {option}, which is not supported. Use it with PEFT itself"
    if (init := str(config.get("init_lora_weights"))).lower().startswith(_UNREPEATABLE_INITS):
        return (
            f"has init_lora_weights: {init}, so it was trained on changed base weights, which it does not "
            "hold. Merge it where it was trained, or point it at those weights and set that key to true"
        )
    return None


def _rebuilding_option(config: dict[str, Any]) -> str | None:
    """The option by which PEFT rewrites or copies the base's weights as it loads the adapter."""
    if (init := str(config.get("init_lora_weights"))).lower() in ("pissa", "olora"):
        return f"init_lora_weights: {init}"
    return "layer_replication" if config.get("layer_replication") else None


def inherit_from_adapter(document: Document) -> None:
    model = document.tree["model"]
    folder = Folder(model["adapter"])
    try:
        if folder.has(RESULT):
            folder /= "adapter"
        config = json.loads(folder.read("adapter_config.json"))
    except (OSError, ValueError):
        fault = "has no readable adapter_config.json. Name a PEFT folder or a finished run"
        raise document.error("model.adapter", f"model.adapter: {folder.path} {fault}.") from None
    if reason := why_unusable(config):
        raise document.error("model.adapter", f"model.adapter: {folder.path} {reason}.")
    is_partitioned = value_at(document.tree, "compute.strategy") == "zero3"
    if (option := _rebuilding_option(config)) and (model.get("quantization") or is_partitioned):
        key = "compute.strategy" if is_partitioned else "model.quantization"
        fault = f"{folder.path} has {option}, which needs the base's weights whole and unquantized"
        raise document.error(key, f"{key}: {fault}. Remove the key.")

    model["adapter"] = folder.path
    if document.tree.get("vision") is None and folder.has(PROCESSOR_FILE):
        document.tree["vision"] = {}
    base = config.get("base_model_name_or_path")
    if base and model.setdefault("name", base) == base and config.get("revision"):
        model["revision"] = model.get("revision") or config["revision"]

    if not isinstance(lora := document.tree.setdefault("lora", {}), dict):
        raise document.error("lora", "lora must be a section, since model.adapter is set. Remove one.")
    lora.setdefault("dropout", config.get("lora_dropout", 0.0))
    targets = config.get("target_modules")
    fixed = {  # by PEFT's config
        "r": config.get("r"),
        "alpha": config.get("lora_alpha"),
        "alpha_ratio": None,
        "targets": sorted(targets) if isinstance(targets, list) and targets else [str(targets)],
        "modules_to_save": sorted(config.get("modules_to_save") or []),
        "variant": next((name for name in ("dora", "rslora") if config.get(f"use_{name}")), "lora"),
    }
    for name, value in fixed.items():
        given = lora.get(name, value)
        if (sorted(given, key=str) if isinstance(given, list) else given) != value:
            message = f"lora.{name} is {shown(given)}, but model.adapter has {shown(value)}. Remove the key."
            raise document.error(f"lora.{name}", message)
        lora[name] = value
