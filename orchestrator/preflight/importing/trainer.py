"""The keys that all three tools pass on to transformers' `Trainer`, with its defaults."""

from pathlib import Path

from orchestrator.preflight.importing.config import as_flag
from orchestrator.preflight.importing.draft import Draft
from orchestrator.specs.yaml_file import read_document
from workers.spec import flatten

_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "adamw_torch_npu_fused")
_OPTIMIZERS = {
    **dict.fromkeys((*_ADAMW, "adamw_torch_xla", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "adamw_torch_4bit"), "adamw_8bit"),
    "paged_adamw_8bit": "paged_adamw_8bit",
}
_SCHEDULES = {name: name for name in ("cosine", "linear", "constant")} | {"constant_with_warmup": "constant"}
_TRACKERS = ("tensorboard", "wandb")


def read_model(draft: Draft, names: str, revision_names: str) -> None:
    config = draft.config
    if not (name := config.text(names)):
        config.refuse(names, "is missing. Add it, or name a model with --model")
    draft.set("model.name", name := draft.pretrained(name))
    if (revision := config.text(revision_names)) != "main" and not name.startswith("/"):
        draft.set("model.revision", revision)
    draft.set("model.trust_remote_code", config.flag("trust_remote_code") or None)


def read_optimizer(draft: Draft, name: str, lr: float | None) -> None:
    config = draft.config
    if (rate := config.number("learning_rate", lr)) is None:
        config.refuse("learning_rate", f"is missing, and {config.tool} has no default for it. Add it")
    draft.set("train.lr", rate)
    draft.set("train.optimizer", config.choice(name, _OPTIMIZERS, "adamw_torch_fused"))
    if (written := config.text(name)) in ("adamw_torch_8bit", "adamw_torch_4bit"):
        draft.note(f"{name}: {written} is torchao's. Here AdamW's state is in bitsandbytes' 8 bits.")
    draft.set("train.betas", [config.number("adam_beta1", 0.9), config.number("adam_beta2", 0.999)])
    draft.set("train.weight_decay", config.number("weight_decay", 0))
    draft.set("train.clip", config.number("max_grad_norm", 1.0))
    draft.set("train.seed", seed := config.number("seed", 42))
    draft.set(
        "data.seed", config.number("data_seed", seed), "" if config.has("data_seed") else "as train.seed"
    )
    if draft.task in ("sft", "pretrain"):
        draft.set("objective.label_smoothing", config.number("label_smoothing_factor", 0) or None)
    else:
        config.skip("label_smoothing_factor", "It is not used in this task")


def read_length(draft: Draft, epochs_name: str, epochs: float) -> None:
    config = draft.config
    epochs = config.number(epochs_name, epochs)
    if (steps := config.number("max_steps", 0)) > 0:
        draft.set("train.max_steps", steps)
    else:
        draft.set("train.epochs", epochs)


def read_schedule(draft: Draft, name: str, default: str, warmup_ratio: float = 0) -> None:
    config = draft.config
    draft.set("train.schedule", config.choice(name, _SCHEDULES, default))
    steps, ratio = config.number("warmup_steps", None), config.number("warmup_ratio", None)
    if config.text(name) == "constant":
        draft.set("train.warmup_steps", 0, f"{name}: constant has no warm-up")
        config.skip("warmup_steps warmup_ratio", "A constant schedule has no warm-up there")
    elif steps and steps < 1:
        draft.set("train.warmup_ratio", steps)
        config.carry("warmup_steps", "train.warmup_ratio")
        config.skip("warmup_ratio", "warmup_steps comes first")
    elif steps or (steps == 0 and ratio is None):
        draft.set("train.warmup_steps", steps)
    else:
        draft.set("train.warmup_ratio", warmup_ratio if ratio is None else ratio)


def read_intervals(draft: Draft) -> None:
    """When to evaluate and checkpoint, and which weights to keep. It needs the held-out rows to be known."""
    config = draft.config
    is_best = config.flag("load_best_model_at_end")
    draft.set("train.select", "best" if is_best else "last")
    if is_best and config.values.get("metric_for_best_model") not in (None, "loss", "eval_loss"):
        config.refuse_value("metric_for_best_model", "but the task's own score picks the weights. Remove it")
    is_evaluated = bool(draft.settings.get("data.eval") or draft.settings.get("data.eval_fraction"))
    for kind, key, strategy_names in (
        ("eval", "train.eval_every", "eval_strategy evaluation_strategy"),
        ("save", "train.checkpoint_every", "save_strategy"),
    ):
        names = f"{kind}_steps {kind}s_per_epoch {strategy_names}"
        steps, strategy = config.number(f"{kind}_steps", 0), config.text(strategy_names)
        per_epoch = config.number(f"{kind}s_per_epoch", 0)
        if kind == "eval" and not is_evaluated:
            config.skip(names, "No rows are held out")
        elif per_epoch == 1 or strategy == "epoch":
            draft.set(key, "epoch")
        elif steps >= 1 and not per_epoch and as_flag(strategy) is not False:
            draft.set(key, steps)
        else:
            config.skip(names, f"It gives no number of steps, so {key} keeps its default")
    draft.set("train.keep_checkpoints", config.number("save_total_limit", 0) or None)


def read_hugging_face_keys(draft: Draft, lr: float) -> None:
    """All that LLaMA-Factory and TRL take straight from `TrainingArguments`."""
    config = draft.config
    read_optimizer(draft, "optim", lr)
    read_length(draft, "num_train_epochs", 3)
    read_schedule(draft, "lr_scheduler_type", "linear")
    read_intervals(draft)
    names = config.texts("report_to", ",")
    draft.set("tracking.report_to", [name for name in _TRACKERS if name in names])
    if others := [name for name in names if name not in (*_TRACKERS, "mlflow", "none")]:
        draft.note(
            f"report_to: {', '.join(others)} is left out. {' and '.join(_TRACKERS)} can be named here."
        )
    repository, is_private = config.text("hub_model_id"), config.flag("hub_private_repo", True)
    if config.flag("push_to_hub"):
        if not repository:
            config.refuse("push_to_hub", "names no repository. Add hub_model_id: owner/name")
        draft.set("hub.repo", repository)
        why = "" if config.has("hub_private_repo") else "a repository is public only if you say so"
        draft.set("hub.private", is_private, why)


def check_deepspeed(draft: Draft) -> None:
    """DeepSpeed's file may override the optimizer, the schedule and the clipping."""
    written = draft.config.values.get("deepspeed")
    if isinstance(written, str) and (path := draft.find(written)):
        written = draft.attempt(lambda: read_document(Path(path)).tree)
    if not isinstance(written, dict):
        return
    own = ["scheduler"] if "scheduler" in written else []
    optimizer = flatten({"optimizer": written["optimizer"]}) if "optimizer" in written else {}
    if any(str(value).lower() not in ("auto", "adam", "adamw") for value in optimizer.values()):
        own.append("optimizer")
    if written.get("gradient_clipping", "auto") not in ("auto", draft.settings["train.clip"]):
        own.append("gradient_clipping")
    if own:
        fix = "Say that with the config's own keys, and remove deepspeed"
        draft.config.refuse("deepspeed", f"has its own {' and '.join(own)}, which is not read. {fix}")
