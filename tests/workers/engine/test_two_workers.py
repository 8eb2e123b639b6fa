"""G2 and G4 over two real ranks. Starting them is slow, so each strategy runs all its cases in one launch."""

import shutil
import sys
from dataclasses import replace

import pytest
from accelerate.state import AcceleratorState

from orchestrator.dataprep.inputs import check_settings
from tests.support import local, plain, tasks, tiny_vision
from tests.support.local import EVAL_ROWS, Listener, identical, make_job, tensors, weights_folder
from tests.support.processes import on_ranks
from tests.support.scarce import room_for
from workers.contract.protocol import Baseline, GenerateSamples, Segment, has_diverged
from workers.errors import InputError
from workers.model import logprobs
from workers.runtime.worker import Worker

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]  # the first test of a strategy waits for all

# Trials, in the order in which one warm group runs them.
TRIALS = {
    "first": {},
    "second": {"lora.r": 5, "train.clip": 0, "train.lr": 1e-3},
    "short steps": {"train.batch_size": 2},  # the last step has one example for two workers
    "saved modules": {"lora.modules_to_save": ["lm_head"]},
    "dora": {"lora.variant": "dora"},
    "ten steps": {"train.max_steps": 10, "train.warmup_steps": 3},
}
# Groups of their own: (architecture, settings, held-out rows).
JOBS = {
    "recomputed": ("llama", {"compute.activation_checkpointing": True}, EVAL_ROWS),
    "system prompt": (
        "gemma2",
        {"data.system": "one two three " * 9, "compute.micro_batch_tokens": "auto"},
        EVAL_ROWS,
    ),
    "one eval row": ("gpt2", {}, EVAL_ROWS[:1]),
    "dora from the start": ("gpt2", {"lora.variant": "dora"}, EVAL_ROWS),
    "a head of its own": ("tied_in_name", {}, EVAL_ROWS),
    "unpacked": ("lfm2", {}, EVAL_ROWS),
    "state space": ("mamba", {}, EVAL_ROWS),
    "all weights": ("tied", {"lora": None}, EVAL_ROWS),
    "task metrics": (
        "llama",
        {"eval.metrics": ["exact_match"], "eval.generation.max_new_tokens": 25, "train.eval_every": 9},
        EVAL_ROWS,
    ),
    "tower": ("gemma3", {"lora": None}, EVAL_ROWS),
}
# Further groups for each stage: (settings, how near they come to one worker in fp32).
ZERO_JOBS = {
    "offloaded": ({"compute.offload": True}, 1e-5),
    "bf16": ({"model.dtype": "bf16"}, 0.05),
    "all weights in bf16": ({"model.dtype": "bf16", "lora": None, "compute.offload": True}, 0.05),
}
# (objective, settings)
OBJECTIVES = {name: (name, {}) for name in ("hybrid", "new", "dpo", "grpo with kl", "grpo in full")}
OBJECTIVES["unpacked dpo"] = ("dpo", {"compute.packing": "none"})
OBJECTIVES["tied rewards"] = ("grpo", {"objective.rewards": [{"pattern": ".*"}]})
# (family, settings). A step of one row leaves a worker with nothing, and some leave both without an image.
ADAPTED = {"vision.train": {"encoder": "lora", "connector": "full"}}
SEEING = {
    "tiles": ("smolvlm", ADAPTED),
    "a grid of positions": ("qwen", ADAPTED),
    "images, hybrid": ("qwen", tasks.SETTINGS["hybrid"]),
    "all parts": ("smolvlm", {"vision.train": {"encoder": "full", "connector": "full"}, "lora": None}),
    "a new connector": ("siglip", {"lora": None, "train.batch_size": 1, "train.max_steps": 5}),
}
BRIEFLY = {"train.eval_every": 4, "train.checkpoint_every": 2, "eval.generation.max_new_tokens": 3}
NEW_TOKENS = {"model.chat_template": "chatml", "model.special_tokens": [f"<{n}>" for n in range(30)]}
DROPOUT = {"lora.dropout": 0.2}
SHORT_ANSWERS = {"eval.generation.max_new_tokens": 5}


def job_with_images(name, tiny, seeing, folder, compute):
    family, settings = SEEING[name]
    model, vision = (tiny(), {"encoder": seeing(family)}) if family == "siglip" else (seeing(family), {})
    settings = {"vision": vision} | compute | BRIEFLY | settings
    return local.make_job(model, folder, settings, tiny_vision.TRAIN_ROWS, tiny_vision.EVAL_ROWS)


def run_out_of_memory_on_one_rank(job, worker):
    job, listener = (
        replace(job, spec=job.spec.with_params({"compute.micro_batch_tokens": "auto"})),
        Listener(),
    )
    worker.take(job, listener)
    with room_for(20 if worker.ranks.rank else 10**6, "keeping"):
        history = local.train(job, worker, "scarce")
    return history, worker.ranks.gather(sum("Out of memory" in note for note in listener.notes))


