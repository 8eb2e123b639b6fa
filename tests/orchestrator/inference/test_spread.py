"""A model that does not fit one device is spread over several, or read from its files, and works the same."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import orchestrator as orc
from tests.support import local
from tests.support.adapters import save_adapter
from tests.support.families import SIZES
from tests.support.finished import finished_run
from tests.support.overflowing import overflowing, without_bf16
from tests.support.tiny import break_training, write_jsonl
from tests.workers.model.test_special_tokens import CHATML
from workers.compat.lazy import recipes
from workers.compat.lazy.tensor import LazyTensor
from workers.generation.pyfunc import PyfuncModel
from workers.model import placement, precision, saved
from workers.model.load import load_model
from workers.sections import Model

ONE_STEP = {"train.lr": 0.02, "train.max_steps": 1, "eval.metrics": ["exact_match"]}
ROWS = local.TRAIN_ROWS[:2], local.EVAL_ROWS[:2]
GPUS = [torch.device("cuda", index) for index in range(3)]


def planned(monkeypatch, *rooms):
    """Places a model whose six layers take 10 each, as do its other weights together."""
    monkeypatch.setattr(placement, "max_memory", lambda *_: dict(zip(GPUS, rooms, strict=False)))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model("llama", **SIZES | {"num_hidden_layers": 6})
        )
    plan = placement.plan_placement(
        model, lambda name, _: 10 * ("up_proj" in name or "head" in name), GPUS[0]
    )
    assert {plan.device_of(name) for name, _ in model.named_parameters() if "layers" not in name} == {GPUS[0]}
    layers = [f"model.layers.{index}" for index in range(6)]
    return "".join("-" if plan.is_offloaded(name) else str(plan.device_of(name).index) for name in layers)


@pytest.mark.parametrize(
    ("rooms", "layers"),
    [
        ((70, 500), "000000"),
        ((60, 60), "000111"),
        ((40, 20, 45), "001122"),
        ((35, 25), "0011--"),
        ((0,), "------"),
    ],
    ids=["fits one", "balanced", "by room", "the rest offloaded", "no room"],
)
def test_layers_leave_the_first_gpu_only_if_they_must(monkeypatch, rooms, layers):
    assert planned(monkeypatch, *rooms) == layers


@pytest.mark.parametrize(("needed", "room"), [(99, 99), (120, 120), (131, 85)])
def test_a_cpu_offloads_only_what_the_system_has_no_room_for(monkeypatch, tmp_path, needed, room):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100, total=130))
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=50))
    monkeypatch.setattr(placement, "_CGROUP_LIMIT", tmp_path / "none")
    assert list(placement.max_memory(torch.device("cpu"), needed).values()) == [room]


def test_a_repositorys_own_code_is_that_of_the_adapters_revision(tiny, tmp_path, hub):
    base = Path(break_training(tiny(), tmp_path / "base"))
    files = {file.name: file.read_bytes() for file in base.iterdir()}
    revision = hub.commit("me/own", files)
    hub.commit("me/own", files | {"broken.py": "raise ValueError('the latest code')"})
    save_adapter(tiny(), adapter := tmp_path / "adapter")
    config = json.loads((file := adapter / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"base_model_name_or_path": "me/own", "revision": revision}))
    assert orc.open_model(adapter, trust_remote_code=True).generate("cat", max_new_tokens=2)
    merged = orc.export(adapter, tmp_path / "out", merge=True, trust_remote_code=True).path
    assert Path(merged, "broken.py").read_bytes() == files["broken.py"]


def results(run):
    registered = PyfuncModel(run.best.path, json.loads(Path(run.path, "generation.json").read_text()))
    opened = orc.open_model(run)
    answers = [opened.generate("cat", base=base) for base in (False, True)]
    answers += [*opened.generate(["red dog", "sun"]), *registered.predict(["cat"])]
    scores = orc.evaluate(run).scores
    return answers, [side.value for score in scores.values() for side in (score.tuned, score.base)]


@pytest.fixture
def loaded(monkeypatch):
    """For each model that loads, whether it had offloaded weights, and whether it was on several devices."""
    found, load = [], saved.from_pretrained

    def watched(*args, **options):
        model, report = load(*args, **options)
        is_offloaded = any(isinstance(weight, LazyTensor) for weight in model.parameters())
        found.append((is_offloaded, hasattr(model, "hf_device_map")))
        return model, report

    monkeypatch.setattr(saved, "from_pretrained", watched)
    return found


CASES = [
    ("tied", CHATML | {"lora.variant": "dora"}),
    ("llama", {"model.quantization": "nf4"}),
    ("gpt2", {"model.quantization": "int8"}),
    ("qwen3_moe", {"model.quantization": "nf4", "lora.experts": 2}),
    ("llama", {"lora": None}),
    ("llama", {"lora.modules_to_save": ["lm_head", "down_proj"], "lora.targets": ["q_proj"]}),
    *((family, {}) for family in ("qwen3_5", "gemma2", "mamba", "llama4_text", "gpt_oss", "deepseek_v3")),
]


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [pytest.param(*case, marks=pytest.mark.acceptance if index else ()) for index, case in enumerate(CASES)],
)
def test_scores_and_answers_do_not_depend_on_the_placement(
    tiny, tmp_path, monkeypatch, loaded, architecture, settings
):
    run = finished_run(tiny(architecture), tmp_path, ONE_STEP | settings, *ROWS)
    answers, scores = results(run)
    assert set(loaded) == {(False, False)}
    monkeypatch.setitem(recipes.BLOCK_ELEMENTS, "cpu", 1200)
    # Accelerate takes these for two devices, and hooks the layers as it would on two GPUs.
    monkeypatch.setattr("accelerate.utils.modeling.check_device_same", lambda *devices: True)
    first, second = torch.device("cpu"), torch.device("cpu", 1)
    for rooms, expected in (
        ({torch.device("cpu"): 0}, (True, False)),
        ({first: 0, second: 1e9}, (False, True)),
    ):
        loaded.clear()
        monkeypatch.setattr(placement, "max_memory", lambda *_, rooms=rooms: rooms)
        assert results(run) == (answers, pytest.approx(scores, rel=1e-5))
        assert set(loaded) == {expected}


def test_training_loads_straight_onto_its_device_and_is_never_spread(tiny, monkeypatch):
    monkeypatch.setattr(placement, "max_memory", None)
    model = load_model(Model(name=tiny()), torch.bfloat16, torch.device("meta"))
    assert {(weight.device.type, weight.dtype) for weight in model.parameters()} == {("meta", torch.bfloat16)}


def test_a_model_that_overflows_fp16_is_used_in_fp32(tiny, tmp_path, monkeypatch, capsys):
    save_adapter(overflowing(tiny(), tmp_path / "base", "activations"), adapter := tmp_path / "adapter")
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS[1])

    def use():
        pieces = []
        answer = orc.open_model(adapter).generate("cat", max_new_tokens=4, on_text=pieces.append)
        return answer, "".join(pieces), orc.evaluate(adapter, data=data).scores

    expected = use()
    without_bf16(monkeypatch)
    assert use() == expected and capsys.readouterr().err.count(precision.FALLBACK_NOTE) == 2
    assert orc.benchmark(adapter, only="perplexity", data=data).dtype == "fp32"
    with pytest.raises(orc.InputError, match="overflows fp16"):
        orc.evaluate(adapter, data=data, overrides={"model.dtype": "fp16"})
