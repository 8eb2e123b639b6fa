"""`export`: files that need nothing of this project, loaded again and compared before they appear."""

import gc
import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from transformers import (
    AutoTokenizer,
    PreTrainedModel,
)

from orchestrator.filenames import CARD, SETTINGS
from orchestrator.inference.eval_data import held_out_examples
from orchestrator.inference.export_defaults import write_defaults
from orchestrator.inference.export_probe import PROBE_TEXT, ExportProbe
from orchestrator.inference.load import ModelLoader, load_weights
from orchestrator.inference.merged.files import complete_files, original_of
from orchestrator.inference.merged.tokenizer import align_templates
from orchestrator.inference.merged.weights import WeightWriter, write_config
from orchestrator.inference.model_source import ADAPTER_CONFIG, ModelSource
from orchestrator.inference.reports.export import Export
from orchestrator.reporting.model_card import MADE_WITH, Facts, render_card, training_facts
from workers.compat.transformers import open_processor
from workers.data.example import Example
from workers.data.images.processor import ImageProcessor
from workers.errors import InputError, RunError, first_line, is_disk_full, is_out_of_memory
from workers.model import precision
from workers.model.adapter_files import ADAPTER_FILE
from workers.model.load import CPU, DTYPES, load_skeleton
from workers.model.quantization.loading import keeps_quantization
from workers.model.settings import Settings
from workers.model.special_tokens import get_trained_tokens, set_trained_tokens
from workers.model.template_preambles import remove_defaults
from workers.model.tensor_names import own_names, pin_to_class, rename_config
from workers.model.weights import merge_adapter
from workers.runtime.in_process import local_device
from workers.sections import Compute
from workers.storage import PARTIAL, files_under

_LOSS_ROWS = 32


def export_to(target: Path, write: Callable[[Path], Export]) -> Export:
    """Has `write` fill an empty folder, whose files then appear in `target`. Its parent is scratch space."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        exists = target.exists()  # and may be a mount point, or where a shell stands
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=target if exists else target.parent) as scratch:
            (stage := Path(scratch, "export")).mkdir()
            (ordinary := Path(scratch, "ordinary")).touch()
            done = write(stage)
            for file in files_under(stage):  # safetensors makes its files private
                shutil.copymode(ordinary, file)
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
        return _export_adapter(loader, stage)
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError("There is not enough memory to load the model. Use a larger machine.") from None
        raise


def _export_adapter(loader: ModelLoader, stage: Path) -> Export:
    """Reading the base's files costs no more than loading them would. Only a quantized one needs a GPU."""
    is_quantized = loader.settings["quantization"] or keeps_quantization(loader.config)
    device = local_device(Compute()) if is_quantized else CPU
    # In fp16, a model that overflows it would seem to have been saved wrongly.
    dtype = torch.bfloat16 if precision.auto_dtype(device) == torch.bfloat16 else torch.float32
    probe = ExportProbe(loader.tokenizer, loader.image_processor)
    expected = probe.logits(loader.load(device, offloaded=device == CPU, dtype=dtype))
    write_adapter(loader.source, stage)
    reloaded = _reload(loader, stage, loader.settings | {"dtype": dtype}, device, probe)
    return Export(str(stage), "adapter", _size(stage), probe.compare(reloaded, expected, "saving"))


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
    if loader.config.get_text_config() is not loader.config:
        _fit_own_class(load_skeleton(source.model, source.vision), stage)
    _save_processor(loader, stage)
    _write_metadata(loader, stage, loader.settings, {})


def _fit_own_class(skeleton: PreTrainedModel, stage: Path) -> None:
    """Rewrites an adapter of a multimodal checkpoint, which may have been made on its text-only class."""
    config, tensors = LoraConfig.from_pretrained(str(stage)), load_file(stage / ADAPTER_FILE)
    renamed = own_names(skeleton, tensors)
    try:
        rename_config(skeleton, config, tensors)
    except ValueError as error:
        raise InputError(f"The adapter cannot be exported: {error}. Use it with PEFT itself.") from None
    if pin_to_class(skeleton, config) or renamed.keys() != tensors.keys():
        if isinstance(config.target_modules, set):  # whose order would vary by process
            config.target_modules = sorted(config.target_modules)
        config.save_pretrained(str(stage), auto_mapping_dict=config.auto_mapping)
    if renamed.keys() != tensors.keys():
        (stage / ADAPTER_FILE).unlink()  # the tensors are mapped from it
        save_file(renamed, stage / ADAPTER_FILE, {"format": "pt"})