def train_with_a_break(job):
    worker = Worker(job, Listener())
    worker.do(Segment("broken", {}, 2))
    history = local.train(job, worker, "unbroken")
    local.train(job, worker, "broken")
    return history, job.spec.compute.strategy != "ddp" and bool(
        worker._engine._engine.zero_use_cpu_optimizer()
    )


def share_held(network):
    sizes = [(p.numel(), getattr(p, "ds_numel", p.numel())) for p in network.parameters()]
    return sum(held for held, _ in sizes) / sum(whole for _, whole in sizes)


def run_everything(main, others):
    logprobs.CHUNK_LOGITS = 320 * 16
    found = {
        "tiles": train_with_a_break(others.pop("tiles"))
    }  # first, since its parts are imported as it loads
    AcceleratorState._reset_state()
    worker = Worker(main, Listener())
    (base,) = worker._bases.values()
    found |= {"share loaded": share_held(base._idle), "base": worker.do(Baseline()).scores["eval_loss"]}
    found["exploded"] = local.train(main, worker, "exploded", {"train.lr": 1e30, "train.clip": 0})
    found |= {name: local.train(main, worker, name, params) for name, params in TRIALS.items()}
    found["share held"] = share_held(worker._engine.scorer)
    state = sum(one["exp_avg"].numel() for one in worker._engine.optimizer.state.values())
    found["share of state"] = state / sum(one.numel() for one in local.first_moments(main, "first").values())
    found["answers"] = worker.do(GenerateSamples({}, str(weights_folder(main, "first")))).samples

    worker.do(Segment("broken", DROPOUT, 2))
    local.train(main, worker, "unbroken", DROPOUT)
    local.train(main, worker, "broken", DROPOUT)
    worker.do(Segment("handed over", {}, 2))
    found["taken over"] = local.train(main, worker, "taken over")
    if main.spec.compute.strategy == "ddp":
        found["scarce"] = run_out_of_memory_on_one_rank(main, worker)
    for name, job in others.items():
        AcceleratorState._reset_state()  # a real group has a process to itself
        found[name] = train_with_a_break(job) if name in ZERO_JOBS | OBJECTIVES | SEEING else local.train(job)
    return found


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    job = make_job(tiny(), tmp_path_factory.mktemp("alone"), SHORT_ANSWERS)
    Worker(job, Listener()).do(Segment("taken over", {}, 2))
    return job, {name: local.train(job, trial=name, params=params) for name, params in TRIALS.items()}


@pytest.fixture(scope="module", params=["ddp", "zero2", "zero3"] if sys.platform == "linux" else ["ddp"])
def pair(request, tiny, seeing, tmp_path_factory, alone):
    folder = tmp_path_factory.mktemp(request.param)
    # A small budget gives the ranks unequal numbers of micro-batches.
    compute = {"compute.workers": 2, "compute.strategy": request.param, "compute.micro_batch_tokens": 30}
    main = make_job(tiny(), folder / "main", compute | SHORT_ANSWERS)
    shutil.copytree((alone[0].trials / "taken over").path, (main.trials / "taken over").path)
    others = {
        name: make_job(tiny(architecture), folder / name, compute | settings, held_out=held_out)
        for name, (architecture, settings, held_out) in JOBS.items()
    }
    further = {name: settings for name, (settings, _) in ZERO_JOBS.items() if request.param != "ddp"}
    further |= {"nf4": {"model.quantization": "nf4"}} if request.param != "zero3" else {}
    further |= {"new tokens": NEW_TOKENS} if request.param != "zero3" else {}
    others |= {name: make_job(tiny(), folder / name, compute | more) for name, more in further.items()}
    for name, (objective, more) in OBJECTIVES.items():
        others[name] = tasks.make_job(objective, tiny(), folder / name, compute | BRIEFLY | more)
    others |= {name: job_with_images(name, tiny, seeing, folder / name, compute) for name in SEEING}
    return main, others, on_ranks(run_everything, folder, main, others)


