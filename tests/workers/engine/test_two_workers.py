"""Training on two real ranks equals training on one, under each strategy.

A case is a check and its argument. `make test` runs the `REPRESENTATIVE` ones for each strategy, and
`make acceptance` the rest.
"""

import shutil
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest

from orchestrator.dataprep.inputs import check_settings
from tests.support import eval_sets, local, plain, tasks, tiny_vision
from tests.support.local import EVAL_ROWS, Listener, identical, make_job, tensors, weights_folder
from tests.support.scarce import room_for
from tests.support.warm_ranks import WarmRanks
from workers.compat.deepspeed import full_shape
from workers.contract.protocol import Baseline, GenerateSamples, Segment, has_diverged
from workers.errors import InputError
from workers.generation import decoding
from workers.model import logprobs
from workers.runtime.worker import Worker

pytestmark = pytest.mark.slow

# Trials, in the order in which one warm group runs them.
TRIALS = {
    "first": {},
    "second": {"lora.r": 5, "train.clip": 0, "train.lr": 1e-3},
    "short steps": {"train.batch_size": 2},  # the last step has one example for two workers
    "saved modules": {"lora.modules_to_save": ["lm_head"]},
    "dora": {"lora.variant": "dora"},
    "ten steps": {"train.max_steps": 10, "train.warmup_steps": 3},
}
HYBRID_TREE = {"data.system": "one two three " * 30, "compute.packing": "tree"}
HYBRID_TREE |= {"compute.micro_batch_tokens": "auto", "compute.activation_checkpointing": True}
# (architecture, settings, held-out rows)
JOBS = {
    "activation checkpointing": ("llama", {"compute.activation_checkpointing": True}, EVAL_ROWS),
    "system prompt": (
        "gemma2",
        {"data.system": "one two three " * 9, "compute.micro_batch_tokens": "auto"},
        EVAL_ROWS,
    ),
    "one eval row": ("gpt2", {}, EVAL_ROWS[:1]),
    "dora from the start": ("gpt2", {"lora.variant": "dora"}, EVAL_ROWS),
    "a head of its own": ("tied_in_name", {}, EVAL_ROWS),
    "short convolution": ("lfm2", {}, EVAL_ROWS),
    "unpacked": ("lfm2", {"compute.packing": "none"}, EVAL_ROWS),
    "padded": ("longrope", {"compute.micro_batch_tokens": 60}, EVAL_ROWS),
    "state space": ("mamba", {}, EVAL_ROWS),
    "experts": ("glm4_moe", {}, EVAL_ROWS),
    "checkpointed experts": ("gpt_oss", {"compute.activation_checkpointing": True}, EVAL_ROWS),
    "delta rule": ("qwen3_5", HYBRID_TREE, EVAL_ROWS),
    "mamba 2": ("falcon_h1", HYBRID_TREE, EVAL_ROWS),
    "shared keys": ("gemma4_text", HYBRID_TREE, EVAL_ROWS),
    "a released encoder": ("qwen3_5", {}, EVAL_ROWS),
    "all weights": ("tied", {"lora": None}, EVAL_ROWS),
    "task metrics": (
        "llama",
        {"eval.metrics": ["exact_match"], "eval.generation.max_new_tokens": 25, "train.eval_every": 9},
        EVAL_ROWS,
    ),
    "tower": ("gemma3", {"lora": None}, EVAL_ROWS),
}
# (settings, tolerance against one worker in fp32)
ZERO_JOBS = {
    "offloaded": ({"compute.offload": True}, 1e-5),
    "bf16": ({"model.dtype": "bf16"}, 0.05),
    "all weights in bf16": ({"model.dtype": "bf16", "lora": None, "compute.offload": True}, 0.05),
}
# (objective, settings)
OBJECTIVES = {name: (name, {}) for name in ("hybrid", "new", "dpo", "grpo with kl", "grpo in full")}
OBJECTIVES["unpacked dpo"] = ("dpo", {"compute.packing": "none"})
OBJECTIVES["padded dpo"] = ("dpo", {"compute.packing": "padded", "compute.micro_batch_tokens": 120})
OBJECTIVES["padded grpo"] = ("grpo with kl", {"compute.packing": "padded", "compute.micro_batch_tokens": 60})
OBJECTIVES["tied rewards"] = ("grpo", {"objective.rewards": [{"pattern": ".*"}]})
# (family, settings). A step of one row leaves a worker with nothing, and some leave both without an image.
ADAPTED = {"vision.train": {"encoder": "lora", "connector": "full"}}
VISION_JOBS = {
    "tiles": ("smolvlm", ADAPTED),
    "a grid of positions": ("qwen", ADAPTED),
    "images, hybrid": ("qwen", tasks.SETTINGS["hybrid"]),
    "all parts": ("smolvlm", {"vision.train": {"encoder": "full", "connector": "full"}, "lora": None}),
    "a new connector": ("siglip", {"lora": None, "train.batch_size": 1, "train.max_steps": 5}),
}
BRIEFLY = {"train.eval_every": 4, "train.checkpoint_every": 2, "eval.generation.max_new_tokens": 3}
NEW_TOKENS = {"model.chat_template": "chatml", "model.special_tokens": [f"<{n}>" for n in range(30)]}
DROPOUT = {"lora.dropout": 0.2}
QUANTIZED = {"model.quantization": "nf4"}
SHORT_COMPLETIONS = {"eval.generation.max_new_tokens": 5}


