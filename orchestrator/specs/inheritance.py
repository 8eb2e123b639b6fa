"""`extends`: a spec that says only how it differs from another."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.filenames import RESULT
from orchestrator.specs.errors import shown
from orchestrator.specs.yaml_file import Document
from workers.sections.vision import PROCESSOR_FILE
from workers.spec import assign
from workers.storage import Folder

# Half of one of these and half of another would make a mapping that nobody wrote.
_REPLACED_WHOLE = (
    "data.columns",
    "data.format",
    "data.train",
    "data.eval",
    "sweep.space",
    "model.chat_template_kwargs",
)


def extended(
    document: Document,
    folder: Path,
    read: Callable[[Path, tuple[Path, ...]], Document],
    below: tuple[Path, ...] = (),
) -> Document:
    """The document laid over the one that it extends. `below` are the files that led here."""
    if (name := document.tree.pop("extends", None)) is None:
        return document
    if not isinstance(name, str):
        raise document.error("extends", "extends must be the path of one spec, such as base.yaml.")
    path = folder / Path(name).expanduser()
    if not path.is_file():
        raise document.error("extends", f"extends names {path}, which is not a file. Check the path.")
    if path.resolve() in below:
        raise document.error("extends", f"extends names {path}, which leads back here. Break the circle.")
    base = read(path, below)
    base.tree.pop("name", None)
    if isinstance(tracking := base.tree.get("tracking"), dict):
        tracking.pop("register", None)
        own = document.tree.get("tracking")
        if not (isinstance(own, dict) and own.get("register")):
            tracking.pop("alias", None)
    if isinstance(hub := base.tree.get("hub"), dict):
        hub.pop("repo", None)
        own = document.tree.get("hub")
        if not (isinstance(own, dict) and own.get("repo")):
            del base.tree["hub"]
    return Document(_merged(base.tree, document.tree, ""), document.origin, base.places | document.places)


def _merged(base: dict[str, Any], own: dict[str, Any], prefix: str) -> dict[str, Any]:
    merged = dict(base)
    for name, value in own.items():
        if prefix in ("lora.", "train.") and "." not in name:
            assign({prefix[:-1]: merged}, prefix + name, value)  # which displaces the base's rival key
    for name, value in own.items():
        sections = isinstance(value, dict) and isinstance(base.get(name), dict)
        whole = not sections or prefix + name in _REPLACED_WHOLE
        if sections and prefix + name == "model.init":  # another architecture has other sizes
            whole = value.get("architecture") not in (None, base[name].get("architecture"))
        merged[name] = value if whole else _merged(base[name], value, f"{prefix}{name}.")
    return merged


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
