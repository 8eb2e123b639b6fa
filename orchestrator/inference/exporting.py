"""`export`: files that need nothing of this project, loaded again and compared before they appear."""

import gc
import json
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from orchestrator.filenames import CARD, SETTINGS
from orchestrator.inference.eval_data import held_out
from orchestrator.inference.export_check import PROBE_TEXT, Probe
from orchestrator.inference.load import CPU, load, prompting
from orchestrator.inference.model_source import ADAPTER_CONFIG, ModelSource
from orchestrator.inference.reports import Export
from orchestrator.reporting import model_card as card
from workers.data.example import Example
from workers.errors import InputError, RunError, first_line, lacks_memory, lacks_space
from workers.model.merge import merged
from workers.model.pretrained import load_config
from workers.model.processors import load_image_processor
from workers.model.weights import ADAPTER_FILE
from workers.runtime.in_process import own_device
from workers.storage import PARTIAL, files_under

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TOLERANCE = 1e-4  # of the largest logit
_LOSS_ROWS = 32


def export_to(subject: ModelSource, target: Path, merge: bool, dtype: str) -> Export:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        is_there = target.exists()  # and may be a mount point, or where a shell stands
        with tempfile.TemporaryDirectory(
            prefix=PARTIAL, dir=target if is_there else target.parent
        ) as scratch:
            (stage := Path(scratch, "export")).mkdir()
            done = write_checked(subject, stage, merge, dtype)
            for file in files_under(stage):  # safetensors makes its files private
                shutil.copymode(stage / SETTINGS, file)
            for source in sorted(stage.iterdir()) if is_there else [stage]:
                source.rename(target / source.relative_to(stage))
    except Exception as error:
        if lacks_space(error):
            raise RunError(f"The disk is full. Make room for {target}, and try again.") from None
        if isinstance(error, OSError):
            raise InputError(
                f"{target} cannot be written ({first_line(error)}). Name another folder."
            ) from None
        raise
    return replace(done, path=str(target))


def write_checked(subject: ModelSource, stage: Path, merge: bool, dtype: str) -> Export:
    tokenizer, settings = prompting(subject)
    try:
        if subject.is_adapter and not merge:
            return _adapter(subject, stage, tokenizer, settings)
        return _whole_model(subject, stage, tokenizer, settings, dtype)
    except Exception as error:
        if lacks_memory(error):
            raise RunError("There is not enough memory to load the model. Use a larger machine.") from None
        raise