class Comparison:
    """Runs jobs on two warm ranks, and keeps each one-worker run for the other strategies."""

    def __init__(self, tiny, seeing, new_folder):
        self.tiny, self.seeing, self.new_folder = tiny, seeing, new_folder
        self.ranks, self.strategy, self._on_one = WarmRanks(), None, {}

    def use(self, strategy):
        if strategy != self.strategy:  # Accelerate keeps a process's strategy for good
            self.ranks.stop()
        self.strategy = strategy

    def on_two(self, function, build, settings, *arguments):
        """Returns the job that build(folder, settings) makes, and function(job, *arguments) from rank 0."""
        # A small budget gives the ranks unequal numbers of micro-batches.
        compute = {"compute.workers": 2, "compute.strategy": self.strategy, "compute.micro_batch_tokens": 30}
        job = build(self.new_folder(), compute | settings)
        return job, self.ranks.run(in_small_chunks, function, job, *arguments)

    def on_one(self, name, build, settings, params=None):
        """Returns the job and its history. `name` identifies it among all cases."""
        if name not in self._on_one:
            job = build(self.new_folder(), settings)
            self._on_one[name] = job, local.train(job, params=params)
        return self._on_one[name]

    def llama_job(self, folder, settings):
        return make_job(self.tiny(), folder, SHORT_COMPLETIONS | settings)

    def trial_on_one(self, trial):
        return self.on_one(trial, self.llama_job, {}, TRIALS[trial])


@pytest.fixture(scope="module")
def comparison(tiny, seeing, tmp_path_factory):
    comparison = Comparison(tiny, seeing, partial(tmp_path_factory.mktemp, "job"))
    yield comparison
    comparison.ranks.stop()


# What the ranks run.


def in_small_chunks(function, *arguments):
    logprobs.CHUNK_LOGITS = 320 * 16
    return function(*arguments)


def local_fraction(model):
    parameters = list(model.parameters())
    return sum(p.numel() for p in parameters) / sum(full_shape(p).numel() for p in parameters)


def run_trials(job):
    worker = Worker(job, Listener())
    found = {"loaded weights": local_fraction(worker.job.base._idle)}
    found["base loss"] = worker.do(Baseline()).scores["eval_loss"]
    found["diverged"] = local.train(job, worker, "diverged", {"train.lr": 1e30, "train.clip": 0})
    found |= {name: local.train(job, worker, name, params) for name, params in TRIALS.items()}
    found["trained weights"] = local_fraction(worker.job.engine.logprob_model)
    own = sum(state["exp_avg"].numel() for state in worker.job.engine.optimizer.state.values())
    found["moments"] = own / sum(moment.numel() for moment in local.first_moments(job, "first").values())
    found["samples"] = worker.do(GenerateSamples({}, str(weights_folder(job, "first")))).samples
    return found


