"""Rules for the model to train: the `model` and `vision` sections."""

from pathlib import Path

from workers.sections import TEMPLATES
from workers.sections.vision import Parts
from workers.spec import Spec
from workers.tasks import DEFAULT_TASK
from workers.tasks.base import Faults


def check_model(spec: Spec) -> Faults:
    if spec.model.init:
        key = "model.init"
        for other in ("adapter", "name", "revision", "quantization"):
            if getattr(spec.model, other):
                yield key, f"starts from random weights, so model.{other} has no place. Remove one"
        if spec.task_definition.needs_trained_model:
            yield key, f"starts from random weights, which task: {spec.task} cannot refine. Set model.name"
        if spec.lora:
            yield key, "starts from random weights, which must all be trained. Set lora: null"
        if not spec.model.tokenizer:
            yield key, "needs model.tokenizer. Name one, or train one with: orchestrator tokenizer DATA"
    if name := spec.model.name:
        yield from _check_folder("model.name", name)
        if any(Path(name, inner, "adapter_config.json").exists() for inner in ("", "adapter")):
            yield "model.name", "is an adapter. Name it in model.adapter instead"
        if spec.model.revision and Path(name).is_dir():
            yield "model.revision", "is for Hub models. Remove it"
    elif not spec.model.init:
        yield "model.name", "is required. For example, name: HuggingFaceTB/SmolLM2-135M-Instruct"
    if spec.model.adapter and spec.lora and spec.lora.experts != "auto":
        yield "lora.experts", "is fixed by model.adapter. Remove it"
    template = spec.model.chat_template
    if template and template not in ("none", *TEMPLATES) and not Path(template).is_file():
        fix = f"Name a .jinja file, {', '.join(TEMPLATES)} or none"
        yield "model.chat_template", f"is {template}, which is not a file. {fix}"


def _check_folder(key: str, name: str) -> Faults:
    if Path(name).is_absolute() and not Path(name).is_dir():
        yield key, f"is {name}, which is not a folder. Name a model folder or a Hub id"


def check_vision(spec: Spec) -> Faults:
    if not spec.vision:
        return
    if spec.dataset_type.joins_documents:
        fix = f"Set task: {DEFAULT_TASK.name}"
        yield "vision", f"is for rows with images, and task: {spec.task} has none. {fix}"
    if spec.model.init:
        yield "vision", "needs a trained language model. Set model.name instead of model.init"
    if spec.vision.encoder:
        key = "vision.encoder"
        yield from _check_folder(key, spec.vision.encoder)
        if spec.lora or "lora" in spec.modes.values():
            yield key, "makes a new model, which is saved whole. Train LoRA in a second job, on that model"
        if spec.modes["connector"] != "full":
            yield key, "brings a new connector, which must be trained. Remove vision.train.connector"
        if spec.task_definition.needs_trained_model:
            fix = f"Train it with task: {DEFAULT_TASK.name} first"
            yield key, f"brings a random connector, which {spec.task} cannot refine. {fix}"

    key = "vision.train"
    adapted = [part for part, mode in spec.modes.items() if mode == "lora"]
    if spec.model.adapter and spec.vision.train != Parts():
        yield key, "is fixed by model.adapter. Remove it"
    if set(spec.modes.values()) == {"frozen"}:
        yield key, "freezes every part. Set one to lora or full"
    if adapted and not spec.lora:
        yield key, f"has lora for the {adapted[0]}, but lora is null. Remove one"
    if spec.lora and not adapted:
        yield key, "has lora for no part. Set lora: null, or remove that section"
    if adapted and spec.modes["language"] == "full":
        yield key, f"trains the language model in full, so there is no adapter. Set {adapted[0]} to full"
    if spec.data.train_on == "all":
        yield "data.train_on", "is all, but an image's tokens cannot be trained. Remove it"
