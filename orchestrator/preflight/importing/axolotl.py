"""Axolotl's config, with the defaults of its release 0.18."""

import math
import re

from orchestrator.preflight.importing import lora, trainer
from orchestrator.preflight.importing.axolotl_data import read_data
from orchestrator.preflight.importing.config import as_flag
from orchestrator.preflight.importing.draft import Batch, Draft
from orchestrator.preflight.importing.rollouts import read_grpo
from workers.secrets import has_password

_TASKS = {"false": "sft", "dpo": "dpo", "grpo": "grpo"}
_LORA_KEYS = (
    "lora_r lora_alpha lora_dropout lora_target_modules lora_target_linear lora_target_parameters "
    "lora_modules_to_save peft_use_rslora peft_use_dora"
)
# Plugins that bring kernels, parallelism or reports, and no other loss.
_HARMLESS_PLUGINS = re.compile(
    r"axolotl\.integrations\.(liger|cut_cross_entropy|kernels|expert_parallel|swanlab|lm_eval)\.\w+"
)
_WARMUP_RATIO, _MOST_WARMUP_STEPS = 0.03, 100


def read_axolotl(draft: Draft) -> None:
    config = draft.config
    if (rl := config.text("rl", "false")) not in _TASKS:
        config.refuse_value(
            "rl", "but only dpo and grpo are supported. Use one of them, or remove it for SFT"
        )
    draft.set("task", _TASKS.get(rl, "sft"))
    trainer.read_model(draft, "base_model base_model_config", "revision_of_model model_revision")
    draft.set("model.tokenizer", draft.pretrained(config.text("tokenizer_config")))
    read_data(draft, is_refused=rl not in _TASKS)
    _read_weights(draft)
    _read_steps(draft, _read_objective(draft, rl in _TASKS))
    _read_reporting(draft)
    plugins = config.values.get("plugins")
    for plugin in plugins if isinstance(plugins, list) else []:
        if not _HARMLESS_PLUGINS.fullmatch(str(plugin)):
            config.refuse(
                "plugins", f"has {plugin}, whose code does not run here. Remove it to train without it"
            )


def _read_weights(draft: Draft) -> None:
    config = draft.config
    adapter = config.choice("adapter", {"lora": "lora", "qlora": "qlora", "false": ""}, "false")
    is_4bit, is_8bit = config.flag("load_in_4bit") or adapter == "qlora", config.flag("load_in_8bit")
    config.section("bnb_config_kwargs", "").choice("bnb_4bit_quant_type", {"nf4": "nf4"}, "nf4")
    quantization = "nf4" if is_4bit else "int8" if is_8bit else None
    lora.set_precision(draft, _dtype(draft), quantization, config.flag("quantize_moe_experts"))
    is_multimodal, is_frozen = bool(config.text("processor_type")), config.flag("freeze_mm_modules")
    if start := config.text("lora_model_dir"):
        config.carry("adapter", "model.adapter")
        lora.set_adapter(draft, start, _LORA_KEYS)
    elif not adapter:
        lora.set_full(draft, _LORA_KEYS)
        if is_multimodal and not is_frozen:
            draft.set("vision.train", dict.fromkeys(("encoder", "connector", "language"), "full"))
    else:
        for name in ("lora_r", "lora_alpha"):
            if not config.has(name):
                config.refuse(name, "is missing, and Axolotl has no default for it. Add it")
        r, alpha = config.number("lora_r", None), config.number("lora_alpha", None)
        lora.set_lora(draft, r, alpha, config.number("lora_dropout", 0), "peft_")
        written = config.get("lora_target_modules")
        targets = written if isinstance(written, str) else config.texts("lora_target_modules")
        if config.flag("lora_target_linear") and not {"lm_head", "embed_tokens"}.intersection(targets):
            targets = lora.ALL_LINEAR
        lora.set_targets(draft, "lora_target_modules", targets)
        lora.read_experts(draft)
        lora.leave_experts_frozen(draft)
        draft.set("lora.modules_to_save", config.texts("lora_modules_to_save"))
        if is_multimodal and (isinstance(targets, list) or targets == lora.ALL_LINEAR):
            draft.note(
                "Only the language model gets LoRA. vision.train.encoder: lora adapts the encoder too."
            )