def train_with_and_without_a_break(job, params=None):
    """Returns the history, and whether the optimizer's state was offloaded."""
    worker = Worker(job, Listener())
    worker.do(Segment("resumed", params or {}, 2))
    history = local.train(job, worker, "uninterrupted", params)
    local.train(job, worker, "resumed", params)
    engine = worker.job.engine
    return history, bool(engine.zero_stage and engine._deepspeed.zero_use_cpu_optimizer())


def hand_over_and_take_over(job):
    worker = Worker(job, Listener())
    worker.do(Segment("handed over", {}, 2))
    return local.train(job, worker, "taken over")


def run_out_of_memory_on_one_rank(job):
    worker = Worker(job, listener := Listener())
    with room_for(30 if worker.ranks.rank else 10**6, "keeping"):  # the probe needs 24
        history = local.train(job, worker)
    return history, worker.ranks.gather(sum("Out of memory" in note for note in listener.notes))


def train_and_list_the_prompts_sampled(job):
    worker = Worker(job, Listener())
    with mock.patch.object(decoding, "generate", wraps=decoding.generate) as generate:
        history = local.train(job, worker)
    return history, worker.ranks.gather([tuple(ids) for ids in generate.call_args_list[0].args[1]])


# The checks.


def assert_resumed_exactly(job):
    assert identical(tensors(weights_folder(job, "resumed")), tensors(weights_folder(job, "uninterrupted")))


def successive_trials_equal_each_alone_and_zero_partitions(comparison, _):
    job, found = comparison.on_two(run_trials, comparison.llama_job, {})
    # Each held-out row counts once.
    assert found["base loss"] == pytest.approx(plain.saved_loss(comparison.tiny(), EVAL_ROWS), rel=1e-5)
    assert has_diverged(found["diverged"][-1])  # and must leave no trace in the trials after it
    for trial in TRIALS:
        single, expected = comparison.trial_on_one(trial)
        local.assert_same_training(found[trial], expected)
        local.assert_close_tensors(local.first_moments(job, trial), local.first_moments(single))
        reloaded = plain.saved_loss(weights_folder(job, trial), EVAL_ROWS, job.spec.model.name)
        assert reloaded == pytest.approx(found[trial][-1]["eval_loss"], rel=1e-5), trial

    single, _ = comparison.trial_on_one("first")
    samples = Worker(single, Listener()).do(GenerateSamples({}, str(weights_folder(single)))).samples
    assert found["samples"] == samples != []

    partitioned = {"ddp": [], "zero2": ["moments"], "zero3": ["moments", "loaded weights", "trained weights"]}
    for name in partitioned["zero3"]:
        assert found[name] < 0.6 if name in partitioned[comparison.strategy] else found[name] == 1, name


def resuming_with_dropout_is_bit_for_bit(comparison, _):
    job, (history, _) = comparison.on_two(train_with_and_without_a_break, comparison.llama_job, {}, DROPOUT)
    assert_resumed_exactly(job)
    _, without_dropout = comparison.trial_on_one("first")
    with pytest.raises(AssertionError):
        local.assert_same_training(history, without_dropout)


def a_set_gets_its_plain_loss_though_a_rank_has_no_row_of_it(comparison, _):
    def build(folder, settings):
        return eval_sets.with_sets(comparison.llama_job(folder, settings), **sets)

    sets = {"chat": [*eval_sets.ROWS, eval_sets.LONG_ROW], "one": eval_sets.ROWS[:1]}
    job, (history, _) = comparison.on_two(train_with_and_without_a_break, build, {})
    assert_resumed_exactly(job)
    local.assert_same_training(history, comparison.trial_on_one("first")[1])
    for name, rows in sets.items():
        expected = plain.saved_loss(weights_folder(job, "resumed"), rows, job.spec.model.name)
        assert history[-1][f"eval_{name}_loss"] == pytest.approx(expected, rel=1e-5)


