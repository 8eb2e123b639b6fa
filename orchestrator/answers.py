"""Answers from a run's winner, with prompts written as they were in training."""

from typing import Any

from orchestrator.inputs import Inputs
from orchestrator.names import SETTINGS, SETTINGS_FORMAT
from orchestrator.results import Run
from orchestrator.runs import read_spec
from workers.data.render import Renderer
from workers.data.sources import Source
from workers.errors import InputError, first_line
from workers.model.generate import Responder
from workers.model.load import left_whole
from workers.spec import Spec
from workers.storage import Folder


def settings_for(spec: Spec, tokenizer: Any, is_plain_text: bool) -> dict[str, Any]:
    """The contents of generation.json."""
    renderer, seeing = Renderer(tokenizer, spec.data.train_on), {}
    if spec.vision:
        seeing = {"images": True, "unquantized": left_whole(spec.model, spec.vision)}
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


def open_responder(run: Run) -> Responder:
    if run.best is None or run.best.path is None:
        raise InputError(f"{run.path} has no trained weights yet. Run it to the end first.")
    folder = Folder(run.path)
    try:
        with Folder(run.best.path).fetched() as weights:
            settings = folder.read_json(SETTINGS, SETTINGS_FORMAT)
            return Responder(str(weights), settings, read_spec(folder).model.name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{run.best.path} cannot be loaded ({first_line(error)}). Check that its base model is in place."
        ) from None


def answer(responder: Responder, prompt: Any, max_new_tokens: int | None) -> str | list[str]:
    try:
        answers = responder.predict(prompt, {"max_new_tokens": max_new_tokens})
    except ValueError as error:
        raise InputError(f"generate: {error}") from None
    is_chat = isinstance(prompt, list) and any(isinstance(one, dict) and "role" in one for one in prompt)
    return answers[0] if isinstance(prompt, str) or is_chat else answers