def _dtype(draft: Draft) -> str:
    config = draft.config
    bf16 = config.text("bf16", "auto")
    is_bf16, is_fp16, is_fp32 = (config.flag(name) for name in ("bfloat16", "float16", "float32"))
    is_fp16 |= config.flag("fp16")
    if is_bf16 or as_flag(bf16) or bf16 == "full":
        return "bf16"
    if is_fp16:
        return "fp16"
    return "auto" if bf16 == "auto" and not is_fp32 else "fp32"


def _read_objective(draft: Draft, is_supported: bool) -> float:
    """Returns the number of rollouts for a prompt."""
    config, section = draft.config, draft.config.section("trl", "")
    beta = section.number("beta", config.number("rl_beta dpo_beta", 0.1 if draft.task == "dpo" else 0))
    if draft.task in ("dpo", "grpo"):
        draft.set("objective.beta", beta)
    if not is_supported:
        section.skip_rest()
    return read_grpo(draft, section) if draft.task == "grpo" else 1


def _read_steps(draft: Draft, rollouts: float) -> None:
    config = draft.config
    trainer.read_optimizer(draft, "optimizer", None)
    trainer.read_length(draft, "num_epochs", 1)
    trainer.read_schedule(draft, "lr_scheduler", "cosine", _WARMUP_RATIO)
    if (
        not (config.has("warmup_steps") or config.has("warmup_ratio"))
        and "train.warmup_ratio" in draft.settings
    ):
        if draft.settings.get("train.max_steps", 0) * _WARMUP_RATIO > _MOST_WARMUP_STEPS:
            draft.set("train.warmup_steps", _MOST_WARMUP_STEPS)
            del draft.settings["train.warmup_ratio"]
        elif "train.epochs" in draft.settings:
            limit = f"{math.floor(_MOST_WARMUP_STEPS / _WARMUP_RATIO):,}"
            why = f"Axolotl's default. Past {limit} steps it is warmup_steps: {_MOST_WARMUP_STEPS} instead"
            draft.set("train.warmup_ratio", _WARMUP_RATIO, why)
    if (floor := config.number("cosine_min_lr_ratio", 0)) == 1:
        draft.set("train.schedule", "constant")
    elif floor:
        config.refuse_value("cosine_min_lr_ratio", "but a cosine here ends near 0. Remove it")
    trainer.read_intervals(draft)
    trainer.check_deepspeed(draft)
    micro_batch, whole = config.count("micro_batch_size", 1), config.count("batch_size", 1)
    accumulation = config.count("gradient_accumulation_steps", whole // micro_batch or 1)
    is_packed = config.flag("sample_packing") and draft.task == "sft"
    draft.batch = Batch(micro_batch, accumulation, "sample_packing" if is_packed else "", rollouts)


def _read_reporting(draft: Draft) -> None:
    config = draft.config
    project, entity = config.text("wandb_project"), config.text("wandb_entity")
    is_on = config.values.get("wandb_mode") != "disabled"
    trackers = ["tensorboard"] if config.flag("use_tensorboard") else []
    if (config.flag("use_wandb") or project) and is_on:
        trackers.append("wandb")
        draft.set("tracking.wandb_project", project)
        draft.set("tracking.wandb_entity", entity)
        if config.values.get("wandb_mode") == "offline":
            draft.note(
                "wandb_mode is offline. Set WANDB_MODE=offline where this runs, or W&B gets the metrics."
            )
    draft.set(
        "tracking.report_to", trackers, "from wandb_project" if trackers == ["wandb"] and project else ""
    )
    if has_password(uri := config.text("mlflow_tracking_uri")):
        config.skip("mlflow_tracking_uri", "It has a password, so it is not copied")
        draft.note("mlflow_tracking_uri has a password, so it is not copied. Put it in MLFLOW_TRACKING_URI.")
    else:
        draft.set("tracking.uri", uri)
    draft.set("tracking.experiment", config.text("mlflow_experiment_name"))
    draft.set("hub.repo", config.text("hub_model_id"))