def a_checkpoint_moves_between_worker_counts_and_strategies(comparison, _):
    single = comparison.llama_job(comparison.new_folder(), {})
    Worker(single, Listener()).do(Segment("taken over", {}, 2))

    def build(folder, settings):
        job = comparison.llama_job(folder, settings)
        shutil.copytree((single.trials / "taken over").path, (job.trials / "taken over").path)
        return job

    job, history = comparison.on_two(hand_over_and_take_over, build, {})
    _, expected = comparison.trial_on_one("first")
    local.assert_same_training(history, expected)
    single, listener = replace(single, trials=job.trials), Listener()
    local.assert_same_training(local.train(single, Worker(single, listener), "handed over"), expected)
    assert listener.steps == [3, 4]


def a_rank_that_runs_out_of_memory_redoes_its_micro_batches(comparison, _):
    settings = {"compute.micro_batch_tokens": "auto"}
    _, (history, notes) = comparison.on_two(run_out_of_memory_on_one_rank, comparison.llama_job, settings)
    local.assert_same_training(history, comparison.trial_on_one("first")[1])
    assert notes[0] == 0 < notes[1]


def a_job_equals_one_worker_and_reloads(comparison, name):
    architecture, settings, held_out = JOBS[name]
    build = partial(make_job, comparison.tiny(architecture), held_out=held_out)
    job, history = comparison.on_two(local.train, build, settings)
    single, expected = comparison.on_one(name, build, settings)
    local.assert_same_training(history, expected)
    rows, expected_rows = local.scored_rows(job), local.scored_rows(single)
    assert rows.pop("nll") == pytest.approx(expected_rows.pop("nll"), rel=1e-5)
    assert rows == expected_rows
    assert tensors(weights_folder(job)).keys() == tensors(weights_folder(single)).keys()
    held_out = [row | {"system": settings.get("data.system")} for row in held_out]
    reloaded = plain.saved_loss(weights_folder(job), held_out, comparison.tiny(architecture))
    assert reloaded == pytest.approx(history[-1]["eval_loss"], rel=1e-5)


def an_objective_equals_one_worker_and_resumes_exactly(comparison, name):
    objective, settings = OBJECTIVES[name]
    build = partial(tasks.make_job, objective, comparison.tiny())
    job, (history, _) = comparison.on_two(train_with_and_without_a_break, build, BRIEFLY | settings)
    single, expected = comparison.on_one(name, build, BRIEFLY | settings)
    tasks.assert_same_training(history, expected)
    local.assert_close_tensors(local.first_moments(job, "uninterrupted"), local.first_moments(single))
    assert_resumed_exactly(job)


def images_equal_one_worker_though_a_rank_has_none(comparison, name):
    family, settings = VISION_JOBS[name]
    model, vision = comparison.seeing(family), {}
    if family == "siglip":
        model, vision = comparison.tiny(), {"encoder": model}

    def build(folder, settings):
        settings = {"vision": vision} | settings
        return make_job(model, folder, settings, tiny_vision.TRAIN_ROWS, tiny_vision.EVAL_ROWS)

    if (comparison.strategy, name) == ("zero3", "tiles"):
        comparison.ranks.stop()  # so that the model's classes are first imported while it loads
    job, (history, _) = comparison.on_two(train_with_and_without_a_break, build, BRIEFLY | settings)
    single, expected_history = comparison.on_one(name, build, BRIEFLY | settings)
    tasks.assert_same_training(history, expected_history)
    moments, expected = local.first_moments(job, "uninterrupted"), local.first_moments(single)
    # Softmax cancels a key's bias, so its gradient is only rounding error.
    inert = [name for name in expected if name.endswith("k_proj.bias") and "vision" in name]
    local.assert_close_tensors(moments | {name: expected[name] for name in inert}, expected)
    assert_resumed_exactly(job)


