"""The sections that are plain lists of keys: `model`, `lora`, `train`, `compute`, `hub` and `tracking`."""

import re
import warnings
from datetime import date
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue, field_validator

from workers.sections.base import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
    Seed,
    Text,
    Texts,
    as_list,
)

TEMPLATES = ("chatml", "zephyr")  # built in: the files in workers/model/templates
# A repository's id on the Hub.
REPOSITORY = re.compile(r"(?!.*(--|\.\.|\.git$))\w([\w.-]{0,94}\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)

TrackerName = Literal["mlflow", "tensorboard", "wandb"]


def _day(text: str) -> str:
    try:
        return date.fromisoformat(text).isoformat()
    except ValueError:
        raise ValueError("is no date. Write it as 2026-01-31") from None


class Init(Section):
    architecture: Text
    config: dict[str, JsonValue] = {}


class Model(Section):
    name: Text | None = None  # None for a new model, which has `init` instead
    init: Init | None = None
    revision: Text | None = None
    adapter: Text | None = None
    tokenizer: Text | None = None
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    quantization: Literal["nf4", "int8"] | None = None
    quantize_experts: bool = True
    dropout: bool = False
    router_loss: Literal["error", "skip"] = "error"
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, JsonValue] = {}
    template_date: Annotated[str, AfterValidator(_day)] | None = None
    special_tokens: list[Text] = []
    trust_remote_code: bool = False


class Lora(Section):
    mutually_exclusive = ("alpha", "alpha_ratio")

    r: Count = 16
    alpha: Count | Positive | None = 32
    alpha_ratio: Positive | None = None
    dropout: Fraction = 0.0
    targets: Literal["all-linear"] | Texts = "all-linear"
    experts: Count | bool | Literal["auto", "legacy"] = "auto"
    modules_to_save: list[Text] = []
    variant: Literal["lora", "rslora", "dora"] = "lora"

    @property
    def effective_alpha(self) -> float:
        alpha = self.alpha or self.r * (self.alpha_ratio or 0)
        return int(alpha) if alpha == int(alpha) else alpha


class Train(Section):
    mutually_exclusive = ("warmup_ratio", "warmup_steps")

    lr: Positive | Literal["auto"] = "auto"
    batch_size: Count = 16
    epochs: Count | Positive | Literal["auto"] = "auto"
    max_steps: Count | None = None
    optimizer: Literal["adamw", "adamw_8bit", "paged_adamw_8bit"] = "adamw"
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    weight_decay: NonNegative = 0.0
    schedule: Literal["auto", "cosine", "linear", "constant"] = "auto"
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = 0.03
    warmup_steps: Natural | None = None
    stable_steps: Natural = 0
    decay_steps: Count | None = None
    clip: NonNegative = 1.0
    seed: Seed = 0
    eval_every: Count | Literal["auto", "epoch"] | None = "auto"
    select: Literal["best", "last"] = "best"
    checkpoint_every: Count | Literal["epoch"] | None = None
    keep_checkpoints: Count = 2


class Compute(Section):
    device: Literal["auto", "cpu", "gpu"] = "auto"
    workers: Count | Literal["auto"] = "auto"
    groups: Count | Literal["auto"] = "auto"
    max_gpus: Count | None = None
    cpus_per_worker: Count | None = None
    gpus_per_worker: Annotated[float, Field(ge=0.01, le=1)] = 1
    accelerator: Text | None = None
    autoscale: bool | Literal["auto"] = "auto"
    strategy: Literal["auto", "ddp", "zero2", "zero3"] = "auto"
    offload: bool = False
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    packing: Literal["auto", "tree", "flat", "padded", "none"] = "auto"
    activation_checkpointing: bool | Literal["auto"] = "auto"
    max_failures: Natural = 3

    @field_validator("accelerator", mode="before", json_schema_input_type=Text | int | None)
    @classmethod
    def _number_as_name(cls, name: object) -> object:
        return str(name) if type(name) is int else name  # as YAML reads 4090

    @property
    def wants_gpu(self) -> bool:
        return bool(self.device == "gpu" or self.accelerator or self.gpus_per_worker < 1)

    @property
    def world_size(self) -> int:
        """`workers` as a number. A run resolves `auto` on its driver. Outside a run it means one."""
        return 1 if self.workers == "auto" else self.workers

    @property
    def resolved_strategy(self) -> str:
        """`strategy` by name. Outside a run, `auto` means the one that partitions least."""
        if self.strategy != "auto":
            return self.strategy
        return "zero2" if self.offload else "ddp"


def _repository(name: str) -> str:
    if not REPOSITORY.fullmatch(name):
        raise ValueError("must be owner/name, such as me/support-intents")
    return name


class Hub(Section):
    repo: Annotated[Text, AfterValidator(_repository)] | None = None
    private: bool = True
    merge: bool = False
    metrics: bool = False


with warnings.catch_warnings(action="ignore"):  # pydantic minds that `register` hides a method of ABCMeta

    class Tracking(Section):
        uri: Text | None = None
        experiment: Text | None = None
        tags: dict[str, str | int | float | bool] = {}
        register: Text | None = None
        alias: Text | None = None
        report_to: list[TrackerName] = []  # MLflow is used whether it is listed or not
        wandb_project: Text | None = None
        wandb_entity: Text | None = None

        @field_validator("report_to", mode="before", json_schema_input_type=TrackerName | list[TrackerName])
        @classmethod
        def _one_as_list(cls, names: object) -> object:
            return as_list(names)
