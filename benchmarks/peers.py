"""The trainers that ours is compared with, on ready token ids. None of this uses the project's code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

Row = dict[str, list[int]]  # input_ids, and a completion_mask that is 1 where a token is trained


@dataclass(frozen=True)
class Setting:
    micro_batch: int  # examples; a step accumulates several
    padding_free: bool = False
    checkpointing: bool = False

    def __str__(self) -> str:
        extras = {"padding-free": self.padding_free, "checkpointing": self.checkpointing}
        return ", ".join([f"batch {self.micro_batch}", *(name for name, is_on in extras.items() if is_on)])


def adapted(model: str, use_gpu: bool, r: int = 16, alpha: float = 32) -> PeftModel:
    """Loads a LoRA model with the seed that our trials start from, and like them with no base dropout."""
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16 if use_gpu else torch.float32)
    for module in base.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    torch.manual_seed(0)
    return get_peft_model(
        base,
        LoraConfig(
            task_type="CAUSAL_LM",
            r=r,
            lora_alpha=alpha,
            target_modules="all-linear",
            fan_in_fan_out=base.config.model_type == "gpt2",
        ),
    )


def padder() -> PreTrainedTokenizerFast:
    """The rows are tokenized already, so all that TRL needs is an id to pad with."""
    backend = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<pad>")


def trl_trainer(
    model: PeftModel, rows: list[Row], held_out: list[Row], batch_size: int, setting: Setting, **options: Any
) -> Any:
    """Sets up one epoch in order, with AdamW at a constant learning rate. `options` go to SFTConfig."""
    from datasets import Dataset, disable_progress_bars
    from trl import SFTConfig, SFTTrainer

    disable_progress_bars()
    half = model.dtype == torch.bfloat16
    config = SFTConfig(
        per_device_train_batch_size=setting.micro_batch,
        gradient_accumulation_steps=batch_size // setting.micro_batch,
        padding_free=setting.padding_free,
        activation_checkpointing=setting.checkpointing,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        completion_only_loss=True,
        max_length=None,
        bf16=half,
        use_cpu=not half,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    return SFTTrainer(
        model,
        config,
        train_dataset=Dataset.from_list(rows),
        eval_dataset=Dataset.from_list(held_out) if held_out else None,
        processing_class=padder(),
    )


def train_plainly(
    model: PeftModel,
    rows: list[Row],
    batch_size: int,
    setting: Setting,
    lr: float,
    on_step: Callable[[float], None],
) -> None:
    """Trains with padded transformers + PEFT, for a machine without TRL."""
    device = torch.device("cuda" if model.dtype == torch.bfloat16 else "cpu")
    trained = [parameter for parameter in model.to(device).train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=lr, weight_decay=0, fused=True)
    for start in range(0, len(rows), batch_size):
        batch, total = rows[start : start + batch_size], torch.zeros((), device=device)
        count = sum(sum(row["completion_mask"]) for row in batch)
        for first in range(0, batch_size, setting.micro_batch):
            ids, mask = (
                pad_sequence(
                    [torch.tensor(row[name]) for row in batch[first:][: setting.micro_batch]], True, -1
                ).to(device)
                for name in ("input_ids", "completion_mask")
            )
            inputs = {
                "attention_mask": ids >= 0,
                "labels": ids.masked_fill(mask != 1, -100),
                "use_cache": False,
            }
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = model(ids.clamp(min=0), num_items_in_batch=count, **inputs).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        on_step(total.item())
