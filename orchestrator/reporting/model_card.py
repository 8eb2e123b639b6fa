"""The model card. It has counts, settings and scores, and no row of the data."""

import json
import re
from typing import Any

from orchestrator.filenames import SETTINGS, SETTINGS_FORMAT
from orchestrator.reporting.leaderboard import data_line
from orchestrator.run_folder.folder import read_identity
from orchestrator.run_folder.result import RunResult, Trial
from workers.spec import Spec, flatten
from workers.storage import Folder
from workers.tasks import DEFAULT_TASK

Facts = dict[str, Any]

MADE_WITH = "Made with LoRA Orchestrator."
_HERE = 'source = "."  # the folder that this file is in'
_QUANTIZED = {
    "nf4": 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True',
    "int8": "load_in_8bit=True",
}


def winners_card(run: Folder, spec: Spec, result: RunResult, best: Trial) -> str:
    identity = read_identity(run)
    trained = spec.with_params(best.params | {"model.revision": identity and identity.commit})
    saved = json.loads(Folder(str(best.path)).read("tokenizer_config.json"))
    settings = run.read_json(SETTINGS, SETTINGS_FORMAT)
    snippet = usage(spec.lora is not None, settings, saved)
    return model_card(spec.name, trained, training_facts(trained, result, best), snippet)


def is_card_of(card: str, trial: Trial) -> bool:
    """Every release has written this line, so a winner that is in place is left alone."""
    return f"| Trial | {_trial(trial)} |" in card


def _trial(trial: Trial) -> str:
    return f"{trial.id}, {trial.steps} steps"


def training_facts(trained: Spec, result: RunResult, trial: Trial) -> Facts:
    train, lora = trained.train, trained.lora
    facts: Facts = {"Data": data_line(result.data), "Trial": _trial(trial)}
    facts |= {"Task": trained.task} if trained.task_definition is not DEFAULT_TASK else {}
    given = trained.objective.model_dump(exclude={"rewards"})
    settings = flatten({key: given.get(key) for key in trained.task_definition.keys.model_fields})
    if objective := ", ".join(f"{key} {value}" for key, value in settings.items() if value):
        facts["Objective"] = objective
    if trained.vision and not trained.model.adapter:
        facts["Parts"] = ", ".join(f"{part}: {mode}" for part, mode in trained.modes.items())
    if trained.vision and trained.vision.encoder:
        facts["Vision encoder"] = trained.vision.encoder
    if lora:
        facts |= {"Rank": lora.r, "Alpha": lora.effective_alpha}
        facts |= {"Variant": lora.variant} if lora.variant != "lora" else {}
    if trained.model.quantization:
        facts["Base weights in training"] = trained.model.quantization
    facts |= {"Learning rate": train.lr, "Batch size": train.batch_size}
    if (
        trial.eval_loss is not None
        and result.base.eval_loss is not None
        and trained.task_definition.has_eval_loss
    ):
        facts["Held-out loss"] = f"{result.base.eval_loss:.4f} before, {trial.eval_loss:.4f} after"
    for name, before in result.base.metrics.items():
        facts[f"Held-out {name}"] = f"{before:.4f} before, {trial.metrics[name]:.4f} after"
    return facts


