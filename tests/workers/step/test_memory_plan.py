"""The plan for a card that is not here, at real sizes, and the bytes that a step then takes."""

import sys
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from tests.support import local
from tests.support import tiny as tiny_data
from tests.support.kernel_counts import Counter, fake_gpu
from tests.support.live_bytes import LiveBytes
from tests.support.local import Listener, make_job
from tests.support.warm_ranks import WarmRanks
from workers.compat.compiled import COMPILERS
from workers.contract.protocol import MicroBatchLimits, Segment
from workers.data.example import Example, TokenSequence
from workers.engine.ddp import DDPEngine
from workers.engine.ranks import one_process
from workers.model import device_memory
from workers.model.meta import meta_model
from workers.runtime.overflow import try_step
from workers.runtime.worker import Worker
from workers.spec import Spec
from workers.step import memory_plan
from workers.step.checkpointing import checkpointable_layers, set_activation_checkpointing
from workers.step.images import pack_lengths
from workers.step.memory_plan import Hardware, plan_memory
from workers.step.runner import StepRunner

ACCEPTANCE = pytest.mark.acceptance
CUDA, BF16 = torch.device("cuda"), torch.bfloat16
NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SIZES = {  # of Llama 3.1 8B, Qwen3 4B, Qwen2.5 0.5B, Gemma 3 4B and Phi-3 mini
    "llama": (128256, 4096, 14336, 32, 8),
    "qwen3": (151936, 2560, 9728, 32, 8),
    "qwen2": (151936, 896, 4864, 14, 2),
    "gemma3_text": (262208, 2560, 10240, 8, 4),
    "phi3": (32064, 3072, 8192, 32, 32),
}


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """Returns a spec and its model on the meta device, from a folder that has no weights."""

    @cache
    def build(family="llama", layers=32, settings=()):
        folder = str(tmp_path_factory.mktemp("config"))
        sizes = dict(zip(NAMES, SIZES[family], strict=True))
        config = AutoConfig.for_model(family, num_hidden_layers=layers, max_position_embeddings=8192, **sizes)
        config.save_pretrained(folder)
        tiny_data.tokenizer().save_pretrained(folder)
        tree = {"name": "test", "output": folder, "model": {"name": folder}, "data": {"train": "rows.jsonl"}}
        spec = Spec.model_validate(tree).with_params(dict(settings))
        return spec, meta_model(spec)[1]

    return build


def rows(count, shared, own):
    """Rows with a common start, which is not trained on."""
    random, weights = np.random.default_rng(0), [0.0] * shared + [1.0] * own
    ids = ([5] * shared + random.integers(6, 30000, own).tolist() for _ in range(count))
    return [Example((TokenSequence.of(row, weights),)) for row in ids]


def planned(described, gigabytes, examples, settings=None, longest=0):
    """Returns the plan for Llama 8B, and the tokens of the first step's micro-batches."""
    spec, model = described()
    spec, hardware = spec.with_params(settings or {}), Hardware(CUDA, gigabytes * 1e9, 1)
    plan = plan_memory(model, spec, BF16, hardware, longest or len(examples[0]), examples)
    return plan, pack_lengths(examples[:16], 1, plan.config, plan.limits)


def test_a_tight_card_checkpoints_some_layers_and_computes_a_common_start_once(described):
    examples = rows(32, shared=450, own=32)
    plan, packs = planned(described, 24, examples)
    assert 0 < plan.limits.checkpointed_layers < 24 and len(packs) == 1 and plan.peak_bytes < 0.9 * 24e9
    kept, repeated = planned(described, 24, examples, {"compute.activation_checkpointing": False})
    assert not kept.recomputed and sum(repeated) > 2 * sum(packs)
    roomy, same = planned(described, 80, examples)
    assert not roomy.recomputed and same == packs


def test_8b_on_a_24_gb_card_gets_large_micro_batches_of_short_examples(described):
    plan, packs = planned(described, 24, rows(32, shared=0, own=128))
    assert min(packs) > 1000 and plan.fits and plan.peak_bytes < 0.9 * 24e9


def test_a_long_example_gets_as_many_checkpointed_layers_as_it_needs(described):
    examples = rows(16, shared=0, own=16)
    plans = [planned(described, 32, examples, longest=longest)[0] for longest in (1000, 2500, 8000)]
    few, some, most = (plan.limits.checkpointed_layers for plan in plans)
    assert 0 == few < some < most < 32 and all(plan.peak_bytes < 0.9 * 32e9 for plan in plans)
    too_small, _ = planned(described, 18, examples, longest=8000)
    assert not too_small.fits and too_small.recomputed == 1 and too_small.peak_bytes == too_small.least_bytes


def test_rollouts_count_as_a_shared_prompt_with_their_own_endings(described):
    prompts = [Example((TokenSequence.of([number] * 400, [0.0] * 400),)) for number in range(1, 5)]
    objective = {"rewards": ["exact_match"], "num_generations": 8, "generation": {"max_new_tokens": 64}}
    settings = {"task": "grpo", "objective": objective, "train.batch_size": 2}
    assert planned(described, 24, prompts, settings)[0].limits.max_tokens > 400 + 8 * 63


