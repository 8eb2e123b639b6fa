"""`export`: files that need nothing of this project, loaded again and compared before they appear."""

import gc
import json
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from orchestrator.filenames import CARD, SETTINGS
from orchestrator.inference.eval_data import held_out_examples
from orchestrator.inference.load import ModelLoader, load_weights
from orchestrator.inference.model_source import ADAPTER_CONFIG, ModelSource
from orchestrator.inference.reports import Export
from orchestrator.reporting.model_card import MADE_WITH, Facts, render_card, training_facts
from workers.compat.transformers import open_processor
from workers.data.example import Example, ImageFile
from workers.data.images.processor import ImageProcessor
from workers.errors import InputError, RunError, first_line, is_disk_full, is_out_of_memory
from workers.model.load import CPU, DTYPES
from workers.model.special_tokens import get_trained_tokens, set_trained_tokens
from workers.model.standalone import Settings
from workers.model.standalone.adapters import ADAPTER_FILE
from workers.model.weights import merge_adapter
from workers.runtime.in_process import local_device
from workers.sections import Compute
from workers.storage import PARTIAL, files_under

PROBE_TEXT = "Do these files give the same logits? 1, 2, 3: naïve café."
_TOLERANCE = 1e-4  # of the largest logit
_LOSS_ROWS = 32


class ExportProbe:
    """Runs models on a fixed input, which has any tokens that were trained, and an image if they take one."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, image_processor: ImageProcessor | None) -> None:
        added = tokenizer.convert_tokens_to_ids(get_trained_tokens(tokenizer))
        self.image_processor = image_processor
        self._ids = [*added[:32], *tokenizer.encode(PROBE_TEXT, add_special_tokens=False)]

    def logits(self, model: PreTrainedModel) -> Tensor:
        if not self.image_processor:
            return self._logits(model, self._ids, ())
        dummy = self.image_processor.dummy_sequence
        return self._logits(model, dummy.ids.tolist() + self._ids, dummy.images)[-len(self._ids) :]

    def compare(self, model: PreTrainedModel, expected: Tensor, step: str) -> float:
        """Returns the largest difference of a logit, and raises if `step` has changed the model."""
        difference = (self.logits(model) - expected).abs().max().item()
        if not difference <= _TOLERANCE * expected.abs().max().item():
            raise RunError(
                f"After {step}, the logits are off by {difference:.2g}, so nothing was exported. "
                "The run's own weights are as they were."
            )
        return difference

    def loss(self, model: PreTrainedModel, rows: list[Example]) -> float | None:
        total, count = 0.0, 0
        for row in (sequence for example in rows for sequence in example.sequences):
            trained = row.weights[1:] > 0
            logits = self._logits(model, row.ids.tolist(), row.images)[:-1][torch.from_numpy(trained)].cpu()
            targets = torch.from_numpy(row.ids[1:][trained]).long()
            total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            count += len(targets)
        return total / count if count else None

    @torch.no_grad()
    def _logits(self, model: PreTrainedModel, ids: list[int], images: tuple[ImageFile, ...]) -> Tensor:
        tokens, processor = torch.tensor([ids], device=model.device), self.image_processor
        image_inputs = processor.inputs(tokens, [images], model.dtype) if processor and images else {}
        logits: Tensor = model(input_ids=tokens, use_cache=False, **image_inputs).logits
        return logits[0].float()


def export_to(source: ModelSource, target: Path, merge: bool, dtype: str) -> Export:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        exists = target.exists()  # and may be a mount point, or where a shell stands
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=target if exists else target.parent) as scratch:
            (stage := Path(scratch, "export")).mkdir()
            done = write_checked(source, stage, merge, dtype)
            for file in files_under(stage):  # safetensors makes its files private
                shutil.copymode(stage / SETTINGS, file)
            for path in sorted(stage.iterdir()) if exists else [stage]:
                path.rename(target / path.relative_to(stage))
    except Exception as error:
        if is_disk_full(error):
            raise RunError(f"The disk is full. Make room for {target}, and try again.") from None
        if isinstance(error, OSError):
            cause = first_line(error)
            raise InputError(f"{target} cannot be written ({cause}). Name another folder.") from None
        raise
    return replace(done, path=str(target))


def write_checked(source: ModelSource, stage: Path, merge: bool, dtype: str) -> Export:
    """Writes an export to an empty folder, then loads it and compares it with the source."""
    loader = ModelLoader(source)
    try:
        if merge or not source.is_adapter:
            return _export_model(loader, stage, dtype)
        device, probe = local_device(Compute()), ExportProbe(loader.tokenizer, loader.image_processor)
        expected = probe.logits(loader.load(device))
        write_adapter(source, stage)
        reloaded = _reload(loader, stage, loader.settings, device, probe)
        return Export(str(stage), "adapter", _size(stage), probe.compare(reloaded, expected, "saving"))
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError("There is not enough memory to load the model. Use a larger machine.") from None
        raise


def write_adapter(source: ModelSource, stage: Path) -> None:
    """Writes an adapter's own files, whatever else lies beside them, without loading its base's weights."""
    loader = ModelLoader(source)
    try:
        with safe_open(shutil.copyfile(Path(source.weights, ADAPTER_FILE), stage / ADAPTER_FILE), "pt"):
            pass
    except (FileNotFoundError, SafetensorError):
        raise InputError(f"{source.weights} has no whole {ADAPTER_FILE}. Save the adapter again.") from None
    config = json.loads(Path(source.weights, ADAPTER_CONFIG).read_bytes())
    config["base_model_name_or_path"] = source.model.name
    (stage / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")
    _save_processor(loader, stage)
    _write_metadata(loader, stage, loader.settings, {})


def _export_model(loader: ModelLoader, stage: Path, dtype: str) -> Export:
    """Merges in fp32 on the CPU, where that is exact. Casting comes last, and its cost is measured."""
    source, is_quantized = loader.source, bool(loader.settings["quantization"])
    if getattr(loader.config, "quantization_config", None):
        raise InputError(
            f"{source.model.name} is stored quantized, so it has no full precision to export. "
            "Export the adapter, or train on the original model with model.quantization."
        )
    probe = ExportProbe(loader.tokenizer, loader.image_processor)
    rows = _held_out_sample(source) if is_quantized or dtype != "fp32" else []
    as_trained = None
    if rows and is_quantized:
        as_trained = probe.loss(loader.load(local_device(Compute())), rows)
        gc.collect()
    model = loader.load(CPU, quantization=None)
    if as_trained is None:
        as_trained = probe.loss(model, rows)
    expected, difference = probe.logits(model), 0.0
    if source.is_adapter:
        model = merge_adapter(model)
        difference = probe.compare(model, expected, "merging")
    if dtype != "fp32":  # the reloaded model computes in fp32, from weights that have been through this dtype
        _convert(model, DTYPES[dtype])
        _convert(model, torch.float32)
        expected = probe.logits(model)
        _convert(model, DTYPES[dtype])
    _save(model, stage, loader)
    del model
    _save_processor(loader, stage)

    settings = loader.settings | {"quantization": None}
    reloaded = _reload(loader, stage, settings, CPU, probe)
    difference = max(difference, probe.compare(reloaded, expected, f"saving in {dtype}"))
    as_exported = probe.loss(reloaded, rows)
    facts = {"Weights": f"merged, in {dtype}" if source.is_adapter else dtype}
    if rows:
        facts[f"Loss on {len(rows)} held-out rows"] = f"{as_trained:.4f} as trained, {as_exported:.4f} here"
    _write_metadata(loader, stage, settings, facts)
    return Export(str(stage), "model", _size(stage), difference, as_trained, as_exported, len(rows))


def _convert(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Casts the parameters alone. Buffers, such as rotary frequencies, are made anew on loading."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def _save(model: PreTrainedModel, stage: Path, loader: ModelLoader) -> None:
    """Saves the model with the run's stop tokens in its configuration, where a server looks for them."""
    own = model.generation_config.eos_token_id
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # as with a temperature but no sampling, which loads and cannot be saved
        model.generation_config = GenerationConfig.from_model_config(model.config)
    own_ids = [own] if isinstance(own, int) else own or []
    model.generation_config.eos_token_id = sorted({*loader.settings["stop_ids"], *own_ids})
    if get_trained_tokens(loader.tokenizer):
        set_trained_tokens(loader.tokenizer, [])  # their embeddings are now the model's own
        model.config.get_text_config().eos_token_id = loader.tokenizer.eos_token_id
    model.save_pretrained(stage)