def model_card(title: str, spec: Spec, facts: Facts, snippet: list[str]) -> str:
    base, library = spec.model, "peft" if snippet[0].startswith("from peft") else "transformers"
    header = [f"base_model: {base.name}"] * (not (base.name or "/").startswith("/"))
    start = f"none: a new {base.init.architecture} model" if base.init else base.name
    header += [
        f"library_name: {library}",
        f"pipeline_tag: {'image-text-to-text' if spec.vision else 'text-generation'}",
    ]
    facts = {"Base model": start} | ({"Base revision": base.revision} if base.revision else {}) | facts
    table = ["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items())]
    lines = ["---", *header, "---", "", f"# {title}", "", MADE_WITH, "", *table]
    return "\n".join([*lines, "", "```python", *snippet, "```", ""])


def in_repository(card: str, repo: str) -> str:
    return re.sub(r'(?m)^source = ".*$', f'source = "{repo}"', card)


def usage(is_adapter: bool, settings: dict[str, Any], tokenizer: dict[str, Any]) -> list[str]:
    """A program that prompts the model as it was trained. `tokenizer` is its saved configuration."""
    if settings.get("images"):
        return _usage_with_images(is_adapter, settings, tokenizer)
    template_options = tokenizer.get("chat_template_kwargs", {})
    loader = "AutoPeftModelForCausalLM" if is_adapter else "AutoModelForCausalLM"
    rounding = _QUANTIZED.get(settings.get("quantization") or "")
    names = [*[loader] * (not is_adapter), "AutoTokenizer", *["BitsAndBytesConfig"] * bool(rounding)]
    trust = ", trust_remote_code=True" * settings["trust_remote_code"]
    quantized = f", quantization_config=BitsAndBytesConfig({rounding})" * bool(rounding)
    if settings["chat"]:
        messages = [{"role": "system", "content": settings["system"]}] * bool(settings["system"])
        messages.append({"role": "user", "content": "Hello"})
        options = "tokenize=False, add_generation_prompt=True"
        options += f", **{template_options!r}" * bool(template_options)
        prompting = [
            f"messages = {messages!r}",
            f"text = tokenizer.apply_chat_template(messages, {options})",
        ]
    else:
        prompting = [f'text = {"tokenizer.bos_token + " * bool(settings["bos"])}"Hello"']
    return [
        *[f"from peft import {loader}"] * is_adapter,
        f"from transformers import {', '.join(names)}",
        "",
        _HERE,
        f"tokenizer = AutoTokenizer.from_pretrained(source{trust})",
        f"model = {loader}.from_pretrained(source{quantized}{trust})",
        "",
        *prompting,
        'inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt").to(model.device)',
        *_answering(settings, "tokenizer"),
    ]


def _usage_with_images(is_adapter: bool, settings: dict[str, Any], tokenizer: dict[str, Any]) -> list[str]:
    rounding, trust = (
        _QUANTIZED.get(settings.get("quantization") or ""),
        ", trust_remote_code=True" * settings["trust_remote_code"],
    )
    spared = f"llm_int8_skip_modules={settings.get('unquantized')}"
    loading = f", quantization_config=BitsAndBytesConfig({rounding}, {spared})" * bool(rounding) + trust
    model = [f"model = AutoModelForImageTextToText.from_pretrained(source{loading})"]
    if is_adapter:
        grown = "max(len(processor.tokenizer), base.get_input_embeddings().num_embeddings)"
        model = [
            "config = PeftConfig.from_pretrained(source)",
            "name, revision = config.base_model_name_or_path, config.revision",
            f"base = AutoModelForImageTextToText.from_pretrained(name, revision=revision{loading})",
            *[f"base.resize_token_embeddings({grown})"] * bool(tokenizer.get("trained_tokens")),
            "model = PeftModel.from_pretrained(base, source)",
        ]
    messages = [{"role": "system", "content": [{"type": "text", "text": settings["system"]}]}] * bool(
        settings["system"]
    )
    messages.append({"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hello"}]})
    options = f", **{tokenizer['chat_template_kwargs']!r}" if tokenizer.get("chat_template_kwargs") else ""
    names = ["AutoModelForImageTextToText", "AutoProcessor", *["BitsAndBytesConfig"] * bool(rounding)]
    return [
        *["from peft import PeftConfig, PeftModel"] * is_adapter,
        "from PIL import Image, ImageOps",
        f"from transformers import {', '.join(names)}",
        "",
        _HERE,
        f"processor = AutoProcessor.from_pretrained(source{trust})",
        *model,
        "",
        'image = ImageOps.exif_transpose(Image.open("image.png")).convert("RGB")',
        f"messages = {messages!r}",
        f"text = processor.apply_chat_template(messages, add_generation_prompt=True{options})",
        'inputs = processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt")',
        "inputs = inputs.to(model.device)",
        *_answering(settings, "processor"),
    ]


def _answering(settings: dict[str, Any], decoder: str) -> list[str]:
    limits = f"max_new_tokens={settings['max_new_tokens']}, eos_token_id={settings['stop_ids']}"
    return [
        f"options = dict({limits}, do_sample=False, repetition_penalty=1.0)",
        "output = model.generate(**inputs, **options)",
        f"print({decoder}.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))",
    ]
