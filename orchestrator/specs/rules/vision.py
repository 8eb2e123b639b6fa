"""Rules for the `vision` section."""

from pathlib import Path

from orchestrator.specs.rules.objective import Rules
from workers.sections.vision import Parts
from workers.spec import Spec


def vision_rules(spec: Spec) -> Rules:
    if not (vision := spec.vision):
        return {}
    model, modes, encoder = spec.model, spec.modes, vision.encoder
    adapted = [part for part, mode in modes.items() if mode == "lora"]
    return {
        "vision": (
            spec.dataset_type.joins_documents
            and f"is for rows with images, and task: {spec.task} has none. Set task: sft",
            model.init and "needs a trained language model. Set model.name instead of model.init",
        ),
        "vision.encoder": (
            encoder
            and Path(encoder).is_absolute()
            and not Path(encoder).is_dir()
            and f"is {encoder}, which is not a folder. Name a model folder or a Hub id",
            encoder
            and (spec.lora or adapted)
            and "makes a new model, which is saved whole. Train LoRA in a second job, with this as its model",
            encoder
            and modes["connector"] != "full"
            and "brings a new connector, which must be trained. Remove vision.train.connector",
            encoder
            and spec.task_definition.needs_trained_model
            and f"brings a random connector, which {spec.task} cannot refine. Train it with task: sft first",
        ),
        "vision.train": (
            model.adapter and vision.train != Parts() and "is fixed by model.adapter. Remove it",
            set(modes.values()) == {"frozen"} and "freezes every part. Set one to lora or full",
            adapted and not spec.lora and f"has lora for the {adapted[0]}, but lora is null. Remove one",
            spec.lora and not adapted and "has lora for no part. Set lora: null, or remove that section",
            adapted
            and modes["language"] == "full"
            and f"trains the language model in full, so there is no adapter. Set {adapted[0]} to full",
        ),
        "data.train_on": (
            spec.data.train_on == "all" and "is all, but an image's tokens cannot be trained. Remove it",
        ),
    }