def write_adapter(
    subject: ModelSource, stage: Path, tokenizer: PreTrainedTokenizerBase, settings: dict[str, Any]
) -> None:
    """Only these files, whatever else lies beside them."""
    try:
        with safe_open(shutil.copyfile(Path(subject.weights, ADAPTER_FILE), stage / ADAPTER_FILE), "pt"):
            pass
    except (FileNotFoundError, SafetensorError):
        raise InputError(f"{subject.weights} has no whole {ADAPTER_FILE}. Save the adapter again.") from None
    config = json.loads(Path(subject.weights, ADAPTER_CONFIG).read_bytes())
    config["base_model_name_or_path"] = subject.spec.model.name
    (stage / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")
    _save_processor(subject, stage, tokenizer)
    _write_notes(subject, stage, tokenizer, settings, {})


def _save_processor(subject: ModelSource, stage: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    image_processor = load_image_processor(subject.spec.model, subject.spec.vision, tokenizer)
    (image_processor.processor if image_processor else tokenizer).save_pretrained(stage)


def _adapter(
    subject: ModelSource, stage: Path, tokenizer: PreTrainedTokenizerBase, settings: dict[str, Any]
) -> Export:
    device, probe = (
        own_device(subject.spec.compute),
        Probe(tokenizer, load_image_processor(subject.spec.model, subject.spec.vision, tokenizer)),
    )
    expected = probe.logits(load(subject.weights, subject.spec.model.name, tokenizer, settings, device))
    write_adapter(subject, stage, tokenizer, settings)
    reloaded = _reloaded(stage, tokenizer, settings, device)
    difference = _compare(probe.as_saved(stage, reloaded, settings).logits(reloaded), expected, "saving")
    return Export(str(stage), "adapter", _size(stage), difference)


def _whole_model(
    subject: ModelSource,
    stage: Path,
    tokenizer: PreTrainedTokenizerBase,
    settings: dict[str, Any],
    dtype: str,
) -> Export:
    """In fp32 on the CPU, where a merge is exact. Rounding comes last, and its cost is measured."""
    if getattr(load_config(subject.spec.model), "quantization_config", None):
        raise InputError(
            f"{subject.spec.model.name} is stored quantized, so it has no full precision to export. "
            "Export the adapter, or train on the original model with model.quantization."
        )
    base, whole = subject.spec.model.name, settings | {"quantization": None}
    probe = Probe(tokenizer, load_image_processor(subject.spec.model, subject.spec.vision, tokenizer))
    rows = _some_held_out(subject) if settings["quantization"] or dtype != "fp32" else []
    as_trained = None
    if rows and settings["quantization"]:
        as_trained = probe.loss(
            load(subject.weights, base, tokenizer, settings, own_device(subject.spec.compute)), rows
        )
        gc.collect()
    model = load(subject.weights, base, tokenizer, whole, CPU)
    as_trained = probe.loss(model, rows) if as_trained is None else as_trained
    expected, difference = probe.logits(model), 0.0
    if subject.is_adapter:
        model = merged(model)
        difference = _compare(probe.logits(model), expected, "merging")
    if dtype != "fp32":
        _convert(model, _DTYPES[dtype])
        _convert(model, torch.float32)
        expected = probe.logits(model)
        _convert(model, _DTYPES[dtype])
    _save(model, stage, tokenizer, settings["stop_ids"])
    del model
    _save_processor(subject, stage, tokenizer)

    reloaded = _reloaded(stage, tokenizer, whole, CPU)
    probe = probe.as_saved(stage, reloaded, settings)
    difference = max(difference, _compare(probe.logits(reloaded), expected, f"saving in {dtype}"))
    as_exported = probe.loss(reloaded, rows)
    facts = {"Weights": f"{'merged, in ' * subject.is_adapter}{dtype}"}
    if rows:
        facts[f"Loss on {len(rows)} held-out rows"] = f"{as_trained:.4f} as trained, {as_exported:.4f} here"
    _write_notes(subject, stage, tokenizer, whole, facts)
    return Export(str(stage), "model", _size(stage), difference, as_trained, as_exported, len(rows))


def _convert(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Not the buffers, such as rotary frequencies, which are made anew on loading."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def _save(
    model: PreTrainedModel, stage: Path, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]
) -> None:
    """A server takes its stop tokens from the model's own configuration."""
    own = model.generation_config.eos_token_id
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # as with a temperature but no sampling, which loads and cannot be saved
        model.generation_config = GenerationConfig.from_model_config(model.config)
    model.generation_config.eos_token_id = sorted(
        {*stop_ids, *([own] if isinstance(own, int) else own or [])}
    )
    if tokenizer.init_kwargs.pop("trained_tokens", None):
        model.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(stage)


def _write_notes(
    subject: ModelSource,
    stage: Path,
    tokenizer: PreTrainedTokenizerBase,
    settings: dict[str, Any],
    more: card.Facts,
) -> None:
    """generation.json and the card."""
    (stage / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    origin, is_adapter = subject.origin, (stage / ADAPTER_CONFIG).exists()
    earlier = Path(subject.weights, CARD)
    if not origin and is_adapter and earlier.is_file() and card.MADE_WITH.encode() in earlier.read_bytes():
        shutil.copyfile(earlier, stage / CARD)  # which has the run's scores
        return
    facts = card.training_facts(origin.spec, origin.run, origin.trial) if origin else {}
    snippet = card.usage(is_adapter, settings, tokenizer.init_kwargs)
    text = card.model_card(subject.name, (origin or subject).spec, facts | more, snippet)
    (stage / CARD).write_text(text, encoding="utf-8")


def _reloaded(
    stage: Path, tokenizer: PreTrainedTokenizerBase, settings: dict[str, Any], device: torch.device
) -> Any:
    gc.collect()
    again = AutoTokenizer.from_pretrained(stage, trust_remote_code=settings["trust_remote_code"])
    text = PROBE_TEXT + "".join(tokenizer.get_added_vocab())
    if (again.encode(text), again.chat_template) != (tokenizer.encode(text), tokenizer.chat_template):
        raise RunError("The tokenizer is not the same after saving, so nothing was exported.")
    return load(str(stage), None, again, settings, device)


def _compare(found: Tensor, expected: Tensor, step: str) -> float:
    difference = (found - expected).abs().max().item()
    if not difference <= _TOLERANCE * expected.abs().max().item():
        raise RunError(
            f"After {step}, the logits are off by {difference:.2g}, so nothing was exported. "
            "The run's own weights are as they were."
        )
    return difference


def _some_held_out(subject: ModelSource) -> list[Example]:
    if subject.origin and subject.has_held_out_rows and subject.origin.spec.task_definition.has_eval_loss:
        with suppress(InputError):  # an export does not need the data
            return list(held_out(subject.origin, subject.spec, _LOSS_ROWS))
    return []


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in files_under(folder))
