"""Loads the adapter that a trial starts from: `model.adapter`, or its own checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel
from peft.utils import CONFIG_NAME
from safetensors import SafetensorError
from transformers import PreTrainedModel

from workers.errors import InputError, first_line
from workers.model import adapter_files
from workers.model.tensor_names import PEFT_PREFIX
from workers.model.vision.parts import released_modules
from workers.storage import Folder


def starting_config(base: PreTrainedModel, folder: str, dropout: float) -> LoraConfig:
    """The config that goes on training the adapter."""
    with _opened(folder) as local:
        config = adapter_files.read_config(base, local)
    config.inference_mode, config.lora_dropout = False, dropout
    config.base_model_name_or_path = config.revision = None
    if base.device.type == "meta":  # there are no weights to decompose
        config.init_lora_weights = True
    return config


def needs_released_weights(base: PreTrainedModel, folder: str | None) -> bool:
    """Whether the adapter has tensors in an encoder that this base has given up."""
    released = tuple(f"{PEFT_PREFIX}{name}." for name in released_modules(base))
    if not (folder and released):
        return False
    with _opened(folder) as local:
        return any(name.startswith(released) for name in adapter_files.tensor_names(local))


def load_adapter(model: PeftModel, folder: str) -> None:
    with _opened(folder) as local:
        tensors = adapter_files.read_tensors(model.get_base_model(), local)
        weights = model.state_dict()
        for name in adapter_files.base_tensors(model, tensors):
            saved, own = tensors.pop(name), weights[name]
            # Checkpoints would not hold it, and the next trial's base would keep it.
            if not torch.equal(saved.to(own), own):
                raise InputError(
                    f"model.adapter: {folder} replaces the base's {name.removeprefix(PEFT_PREFIX)}. "
                    "Use export --merge, and name the merged model."
                )
        adapter_files.load_tensors(model, tensors)


@contextmanager
def _opened(folder: str) -> Iterator[Path]:
    with Folder(folder).fetched() as local:
        (local / CONFIG_NAME).stat()  # PEFT would hide an outage of the storage in a ValueError
        try:
            yield local
        except (OSError, SafetensorError) as error:
            problem = f"cannot read {folder}/{adapter_files.ADAPTER_FILE} ({first_line(error)})"
            raise InputError(f"model.adapter: {problem}. Save it again.") from None
        except ValueError as error:
            raise InputError(
                f"model.adapter: {folder} does not fit this model: {error}. "
                "Set model.name to the model that it was trained on."
            ) from None
