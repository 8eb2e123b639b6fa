"""What a job takes over from the adapter that it starts from."""

import json
from typing import Any

from orchestrator.names import RESULT
from orchestrator.specs.document import Document
from orchestrator.specs.explain import shown
from workers.spec.vision import PROCESSOR_FILE
from workers.storage import Folder


def inherit_from_adapter(document: Document) -> None:
    model = document.tree["model"]
    folder = Folder(model["adapter"])
    try:
        if folder.has(RESULT):
            folder /= "adapter"
        config = json.loads(folder.read("adapter_config.json"))
    except (OSError, ValueError):
        raise document.error(
            "model.adapter",
            f"model.adapter: {folder.path} has no readable adapter_config.json. "
            "Name a PEFT folder or a finished run.",
        ) from None
    if config.get("peft_type") != "LORA":
        message = f"model.adapter: {folder.path} is a {config.get('peft_type')} adapter. Name a LoRA adapter."
        raise document.error("model.adapter", message)

    model["adapter"] = folder.path
    if document.tree.get("vision") is None and folder.has(PROCESSOR_FILE):
        document.tree["vision"] = {}
    base = config.get("base_model_name_or_path")
    if base and model.setdefault("name", base) == base and config.get("revision"):
        model["revision"] = model.get("revision") or config["revision"]

    lora = document.tree.setdefault("lora", {})
    if not isinstance(lora, dict):
        raise document.error(
            "lora", "lora must be a section, since model.adapter is set. Remove one of them."
        )
    lora.setdefault("dropout", config.get("lora_dropout", 0.0))
    targets = config.get("target_modules")
    fixed: dict[str, Any] = {
        "r": config.get("r"),
        "alpha": config.get("lora_alpha"),
        "alpha_ratio": None,
        "targets": sorted(targets) if isinstance(targets, list) and targets else [str(targets)],
        "modules_to_save": sorted(config.get("modules_to_save") or []),
        "variant": "dora" if config.get("use_dora") else "rslora" if config.get("use_rslora") else "lora",
    }
    for name, value in fixed.items():
        given = lora.get(name, value)
        if (sorted(given, key=str) if isinstance(given, list) else given) != value:
            message = f"lora.{name} is {shown(given)}, but model.adapter has {shown(value)}. Remove the key."
            raise document.error(f"lora.{name}", message)
    lora.update(fixed)