def peak_of_two_steps(spec, model, dtype, plan, examples):
    """Counts the live bytes of a model like this one, in real steps on fake tensors, with no fused kernel."""
    with fake_gpu(), patch.dict(COMPILERS, clear=True), LiveBytes() as live, Counter():
        fakes = {}  # by the meta tensor, so that tied weights stay tied
        for module in model.modules():
            for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if old not in fakes:
                    new = torch.empty(old.shape, dtype=torch.float32 if old.requires_grad else dtype)
                    is_weight = isinstance(old, torch.nn.Parameter)
                    fakes[old] = torch.nn.Parameter(new, old.requires_grad) if is_weight else new
                setattr(module, name, fakes[old])
        set_activation_checkpointing(model, plan.limits.checkpointed_layers)
        engine = DDPEngine(one_process(torch.device("cpu")), model, spec.train, dtype, None)
        runner = StepRunner(engine, plan.config, plan.limits, print, None)
        for _ in range(2):  # the optimizer has its state from the second on
            try_step(runner, examples)
    return live.peak


SHORT, SHARED, LONG = (16, 0, 256), (16, 1000, 160), (1, 0, 4096)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "shape", "settings"),
    [
        ("llama", BF16, SHORT, {}),
        *(
            pytest.param(*case, marks=ACCEPTANCE)
            for case in [
                ("llama", BF16, SHARED, {}),
                ("llama", BF16, LONG, {"compute.activation_checkpointing": True}),
                ("llama", BF16, LONG, {"compute.gpus_per_worker": 0.11}),
                ("llama", torch.float16, SHARED, {}),
                ("llama", torch.float32, SHORT, {}),
                ("llama", BF16, SHORT, {"lora.dropout": 0.1}),
                ("llama", BF16, SHORT, {"lora.variant": "dora"}),
                ("llama", BF16, SHORT, {"lora": None}),
                *((family, BF16, SHORT, {}) for family in SIZES if family != "llama"),
            ]
        ),
    ],
    ids=str,
)
def test_the_estimate_is_a_little_above_the_peak_of_a_step(described, family, dtype, shape, settings):
    spec, model = described.__wrapped__(family, 4, tuple(settings.items()))
    examples = rows(*shape)
    plan = plan_memory(model, spec, dtype, Hardware(CUDA, 80e9, 1), len(examples[0]), examples)
    estimate = plan.peak_bytes - memory_plan._RUNTIME_BYTES
    peak = peak_of_two_steps(spec, model, dtype, plan, examples)
    is_usual = (family, dtype, settings) == ("llama", BF16, {})
    assert 1 <= estimate / peak <= (1.1 if is_usual else 1.25)
    assert (0 < plan.recomputed < 1) == ("compute.gpus_per_worker" in settings)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, pytest.param({"model.quantization": "nf4"}, marks=ACCEPTANCE)])
def test_a_worker_takes_the_plan_that_is_made_without_weights(tiny, tmp_path, monkeypatch, settings):
    monkeypatch.setattr(device_memory, "device_bytes", lambda device: 3e6)
    job = make_job(tiny(), tmp_path, settings | {"data.system": "one two three " * 30})
    context = Worker(job, Listener()).job
    hardware, examples = Hardware(torch.device("cpu"), 3e6, 1), context.train.take(range(job.train.rows))
    plan = plan_memory(meta_model(job.spec)[1], job.spec, torch.float32, hardware, job.longest, examples)
    assert context.load(job.spec).limits == plan.limits and plan.limits.max_tokens < 512


OFTEN = ("qwen3_5",)
ODD = ("llama", "gpt2", "gemma3", "gemma3n_text", "gemma4_text", "gpt_oss")
ODD += ("nemotron_h", "falcon_h1", "lfm2", "jamba")


@pytest.mark.slow
@pytest.mark.parametrize("family", [*OFTEN, *(pytest.param(name, marks=ACCEPTANCE) for name in ODD)])
def test_checkpointing_some_layers_recomputes_those_alone_and_changes_nothing(tiny, tmp_path, family):
    settings = {"data.system": "one two three " * 9, "train.max_steps": 2, "lora.dropout": 0.2}
    job = make_job(tiny(family), tmp_path, settings, held_out=[])
    worker, usual = Worker(job, Listener()), MicroBatchLimits(512, 512, 0, 0)
    layers = checkpointable_layers(worker.job.load(job.spec).engine.model)
    calls = []
    for number, layer in enumerate(layers):
        for part in layer.children():
            part.register_forward_pre_hook(lambda *_, number=number: calls.append(number))

    def calls_of(trial, count):
        calls.clear()
        worker.do(Segment(trial, {}, 2), replace(usual, checkpointed_layers=count))
        return np.bincount(calls), local.tensors(local.weights_folder(job, trial))

    once, expected = calls_of("kept", 0)
    for count in {1, len(layers) - 1}:
        found, adapter = calls_of(f"{count} layers", count)
        assert (found > once).tolist() == [number < count for number in range(len(layers))]
        assert local.identical(adapter, expected)


def train_with(job, limits):
    return Worker(job, Listener()).do(Segment("t", {}, 4), limits).history


@ACCEPTANCE
@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed")
def test_checkpointing_some_layers_under_zero3_equals_one_worker(tiny, tmp_path):
    settings, ranks = {"data.system": "one two three " * 9}, WarmRanks()
    sharded = settings | {"compute.workers": 2, "compute.strategy": "zero3"}
    try:
        job = make_job(tiny("qwen3_5"), tmp_path / "two", sharded)
        history = ranks.run(train_with, job, MicroBatchLimits(60, 60, 2, 4))
    finally:
        ranks.stop()
    local.assert_same_training(history, local.train(make_job(tiny("qwen3_5"), tmp_path, settings)))
