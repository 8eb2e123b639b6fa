"""Imported specs against real TRL, and against the examples of the other tools' repositories."""

import json
import os
from dataclasses import fields
from pathlib import Path

import pytest

import orchestrator as orc
from benchmarks.imports import outcome
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.dataprep.rows import encode_records, read_sources
from orchestrator.dataprep.sources import resolve_sources
from orchestrator.preflight.importing.batch_size import examples_per_sequence
from orchestrator.preflight.preview import preview
from tests.support import local
from tests.support.tiny import write_jsonl
from workers.contract.protocol import WorkerJob
from workers.data.shards import write_split
from workers.storage import Folder

pytestmark = pytest.mark.acceptance

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The rest, such as the schedule, the clipping, the targets and the loss's mask, is left to TRL's defaults.
CONFIG = {
    "model_name_or_path": MODEL,
    "use_peft": True,
    "lora_r": 8,
    "lora_dropout": 0.0,
    "learning_rate": 2e-3,
    "weight_decay": 0.1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "train_sampling_strategy": "sequential",
    "bf16": False,
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
}


def chats(count):
    sums = [
        (f"What is {n} plus {3 * n}?", f"It is {4 * n}." + " I added them." * (n % 5)) for n in range(count)
    ]
    return [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in sums
    ]


def completions(count):
    pairs = [row["messages"] for row in chats(count)]
    return [{"prompt": user["content"], "completion": " " + reply["content"]} for user, reply in pairs]


def trl_trainer(folder, rows, **keys):
    """Writes a config, and builds from it the trainer that `trl sft` does."""
    from datasets import load_dataset
    from trl import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser, get_peft_config

    (folder / "rows").mkdir()
    write_jsonl(folder / "rows/train.jsonl", rows)
    keys |= {"dataset_name": str(folder / "rows"), "output_dir": str(folder / "theirs")}
    (config := folder / "sft.yaml").write_text(json.dumps(CONFIG | keys))
    parser = TrlParser((ScriptArguments, SFTConfig, ModelConfig))
    script, arguments, model = parser.parse_args_and_config(["--config", str(config)])
    arguments.model_init_kwargs = {"dtype": model.dtype}
    data = load_dataset(script.dataset_name, cache_dir=str(folder / "cache"))[script.dataset_train_split]
    return config, SFTTrainer(MODEL, args=arguments, train_dataset=data, peft_config=get_peft_config(model))


def our_losses(spec, folder):
    spec, sources = resolve_sources(spec)
    encoded = encode_records(open_inputs(spec).encoder, sources, read_sources(spec.data, sources))
    examples = [result.example for _, result in encoded]
    splits = [
        write_split(Folder(str(folder / name)), part) for name, part in (("train", examples), ("eval", []))
    ]
    longest = max(len(example.sequences[0]) for example in examples)
    job = WorkerJob(spec, Folder(str(folder / "trials")), *splits, longest, False, 1, base=MODEL)
    return [record["loss"] for record in local.train(job) if "loss" in record]


def test_an_imported_config_gives_trls_losses(tmp_path):
    config, trainer = trl_trainer(tmp_path, completions(14))  # so that each epoch ends on a short step
    trainer.model.save_pretrained(tmp_path / "start")
    trainer.train()
    theirs = [record["loss"] for record in trainer.state.log_history if "loss" in record]

    # A starting adapter is refused unless its rank, alpha and targets are the spec's.
    path, start = (
        orc.import_spec(config, tmp_path / "ours.yaml").path,
        {"model.adapter": str(tmp_path / "start")},
    )
    ours = our_losses(orc.load_spec(path, start), tmp_path / "same")
    other = our_losses(orc.load_spec(path, start | {"train.schedule": "cosine"}), tmp_path / "other")
    gap, control = (max(abs(a - b) for a, b in zip(theirs, losses, strict=True)) for losses in (ours, other))
    print(f"TRL {theirs}\nours {ours}\nlargest gap {gap:.2g}; with a cosine schedule {control:.2g}")
    assert len(theirs) == 8 and gap < 1e-3 < control


@pytest.mark.parametrize("keys", [{}, {"max_length": 20}])
def test_a_chat_has_trls_tokens_but_for_what_follows_its_stop_token(tmp_path, keys):
    config, trainer = trl_trainer(tmp_path, chats(3), **keys)
    spec = orc.load_spec(orc.import_spec(config, tmp_path / "ours.yaml").path)
    for ours, theirs in zip(preview(*resolve_sources(spec), None), trainer.train_dataset, strict=True):
        (sequence,) = ours.sequences
        tail = [] if keys else trainer.processing_class.encode("\n")
        assert sequence.input_ids + tail == theirs["input_ids"] == theirs["labels"]
        assert all(sequence.weights[1:])


def test_the_measured_packing_is_trls(tmp_path):
    config, trainer = trl_trainer(tmp_path, chats(200), packing=True, max_length=256)
    spec = orc.load_spec(orc.import_spec(config, tmp_path / "ours.yaml").path)
    theirs = 200 / len(trainer.train_dataset)
    assert theirs > 3 and examples_per_sequence(spec) == (pytest.approx(theirs), 200)
    assert spec.train.batch_size == round(4 * theirs)


def test_trls_defaults_are_those_of_the_installed_release(tmp_path, tiny):
    from trl import DPOConfig, GRPOConfig, SFTConfig

    (tmp_path / "rewards.py").write_text("def short(completions): return [0.0] * len(completions)")
    keys = {"model_name_or_path": tiny(), "dataset_name": str(tmp_path / "absent.jsonl")}
    for task, kind in {"sft": SFTConfig, "dpo": DPOConfig, "grpo": GRPOConfig}.items():
        rewards = {"reward_funcs": ["rewards.short"]} if task == "grpo" else {}
        (config := tmp_path / f"{task}.json").write_text(json.dumps(keys | rewards))
        spec = orc.load_spec(orc.import_spec(config, tmp_path / f"{task}.yaml", tool=f"trl-{task}").path)
        theirs = {field.name: field.default for field in fields(kind)}
        ours = {"learning_rate": spec.train.lr, "num_train_epochs": spec.train.epochs}
        ours |= {"lr_scheduler_type": spec.train.schedule, "max_grad_norm": spec.train.clip}
        ours |= {"weight_decay": spec.train.weight_decay, "seed": spec.train.seed}
        ours |= {"max_length": spec.data.max_length, "beta": spec.objective.beta}
        if sampling := spec.objective.generation:
            ours |= {"temperature": sampling.temperature, "max_completion_length": sampling.max_new_tokens}
        assert all(theirs[name] == value for name, value in ours.items() if name in theirs), task


@pytest.mark.parametrize("variable", ["AXOLOTL_EXAMPLES", "LLAMA_FACTORY_EXAMPLES"])
def test_each_example_imports_or_is_refused_by_its_key(variable, tmp_path, monkeypatch):
    if not (folder := os.environ.get(variable)):
        pytest.skip(f"set {variable} to the examples folder of that repository")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    kinds = []
    for number, config in enumerate(sorted(Path(folder).rglob("*.y*ml"))):
        kind, keys = outcome(config, tmp_path / f"{number}.yaml", 4)
        written = config.read_text("utf-8") + " dataset"  # whose lack is the fault of a config for inference
        assert not kind.startswith("refused") or any(key.partition(".")[0] in written for key in keys), config
        kinds.append(kind)
    assert kinds.count("imported") >= 20 and "refused" in kinds
