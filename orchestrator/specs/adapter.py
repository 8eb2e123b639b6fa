"""`model.adapter`: the keys that a job takes from the adapter that it goes on training."""

import json

from orchestrator.filenames import RESULT
from orchestrator.specs.document import Document
from orchestrator.specs.errors import shown
from workers.sections.vision import PROCESSOR_FILE
from workers.storage import Folder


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
    if config.get("peft_type") != "LORA":
        fault = f"is a {config.get('peft_type')} adapter. Name a LoRA adapter"
        raise document.error("model.adapter", f"model.adapter: {folder.path} {fault}.")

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
