"""The configs of `trl sft`, `trl dpo` and `trl grpo`, with the defaults of TRL 1."""

from dataclasses import replace
from typing import Any

from orchestrator.preflight.importing import lora, trainer
from orchestrator.preflight.importing.config import Config, as_flag
from orchestrator.preflight.importing.datasets import Dataset, locate, set_held_out, set_training_data
from orchestrator.preflight.importing.draft import Batch, Draft
from orchestrator.preflight.importing.rollouts import read_grpo

_LORA_KEYS = (
    "lora_r lora_alpha lora_dropout lora_target_modules lora_target_parameters lora_modules_to_save "
    "use_rslora use_dora"
)
_GRPO_KEYS = ("reward_funcs", "reward_model_name_or_path", "num_generations", "max_completion_length")
_DPO_KEYS = ("beta", "precompute_ref_log_probs", "max_prompt_length")
_SFT_KEYS = ("packing", "assistant_only_loss", "completion_only_loss", "dataset_text_field")
_LONGEST = 2**20  # for no limit, since the model's context applies too
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "auto": "auto"}

Row = dict[str, Any]


def read_trl(draft: Draft, task: str | None = None) -> None:
    config = draft.config
    trainer.read_model(draft, "model_name_or_path", "model_revision")
    draft.set("model.tokenizer", draft.pretrained(config.text("tokenizer_name_or_path")))
    train, held_out, shares = _read_datasets(draft)
    row = next(iter(draft.first_rows(train[0].entry)), {}) if train else {}
    unreadable = draft.unreadable
    draft.set("task", task or _guess_task(draft, row), "from --tool" if task else "guessed")
    columns = _read_shape(draft, row, unreadable)
    train, held_out = (
        [replace(dataset, entry=dataset.entry | columns) for dataset in datasets]
        for datasets in (train, held_out)
    )
    set_training_data(draft, train, shares)
    if not _is_evaluated(config) and config.has("test_split_size"):
        draft.note("test_split_size sets rows aside, which TRL would not score. Here they are scored.")
    set_held_out(draft, held_out, "test_split_size")
    _read_weights(draft)
    trainer.read_hugging_face_keys(draft, 2e-5 if draft.task == "sft" else 1e-6)
    trainer.check_deepspeed(draft)
    order = {"random": True, "group_by_length": True, "sequential": False}
    if not config.choice("train_sampling_strategy", order, "random"):
        draft.set("data.shuffle", False)
    if draft.task != "sft":
        draft.set("objective.beta", config.number("beta", 0.1 if draft.task == "dpo" else 0))
    rollouts = read_grpo(draft, config) if draft.task == "grpo" else 1
    is_packed = config.flag("packing") and draft.task == "sft"
    if config.text("packing_strategy", "bfd") != "bfd" and is_packed:
        draft.note("packing_strategy splits long examples. Here each stays whole, or is truncated.")
    sizes = config.count("per_device_train_batch_size", 8), config.count("gradient_accumulation_steps", 1)
    draft.batch = Batch(*sizes, "packing" if is_packed else "", rollouts)


def _is_evaluated(config: Config) -> bool:
    return as_flag(config.text("eval_strategy evaluation_strategy", "no")) is not False


def _read_datasets(draft: Draft) -> tuple[list[Dataset], list[Dataset], list[float]]:
    """Returns those to train on, those to score, and the shares of the first."""
    config = draft.config
    if sections := config.entries("datasets"):
        config.skip(
            "dataset_name dataset_config dataset_train_split dataset_test_split", "datasets comes first"
        )
        train = []
        for section in sections:
            files = section.texts("data_files") or section.texts("data_dir")
            train.append(locate(draft, section, ("path", "name", "split"), files))
            if names := section.texts("columns"):
                draft.note(
                    f"Columns other than {', '.join(names)} may be read too. See `orchestrator preview`."
                )
        shares = [section.number("fraction", 0) for section in sections]
        return train, [], shares if any(shares) else []
    if not config.has("dataset_name"):
        config.refuse("dataset_name", "is missing. Add it, as in --set dataset_name=owner/name")
        return [], [], []
    train = [locate(draft, config, ("dataset_name", "dataset_config", "dataset_train_split"))]
    if not _is_evaluated(config):
        config.skip("dataset_test_split", "eval_strategy is off")
        return train, [], []
    return (
        train,
        [locate(draft, config, ("dataset_name", "dataset_config", "dataset_test_split"), None, "test")],
        [],
    )