def zero_resumes_from_its_fp32_weights_wherever_they_are(comparison, name):
    settings, rtol = ZERO_JOBS[name]
    job, (history, offloaded) = comparison.on_two(
        train_with_and_without_a_break, comparison.llama_job, settings
    )
    _, expected = comparison.on_one(name, comparison.llama_job, {"lora": None} if "lora" in settings else {})
    local.assert_same_training(history, expected, rtol)
    assert offloaded == job.spec.compute.offload
    assert_resumed_exactly(job)


def a_changed_base_equals_one_worker(comparison, name):
    settings = {"new tokens": NEW_TOKENS, "nf4": QUANTIZED}[name]
    _, history = comparison.on_two(local.train, comparison.llama_job, settings)
    local.assert_same_training(history, comparison.on_one(name, comparison.llama_job, settings)[1])


def each_group_is_sampled_on_one_rank_unless_weights_are_partitioned(comparison, name):
    def build(folder, settings):
        return make_job(comparison.tiny(), folder, tasks.GRPO | settings, tasks.TRAIN_ROWS, [])

    settings = {"train.max_steps": 1}
    _, (history, (first, second)) = comparison.on_two(train_and_list_the_prompts_sampled, build, settings)
    tasks.assert_same_training(history, comparison.on_one(name, build, settings)[1])
    if comparison.strategy == "zero3":
        assert first == second and len(first) == 12
    else:
        assert len(first) == len(second) == 6 and not {*first} & {*second}


ALL = ["ddp", "zero2", "zero3"]
# (check, its arguments, the strategies that support it). "tiles" is first, since it needs new processes.
CASES = [
    (images_equal_one_worker_though_a_rank_has_none, VISION_JOBS, ALL),
    (successive_trials_equal_each_alone_and_zero_partitions, ["trials"], ALL),
    (resuming_with_dropout_is_bit_for_bit, ["dropout"], ALL),
    (each_group_is_sampled_on_one_rank_unless_weights_are_partitioned, ["rollouts"], ALL),
    (a_checkpoint_moves_between_worker_counts_and_strategies, ["checkpoint"], ALL),
    (a_set_gets_its_plain_loss_though_a_rank_has_no_row_of_it, ["eval.sets"], ALL),
    (a_job_equals_one_worker_and_reloads, JOBS, ALL),
    (an_objective_equals_one_worker_and_resumes_exactly, OBJECTIVES, ALL),
    (zero_resumes_from_its_fp32_weights_wherever_they_are, ZERO_JOBS, ["zero2", "zero3"]),
    (a_changed_base_equals_one_worker, ["new tokens", "nf4"], ["ddp", "zero2"]),
    (a_rank_that_runs_out_of_memory_redoes_its_micro_batches, ["memory"], ["ddp"]),  # ZeRO restarts, on Ray
]
REPRESENTATIVE = {
    "ddp": {"trials", "checkpoint", "memory", "new tokens", "grpo with kl"},
    "zero2": {"trials", "checkpoint", "all weights in bf16", "dpo", "rollouts"},
    "zero3": {"trials", "dropout", "checkpoint", "tower", "a new connector", "all weights in bf16"},
}


@pytest.mark.parametrize(
    ("strategy", "check", "name"),
    [
        pytest.param(
            *(strategy, check, name),
            id=f"{strategy}-{check.__name__}-{name}",
            marks=() if name in REPRESENTATIVE[strategy] else pytest.mark.acceptance,
        )
        for strategy in (ALL if sys.platform == "linux" else ["ddp"])
        for check, names, strategies in CASES
        for name in names
        if strategy in strategies
    ],
)
def test_on_two_workers(comparison, strategy, check, name):
    comparison.use(strategy)
    check(comparison, name)


def test_zero3_refuses_new_tokens(tiny, tmp_path):
    job = make_job(tiny(), tmp_path, {"compute.workers": 2, "compute.strategy": "zero3"})
    with pytest.raises(InputError, match="zero3 partitions the embeddings"):
        check_settings(job.spec.with_params(NEW_TOKENS))