def _save_processor(loader: ModelLoader, stage: Path) -> None:
    """Saves the tokenizer, by way of the processor if there is one."""
    (loader.image_processor.processor if loader.image_processor else loader.tokenizer).save_pretrained(stage)


def _write_metadata(loader: ModelLoader, stage: Path, settings: Settings, export_facts: Facts) -> None:
    """Writes generation.json and the model card."""
    (stage / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    source, is_adapter = loader.source, (stage / ADAPTER_CONFIG).exists()
    origin, earlier = source.origin, Path(source.weights, CARD)
    if not origin and is_adapter and earlier.is_file() and MADE_WITH.encode() in earlier.read_bytes():
        shutil.copyfile(earlier, stage / CARD)  # which has the run's scores
        return
    facts = (training_facts(origin.spec, origin.run, origin.trial) if origin else {}) | export_facts
    has_vision, init_kwargs = bool(source.vision), loader.tokenizer.init_kwargs
    card = render_card(source.name, source.base_model, has_vision, facts, is_adapter, settings, init_kwargs)
    (stage / CARD).write_text(card, encoding="utf-8")


def _reload(
    loader: ModelLoader, stage: Path, settings: Settings, device: torch.device, probe: ExportProbe
) -> PreTrainedModel:
    """Loads the export from its own files alone, and gives the probe the processor that is among them."""
    gc.collect()
    tokenizer, trusted = loader.tokenizer, settings["trust_remote_code"]
    saved = AutoTokenizer.from_pretrained(stage, trust_remote_code=trusted)
    text = PROBE_TEXT + "".join(tokenizer.get_added_vocab())
    if (saved.encode(text), saved.chat_template) != (tokenizer.encode(text), tokenizer.chat_template):
        raise RunError("The tokenizer is not the same after saving, so nothing was exported.")
    model = load_weights(str(stage), saved, settings, device)
    if probe.image_processor:
        probe.image_processor = ImageProcessor(open_processor(str(stage), type(model.config), None, trusted))
    return model


def _held_out_sample(source: ModelSource) -> list[Example]:
    if source.origin and source.has_held_out_rows and source.origin.spec.task_definition.has_eval_loss:
        with suppress(InputError):  # an export does not need the data
            spec = source.eval_spec(None, {}, with_metrics=False)
            return list(held_out_examples(source.origin, spec, _LOSS_ROWS))
    return []


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in files_under(folder))
