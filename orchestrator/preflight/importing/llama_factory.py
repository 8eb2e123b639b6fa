"""LLaMA-Factory's config and its dataset_info.json, with the defaults of its release 0.9."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.preflight.importing import lora, templates, trainer
from orchestrator.preflight.importing.config import Config, as_number
from orchestrator.preflight.importing.datasets import (
    Dataset,
    check_message_keys,
    check_role,
    locate,
    set_held_out,
    set_training_data,
)
from orchestrator.preflight.importing.draft import Batch, Draft
from orchestrator.preflight.importing.templates import ALPACA, ALPACA_TURNS, Turns
from workers.errors import first_line, nearest

_INFO = "dataset_info.json"
_TASKS = {"sft": "sft", "pt": "pretrain", "dpo": "dpo"}
_LORA_KEYS = "lora_rank lora_alpha lora_dropout lora_target additional_target use_rslora use_dora"
_MAX_PIXELS = 768 * 768
_ROLES = {"user": "user", "assistant": "assistant", "system": "system"}
_ROLES |= {"observation": "tool", "function": "assistant"}
_COLUMNS = {"prompt": "prompt", "query": "input", "response": "completion", "images": "image"}
_COLUMNS |= {name: name for name in ("messages", "system", "history", "tools", "chosen", "rejected")}
# Its templates that no model ships.
_TURNS = {
    "alpaca": ALPACA_TURNS,
    "default": Turns("System: {content}{eos}\n", "Human: {content}{eos}\nAssistant:", "{content}{eos}\n"),
    "vicuna": Turns("{content}", "USER: {content} ASSISTANT:", "{content}{eos}"),
}
_VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_HELPFUL = "You are a helpful assistant."
# The system prompts that its commonest templates add, which are those of the models' makers.
_SYSTEMS = {
    "alpaca": f"{ALPACA}\n\n",
    "qwen": f"You are Qwen, created by Alibaba Cloud. {_HELPFUL}",
    "smollm2": "You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
    **dict.fromkeys(("vicuna", "llava", "llava_next"), _VICUNA),
    **dict.fromkeys(("qwen2_vl", "gemma4", "gemma4n", "mimo", "minicpm_v"), _HELPFUL),
}


def read_llama_factory(draft: Draft) -> None:
    config = draft.config
    if config.has("train_dataset") or config.has("model_class"):
        fix = "Write it with model_name_or_path, dataset and stage"
        config.refuse(
            "train_dataset model_class", f"belongs to LLaMA-Factory's v1 format, which is not read. {fix}"
        )
        config.skip_rest()
        return
    if config.values.get("do_train") is False or (config.has("do_predict") and not config.has("do_train")):
        config.refuse(
            "do_train do_predict", "says that nothing is trained. To score a model, see orchestrator eval"
        )
    task = config.choice("stage", _TASKS, "sft")
    is_packed = config.flag("packing", task == "pretrain") | config.flag("neat_packing")
    draft.set("task", "sft" if task == "pretrain" and not is_packed else task)
    trainer.read_model(draft, "model_name_or_path", "model_revision")
    _read_data(draft, task)
    _read_template(draft, task)
    _read_weights(draft)
    trainer.read_hugging_face_keys(draft, 5e-5)
    trainer.check_deepspeed(draft)
    beta = config.number("pref_beta", 0.1)
    draft.set("objective.beta", beta if task == "dpo" else None)
    packing_key = "packing neat_packing" if is_packed and task == "sft" else ""
    if packing_key and not config.flag("neat_packing"):
        draft.note("Packed examples do not attend to one another here, as with neat_packing.")
    sizes = config.count("per_device_train_batch_size", 8), config.count("gradient_accumulation_steps", 1)
    draft.batch = Batch(*sizes, packing_key)


def _read_data(draft: Draft, task: str) -> None:
    config = draft.config
    names, held_out = config.texts("dataset", ","), config.texts("eval_dataset", ",")
    if not names:
        config.refuse("dataset", f"is missing, so this is no config for training. Name a data set of {_INFO}")
    folder, info = _read_info(draft, names + held_out) if names else ("", {})
    train = [_read_dataset(draft, name, info[name], folder, task) for name in names if name in info]
    others = [_read_dataset(draft, name, info[name], folder, task) for name in held_out if name in info]
    for key, listed in (("dataset", names), ("eval_dataset", held_out)):
        if info and (
            missing := next((name for name in listed if not isinstance(info.get(name), dict)), None)
        ):
            fix = f"Did you mean {near}?" if (near := nearest(missing, info)) else "Add it there"
            config.refuse(key, f"has {missing}, which {Path(folder, _INFO)} does not describe. {fix}")
    if (limit := config.number("max_samples", None)) is not None:
        limits: dict[str, Any] = {"config": config, "limit": limit, "limit_name": "max_samples"}
        train, others = (
            [item if item.limit and item.limit <= limit else replace(item, **limits) for item in datasets]
            for datasets in (train, others)
        )
    shares = [as_number(share) or 0 for share in config.texts("interleave_probs", ",")]
    if config.choice("mix_strategy", {"concat": False, "interleave_under": True}, "concat"):
        shares = shares or [1] * len(train)
    if shares and len(shares) != len(names):
        config.refuse("interleave_probs", "must have a number for each data set. Correct it")
    set_training_data(draft, train, shares if len(shares) == len(train) else None)
    set_held_out(draft, others, "val_size")
    draft.set("data.max_length", config.number("cutoff_len", 2048))
    on_prompt, on_last = config.flag("train_on_prompt"), config.flag("mask_history")
    if draft.task != "pretrain":
        draft.set("data.overlong", "truncate", "at the end; LLaMA-Factory shortens both prompt and reply")
    if task == "sft":
        draft.set("data.train_on", "all" if on_prompt else "last" if on_last else "assistant")
    draft.set("data.bad_rows", "skip", "LLaMA-Factory skips them too. Here they are counted")
    if config.flag("disable_shuffling"):
        draft.set("data.shuffle", False)


def _read_info(draft: Draft, names: list[str]) -> tuple[str, dict[str, Any]]:
    config = draft.config
    if (folder := config.text("dataset_dir", "data")) == "ONLINE":
        return "", {name: {"hf_hub_url": name} for name in names}
    path = draft.find(f"{folder}/{_INFO}") or (None if config.has("dataset_dir") else draft.find(_INFO))
    cause = f"neither the current folder nor one around the config has {folder}/{_INFO}"
    try:
        if path and isinstance(info := json.loads(Path(path).read_bytes()), dict) and info:
            return str(Path(path).parent), {
                name: entry for name, entry in info.items() if isinstance(entry, dict)
            }
        cause = f"{path} describes no data sets" if path else cause
    except (OSError, ValueError) as error:
        cause = f"{path} cannot be read ({first_line(error)})"
    config.refuse(
        "dataset_dir dataset", f"needs {_INFO}, but {cause}. Name its folder: --set dataset_dir=FOLDER"
    )
    return "", {}


def _read_dataset(draft: Draft, name: str, described: dict[str, Any], folder: str, task: str) -> Dataset:
    section = draft.config.child(described, f"dataset_info.{name}.", "dataset_info.")
    if section.has("hf_hub_url") or section.has("cloud_file_name"):
        inner = [section.text("folder")] if section.has("folder") else []
        dataset = locate(draft, section, ("hf_hub_url cloud_file_name", "subset", "split"), inner)
        section.skip("file_name", "The Hub comes first")
    else:
        if not (file := section.text("file_name")):
            section.refuse(
                "file_name", "is missing, and so is hf_hub_url. Download the data, and name its file"
            )
        section.skip("split subset folder", "A file has no splits")
        dataset = Dataset({"path": draft.local(str(Path(folder, file)))}, section)
    if (limit := section.number("num_samples", None)) is not None:
        dataset = replace(dataset, limit=limit, limit_name="num_samples")
        if (draft.count_rows(dataset.entry) or limit) < limit:
            section.refuse("num_samples", "is more than the rows, and none is repeated here. Lower it")
    return replace(dataset, entry=dataset.entry | {"columns": _columns(draft, section, task)})


def _columns(draft: Draft, section: Config, task: str) -> dict[str, str]:
    is_chat = section.choice("formatting", {"alpaca": False, "sharegpt": True, "openai": True}, "alpaca")
    if section.flag("ranking") != (task == "dpo") and draft.config.text("stage", "sft") in _TASKS:
        section.refuse("ranking", "must be true for stage: dpo, and only then. Name a data set that fits")
    tags = section.section("tags", "dataset_info.tags.")
    check_message_keys(tags, "role_tag", "content_tag")
    for tag, role in _ROLES.items():
        check_role(tags, f"{tag}_tag", role)
    written = section.section("columns", "dataset_info.columns.")
    for name in ("videos", "audios", "kto_tag"):
        if written.has(name):
            written.refuse(name, "is not supported: rows have text and images here. Leave that data set out")
    named = {role: written.text(name) for name, role in _COLUMNS.items() if written.has(name)}
    if task == "pretrain":
        return {"text": named.get("prompt", "instruction")}
    usual = {"messages": "conversations"} if is_chat else {"prompt": "instruction", "completion": "output"}
    if not (is_chat or section.has("columns")):
        usual["input"] = "input"
    unread = ("completion",) if task == "dpo" else ("chosen", "rejected")
    columns = {role: name for role, name in (usual | named).items() if role not in unread}
    if "input" in columns:
        draft.note(
            "A row's input follows its instruction after a blank line, where LLaMA-Factory has one newline."
        )
    return columns


def _read_template(draft: Draft, task: str) -> None:
    config = draft.config
    added = config.texts("add_tokens", ",") + config.texts("add_special_tokens", ",")
    draft.set("model.special_tokens", added)
    name, thinks = config.text("template"), config.flag("enable_thinking", True)
    system = config.text("default_system", _SYSTEMS.get(name, ""))
    if task == "pretrain":
        config.skip("template", "Plain text is not rendered with a template")
        return
    draft.set(
        "data.system", system, "" if config.has("default_system") else f"the default of its {name} template"
    )
    if name in _TURNS:
        templates.set_turns(draft, _TURNS[name])
    elif name == "empty":
        draft.set("model.chat_template", "none")
    elif name:
        templates.set_named_template(draft, config, "template", name)
    is_own = not draft.template and "model.chat_template" not in draft.settings
    if is_own and config.has("enable_thinking"):
        draft.set("model.chat_template_kwargs", {"enable_thinking": thinks})


def _read_weights(draft: Draft) -> None:
    config = draft.config
    is_bf16, is_fp16 = config.flag("bf16") | config.flag("pure_bf16"), config.flag("fp16")
    quantization = config.choice("quantization_bit", {"4": "nf4", "8": "int8", "false": None}, "false")
    if quantization:
        config.choice("quantization_method", {"bnb": "", "bitsandbytes": ""}, "bnb")
        config.choice("quantization_type", {"nf4": ""}, "nf4")
    else:
        config.skip("quantization_method quantization_type", "quantization_bit is not set")
    lora.set_precision(draft, "bf16" if is_bf16 else "fp16" if is_fp16 else "fp32", quantization)
    mode = config.choice("finetuning_type", {"lora": "lora", "full": "full"}, "lora")
    if len(starts := config.texts("adapter_name_or_path", ",")) > 1:
        fix = "Merge all but the last with orchestrator export --merge"
        config.refuse("adapter_name_or_path", f"names several adapters. {fix}")
    if starts:
        config.carry("finetuning_type", "model.adapter")
        lora.set_adapter(draft, starts[-1], _LORA_KEYS)
    elif mode == "full":
        lora.set_full(draft, _LORA_KEYS)
    else:
        r, targets = config.number("lora_rank", 8), config.texts("lora_target", ",") or ["all"]
        lora.set_lora(draft, r, config.number("lora_alpha", 2 * r), config.number("lora_dropout", 0))
        lora.set_targets(draft, "lora_target", lora.ALL_LINEAR if targets == ["all"] else targets)
        lora.leave_experts_frozen(draft)
        draft.set("lora.modules_to_save", config.texts("additional_target", ","))
    _read_vision(draft, mode)


def _read_vision(draft: Draft, mode: str) -> None:
    config = draft.config
    is_trained = {
        "encoder": not config.flag("freeze_vision_tower", True),
        "connector": not config.flag("freeze_multi_modal_projector", True) and mode == "full",
        "language": not config.flag("freeze_language_model"),
    }
    pixels = config.number("image_max_pixels", _MAX_PIXELS)
    if any("image" in entry["columns"] for entry in draft.settings.get("data.train", [])):
        draft.set("vision.max_pixels", pixels)
        if "model.adapter" not in draft.settings:
            draft.set(
                "vision.train", {part: mode if is_on else "frozen" for part, is_on in is_trained.items()}
            )