@pytest.mark.parametrize("trial", TRIALS)
def test_successive_trials_on_two_workers_equal_each_alone_on_one(pair, alone, trial):
    main, _, found = pair
    assert has_diverged(found["exploded"][-1])  # it ran before them
    local.assert_same_training(found[trial], alone[1][trial])
    local.assert_close_tensors(local.first_moments(main, trial), local.first_moments(alone[0], trial))
    reloaded = plain.saved_loss(weights_folder(main, trial), EVAL_ROWS, main.spec.model.name)
    assert reloaded == pytest.approx(found[trial][-1]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("name", JOBS)
def test_other_kinds_of_job_on_two_workers_equal_one(pair, tiny, tmp_path, name):
    architecture, settings, held_out = JOBS[name]
    _, others, found = pair
    on_one = make_job(tiny(architecture), tmp_path, settings, held_out=held_out)
    local.assert_same_training(found[name], local.train(on_one))
    rows, expected = local.scored_rows(others[name]), local.scored_rows(on_one)
    assert rows.pop("nll") == pytest.approx(expected.pop("nll"), rel=1e-5)
    assert rows == expected
    assert tensors(weights_folder(others[name])).keys() == tensors(weights_folder(on_one)).keys()
    held_out = [row | {"system": settings.get("data.system")} for row in held_out]
    reloaded = plain.saved_loss(weights_folder(others[name]), held_out, tiny(architecture))
    assert reloaded == pytest.approx(found[name][-1]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_objective_on_two_workers_equals_one_and_resumes_exactly(pair, tiny, tmp_path, name):
    (objective, settings), job, (history, _) = OBJECTIVES[name], pair[1][name], pair[2][name]
    on_one = tasks.make_job(objective, tiny(), tmp_path, BRIEFLY | settings)
    tasks.assert_same_training(history, local.train(on_one))
    local.assert_close_tensors(local.first_moments(job, "unbroken"), local.first_moments(on_one))
    assert identical(tensors(weights_folder(job, "broken")), tensors(weights_folder(job, "unbroken")))


@pytest.mark.parametrize("name", SEEING)
def test_images_on_two_workers_equal_one_though_a_share_has_none(pair, tiny, seeing, tmp_path, name):
    job, (history, _) = pair[1][name], pair[2][name]
    on_one = job_with_images(name, tiny, seeing, tmp_path, {})
    tasks.assert_same_training(history, local.train(on_one))
    ours, expected = local.first_moments(job, "unbroken"), local.first_moments(on_one)
    inert = [name for name in expected if name.endswith("k_proj.bias") and "vision" in name]
    local.assert_close_tensors(ours | {name: expected[name] for name in inert}, expected)
    assert identical(tensors(weights_folder(job, "broken")), tensors(weights_folder(job, "unbroken")))


def test_one_rank_that_runs_out_of_memory_redoes_its_share(pair, alone):
    if pair[0].spec.compute.strategy != "ddp":
        pytest.skip("ZeRO restarts the group, which needs Ray")
    history, complaints = pair[2]["scarce"]
    local.assert_same_training(history, alone[1]["first"])
    assert complaints[0] == 0 < complaints[1]


def test_each_held_out_row_counts_once(pair, tiny):
    assert pair[2]["base"] == pytest.approx(plain.saved_loss(tiny(), EVAL_ROWS), rel=1e-5)


def test_zero_really_partitions(pair):
    main, _, found = pair
    partitioned = {
        "ddp": [],
        "zero2": ["share of state"],
        "zero3": ["share of state", "share loaded", "share held"],
    }
    for name in partitioned["zero3"]:
        assert found[name] < 0.6 if name in partitioned[main.spec.compute.strategy] else found[name] == 1


def test_resuming_with_dropout_is_bit_for_bit(pair):
    main = pair[0]
    assert identical(tensors(weights_folder(main, "broken")), tensors(weights_folder(main, "unbroken")))
    assert not identical(tensors(weights_folder(main, "broken")), tensors(weights_folder(main, "first")))


def test_a_checkpoint_moves_between_worker_counts_and_strategies(pair, alone):
    main, _, found = pair
    local.assert_same_training(found["taken over"], alone[1]["first"])
    listener = Listener()
    on_one = replace(alone[0], trials=main.trials)
    local.assert_same_training(
        local.train(on_one, Worker(on_one, listener), "handed over"), alone[1]["first"]
    )
    assert listener.steps == [3, 4]


def test_answers_are_the_same_on_two_workers(pair, alone):
    expected = (
        Worker(alone[0], Listener()).do(GenerateSamples({}, str(weights_folder(alone[0], "first")))).samples
    )
    assert pair[2]["answers"] == expected != []


@pytest.mark.parametrize("name", ZERO_JOBS)
def test_zero_resumes_from_its_fp32_weights_wherever_they_are(pair, tiny, tmp_path, name):
    _, others, found = pair
    if name not in others:
        pytest.skip("this is about ZeRO")
    (settings, rtol), (history, offloaded), job = ZERO_JOBS[name], found[name], others[name]
    on_one = make_job(tiny(), tmp_path, {"lora": None} if "lora" in settings else {})
    local.assert_same_training(history, local.train(on_one), rtol)
    assert offloaded == job.spec.compute.offload
    assert identical(tensors(weights_folder(job, "broken")), tensors(weights_folder(job, "unbroken")))


def test_new_tokens_on_two_workers_equal_one(pair, tiny, tmp_path):
    if "new tokens" not in pair[1]:
        with pytest.raises(InputError, match="zero3 partitions the embeddings"):
            check_settings(pair[0].spec.with_params(NEW_TOKENS))
    else:
        local.assert_same_training(pair[2]["new tokens"], local.train(make_job(tiny(), tmp_path, NEW_TOKENS)))


def test_a_quantized_base_on_two_workers_equals_one(pair, tiny, tmp_path):
    if "nf4" not in pair[1]:
        pytest.skip("ZeRO-3 cannot partition it")
    on_one = make_job(tiny(), tmp_path, {"model.quantization": "nf4"})
    local.assert_same_training(pair[2]["nf4"], local.train(on_one))