def _guess_task(draft: Draft, row: Row) -> str:
    """TRL has the task in its command, and not in the file."""
    config = draft.config
    if any(map(config.has, _GRPO_KEYS)):
        task = "grpo"
    elif any(map(config.has, _SFT_KEYS)):
        return "sft"
    else:
        task = "dpo" if any(map(config.has, _DPO_KEYS)) or "chosen" in row else "sft"
    if task == "sft" and row:
        return task
    draft.note(f"The file does not say which of TRL's commands it is for. {task} is assumed; --tool can say.")
    return task


def _read_shape(draft: Draft, row: Row, unreadable: str) -> dict[str, Any]:
    """Sets what TRL decides from the first row. Returns the columns, as part of an entry."""
    config = draft.config
    if draft.task != "grpo":
        is_unlimited = "max_length" in config.values and not config.has("max_length")
        length = config.number("max_length max_seq_length", _LONGEST if is_unlimited else 1024)
        draft.set("data.max_length", length, "only the model's context is a limit" if is_unlimited else "")
        draft.set("data.overlong", "truncate")
    is_chat = any(
        isinstance(row.get(name), list) for name in ("prompt", "messages", "conversations", "chosen")
    )
    _read_template(draft, is_plain := bool(row) and not is_chat)
    if draft.task != "sft":
        if not row:
            fix = "If they are text and not messages, set model.chat_template: none, as in TRL"
            draft.note(f"The rows could not be read ({unreadable}). {fix}.")
        return {}
    text, is_pair = config.text("dataset_text_field", "text"), "prompt" in row and "completion" in row
    on_completion, on_assistant = (
        config.flag("completion_only_loss", is_pair),
        config.flag("assistant_only_loss"),
    )
    draft.set("data.train_on", "assistant" if on_completion or on_assistant else "all")
    if not is_plain:
        draft.note(
            "A reply is trained through its stop token. TRL also trains what follows that, such as a "
            "newline, so its loss may average over one more token for each reply."
        )
    if not row:
        draft.note(
            f"The rows could not be read ({unreadable}), so they are assumed to be chats or plain text. "
            "For prompts and completions, set data.train_on: assistant, and for those in plain text also "
            "model.chat_template: none."
        )
        return {"columns": {"text": text}} if text != "text" else {}
    if is_pair:
        return {"columns": {"prompt": "prompt", "completion": "completion"}}
    if is_chat:
        return {"columns": {"messages": "messages" if "messages" in row else "conversations"}}
    if text not in row:
        config.refuse(
            "dataset_text_field", f'is "{text}", but the rows have {", ".join(row)}. Name one of those'
        )
    return {"columns": {"text": text}}


def _read_template(draft: Draft, is_plain: bool) -> None:
    config = draft.config
    path, jinja = config.text("chat_template_path"), config.text("chat_template")
    if eos := config.text("eos_token"):
        config.skip("eos_token", "A reply ends as the tokenizer or its template has it")
        if not is_plain:
            draft.note(
                "eos_token is left out: the token that ends the template's turns is trained, and stops."
            )
        elif not (draft.tokenizer and draft.tokenizer.eos_token == eos):
            config.refuse("eos_token", "cannot replace the tokenizer's own for rows of text. Remove it")
    if is_plain:
        config.skip("chat_template_path chat_template chat_template_kwargs", "The rows are not chats")
        draft.set("model.chat_template", "none", "TRL gives a template only to messages")
        return
    draft.template = jinja
    draft.set("model.chat_template_kwargs", config.get("chat_template_kwargs"))
    if path.endswith((".jinja", ".j2")):
        draft.set("model.chat_template", draft.local(path))
    elif path:
        config.refuse(
            "chat_template_path", "names another model. Save its template as a .jinja file, and name that"
        )


def _read_weights(draft: Draft) -> None:
    config = draft.config
    stored, is_fp16 = config.choice("dtype torch_dtype", _DTYPES, "float32"), config.flag("fp16")
    stored = config.section("model_init_kwargs", "").choice("dtype torch_dtype", _DTYPES | {"": stored}, "")
    dtype = "bf16" if config.flag("bf16", not is_fp16) else "fp16" if is_fp16 else stored
    is_4bit, is_8bit = config.flag("load_in_4bit"), config.flag("load_in_8bit")
    config.choice("bnb_4bit_quant_type", {"nf4": "nf4"}, "nf4")
    lora.set_precision(draft, dtype, "nf4" if is_4bit else "int8" if is_8bit else None)
    if not config.flag("use_peft"):
        lora.set_full(draft, _LORA_KEYS)
        return
    sizes = config.number("lora_r", 16), config.number("lora_alpha", 32), config.number("lora_dropout", 0.05)
    lora.set_lora(draft, *sizes)
    targets = config.texts("lora_target_modules")
    lora.set_targets(draft, "lora_target_modules", targets[0] if len(targets) == 1 else targets)
    lora.read_experts(draft)
    draft.set("lora.modules_to_save", config.texts("lora_modules_to_save"))
