"""Chooses the checkpoint that a whole model is written as a copy of, and adds its other files."""

from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedConfig

from orchestrator.inference.load import ModelLoader
from orchestrator.inference.merged.original import Original, open_original
from orchestrator.inference.merged.tokenizer import align_templates, restore_files
from workers.errors import InputError
from workers.model.pretrained import load_config


def original_of(loader: ModelLoader) -> tuple[Original, PreTrainedConfig, bool]:
    """The checkpoint to copy, its config, and whether it is more than a run's own folder.

    A run of all weights stands alone if its base is gone, or is of another architecture.
    """
    source, vocabulary_files = loader.source, loader.tokenizer.vocab_files_names.values()
    if source.origin and not source.is_adapter and source.base_model.name and not source.base_model.init:
        with suppress(InputError):
            config = load_config(source.base_model)
            if type(loader.config) in (type(config), type(config.get_text_config())):
                return open_original(source.base_model, vocabulary_files), config, True
    return (
        open_original(source.model, vocabulary_files),
        loader.config,
        source.is_adapter or not source.origin,
    )


def complete_files(loader: ModelLoader, original: Original, is_base: bool, stage: Path) -> None:
    """Adds all that the original has beside its weights to the tokenizer or processor in `stage`."""
    if loader.image_processor and (original.folder / "preprocessor_config.json").exists():
        loader.image_processor.processor.image_processor.save_pretrained(stage)  # with vision.max_pixels
    trusted = loader.settings["trust_remote_code"]
    original.copy_files(stage, restore_files(loader.tokenizer, original if is_base else None, trusted, stage))
    align_templates(stage)