def _export_model(loader: ModelLoader, stage: Path, dtype: str) -> Export:
    """Merges in fp32 on the CPU, where that is exact. Casting comes last, and its cost is measured.

    Every model here is offloaded, so each step only notes what to compute as a block of weights is read.
    """
    source, is_quantized = loader.source, bool(loader.settings["quantization"])
    if keeps_quantization(loader.config):
        raise InputError(
            f"{source.model.name} is stored quantized, so it has no full precision to export. "
            "Export the adapter, or train on the original model with model.quantization."
        )
    probe = ExportProbe(loader.tokenizer, loader.image_processor)
    rows = _held_out_sample(source) if is_quantized or dtype != "fp32" else []
    as_trained = None
    if rows and is_quantized:
        as_trained = probe.loss(loader.load(CPU, offloaded=True, dtype=torch.float32), rows)
        gc.collect()
    model = loader.load(CPU, offloaded=True, dtype=torch.float32, quantization=None)
    if as_trained is None:
        as_trained = probe.loss(model, rows)
    expected, difference = probe.logits(model), 0.0
    if source.is_adapter:
        model = _merged(model, source)
        difference = probe.compare(model, expected, "merging")
    original, config, is_base = original_of(loader)
    writer = WeightWriter(model, original, DTYPES[dtype])
    if dtype != "fp32":  # the reloaded model computes in fp32, from weights that have been through this dtype
        writer.round_model()
        expected = probe.logits(model)
    writer.write(stage)
    if get_trained_tokens(loader.tokenizer):
        set_trained_tokens(loader.tokenizer, [])  # their embeddings are now the model's own
        model.config.get_text_config().eos_token_id = loader.tokenizer.eos_token_id
    write_config(original, config, model.config, DTYPES[dtype], stage)
    del model, writer
    _save_processor(loader, stage)
    complete_files(loader, original, is_base, stage)

    settings = loader.settings | {"quantization": None}
    reloaded = _reload(loader, stage, settings | {"dtype": torch.float32}, CPU, probe)
    difference = max(difference, probe.compare(reloaded, expected, f"saving in {dtype}"))
    as_exported = probe.loss(reloaded, rows)
    facts = {"Weights": f"merged, in {dtype}" if source.is_adapter else dtype}
    if not (is_base or source.base_model.init):
        facts["Files"] = "the run's own, without any that only the base has"
    elif original.is_cached_part:
        facts["Files"] = "without those of the base that were not cached, since the Hub could not be reached"
    if rows:
        facts[f"Loss on {len(rows)} held-out rows"] = f"{as_trained:.4f} as trained, {as_exported:.4f} here"
    _write_metadata(loader, stage, settings, facts)
    align_templates(stage)
    return Export(str(stage), "model", _size(stage), difference, as_trained, as_exported, len(rows))


def _merged(adapted: PeftModel, source: ModelSource) -> PreTrainedModel:
    cause = "the copies that layer_replication makes share their weights"
    try:
        if not adapted.active_peft_config.layer_replication:
            return merge_adapter(adapted)
    except (RuntimeError, ValueError) as error:  # as with lora_bias on a layer that has no bias
        if is_out_of_memory(error):
            raise
        cause = first_line(error)
    raise InputError(f"{source.name} cannot be merged ({cause}). Export the adapter.")


def _save_processor(loader: ModelLoader, stage: Path) -> None:
    """Saves the tokenizer, by way of the processor if there is one."""
    (loader.image_processor.processor if loader.image_processor else loader.tokenizer).save_pretrained(stage)


def _write_metadata(loader: ModelLoader, stage: Path, settings: Settings, export_facts: Facts) -> None:
    """Writes generation.json, the defaults that servers read, and the model card."""
    (stage / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    write_defaults(stage, loader.tokenizer, settings)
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
    remove_defaults(saved)
    text = PROBE_TEXT + "".join(tokenizer.get_added_vocab())
    if (saved.encode(text), saved.chat_template) != (tokenizer.encode(text), tokenizer.chat_template):
        raise RunError("The tokenizer is not the same after saving, so nothing was exported.")
    model = load_weights(str(stage), saved, settings, device, offloaded=device == CPU)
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
