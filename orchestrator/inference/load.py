"""Loads a subject as its users will: by plain PEFT and transformers."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedTokenizerBase

from orchestrator.dataprep.inputs import Inputs
from orchestrator.filenames import SETTINGS, SETTINGS_FORMAT
from orchestrator.inference.model_source import ModelSource
from orchestrator.run_folder.folder import read_spec
from orchestrator.run_folder.result import RunResult
from workers.data.sources import Source
from workers.data.tokenize.render import Renderer
from workers.errors import InputError, first_line, lacks_memory
from workers.model.load import skip_modules
from workers.model.pretrained import load_config, load_tokenizer
from workers.model.standalone import PyfuncModel, load_saved
from workers.spec import Spec
from workers.storage import Folder

CPU = torch.device("cpu")


def prompting(subject: ModelSource) -> tuple[Any, dict[str, Any]]:
    """Its tokenizer, and the contents of its generation.json."""
    load_config(subject.spec.model)  # whose errors say the most
    tokenizer = load_tokenizer(subject.spec.model, subject.spec.vision)
    return tokenizer, settings_for(subject.spec, tokenizer, subject.is_plain_text)


def load(
    folder: str,
    base: str | None,
    tokenizer: PreTrainedTokenizerBase,
    settings: dict[str, Any],
    device: torch.device,
) -> Any:
    try:
        model = load_saved(folder, base, tokenizer, settings, device)
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        if lacks_memory(error):
            raise
        fix = "Check that its files are whole" + f", and fit {base}" * (base not in (None, folder))
        raise InputError(f"{folder} cannot be loaded ({first_line(error)}). {fix}.") from None
    if settings["quantization"]:
        from workers.model.quantized import make_trainable

        make_trainable(model)  # so that it computes as it did in training
    return model


def settings_for(spec: Spec, tokenizer: PreTrainedTokenizerBase, is_plain_text: bool) -> dict[str, Any]:
    """The contents of generation.json."""
    renderer, seeing = Renderer(tokenizer, spec.data.train_on), {}
    if spec.vision:
        seeing = {"images": True, "unquantized": skip_modules(spec.model, spec.vision)}
    return {
        "format": SETTINGS_FORMAT,
        "chat": bool(tokenizer.chat_template) and not is_plain_text,
        "system": spec.data.system,
        "bos": renderer.bos,
        "stop_ids": sorted(renderer.stop_ids),
        "max_new_tokens": spec.eval.generation.max_new_tokens,
        "trust_remote_code": spec.model.trust_remote_code,
        "quantization": spec.model.quantization,
    } | seeing


def write_settings(run: Folder, inputs: Inputs, sources: list[Source]) -> None:
    is_plain_text = all(source.is_plain_text for source in sources)
    run.write_json(SETTINGS, settings_for(inputs.spec, inputs.tokenizer, is_plain_text))


def open_responder(run: RunResult) -> PyfuncModel:
    if run.best is None or run.best.path is None:
        raise InputError(f"{run.path} has no trained weights yet. Run it to the end first.")
    folder = Folder(run.path)
    try:
        with Folder(run.best.path).fetched() as weights:
            settings = folder.read_json(SETTINGS, SETTINGS_FORMAT)
            return PyfuncModel(str(weights), settings, read_spec(folder).model.name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{run.best.path} cannot be loaded ({first_line(error)}). Check that its base model is in place."
        ) from None


def answer(responder: PyfuncModel, prompt: Any, max_new_tokens: int | None) -> str | list[str]:
    try:
        answers = responder.predict(prompt, {"max_new_tokens": max_new_tokens})
    except ValueError as error:
        raise InputError(f"generate: {error}") from None
    is_chat = isinstance(prompt, list) and any(isinstance(one, dict) and "role" in one for one in prompt)
    return answers[0] if isinstance(prompt, str) or is_chat else answers
