"""`check` shows what a mixture of experts will train, and refuses what it cannot."""

import json

import pytest

from orchestrator.dataprep.inputs import check_settings
from tests.support import local, plain
from tests.support.previews import refusal
from tests.support.tiny import rows, save_model


@pytest.fixture(autouse=True)
def a_known_machine(monkeypatch):
    monkeypatch.setattr("orchestrator.preflight.estimate._MEASURING_SECONDS", 0)


@pytest.fixture
def check(tiny, invoke):
    def check(*keys, model=None, command=("check", "--json")):
        return invoke(rows(20), f"model.name={model or tiny('glm4_moe')}", *keys, command=command)

    return check


def test_it_lists_what_is_adapted_and_counts_what_a_run_saves(check, tiny, tmp_path):
    report = json.loads(check("lora.r=3", "lora.experts=2", "lora.dropout=0.1").stdout)
    groups = {group["name"]: group for group in report["plan"]["adapted"]}
    job = local.make_job(tiny("glm4_moe"), tmp_path / "run", {"lora.experts": 2, "train.max_steps": 1})
    local.train(job)
    saved = local.tensors(local.weights_folder(job))
    for is_expert in (True, False):
        counted = sum(group["parameters"] for group in groups.values() if group["is_expert"] == is_expert)
        assert counted == sum(saved[name].numel() for name in saved if (".experts." in name) == is_expert) > 0
    assert (groups["experts.down_proj"]["rank"], groups["down_proj"]["rank"]) == (2, 3)
    assert report["plan"]["frozen_experts"] == 0 and "without lora.dropout" in report["notes"][-1]


def test_its_text_names_the_experts_or_says_that_they_are_frozen(check):
    adapted, frozen = (
        check(f"lora.experts={value}", command=["check"]).stdout for value in ("auto", "false")
    )
    assert "LoRA of rank 1 on experts.down_proj, experts.gate_up_proj: 448 parameters." in adapted
    assert "Experts with 6,144 parameters are not adapted." in frozen and "not adapted" not in adapted


def test_a_combination_that_only_a_sweep_makes_is_refused_in_a_line(check):
    space = "sweep.space={lora.variant: [lora, dora], lora.experts: [false, 2]}"
    assert "cannot put dora" in refusal(check("lora.experts=false", space))


@pytest.fixture(scope="module")
def balanced(tmp_path_factory):
    asked_for = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    return save_model("mixtral", tmp_path_factory.mktemp("balanced"), **asked_for)


@pytest.mark.parametrize("key", ["lora=null", "lora.modules_to_save=[gate]"])
def test_routers_are_not_trained_without_the_loss_that_their_config_asks_for(check, tiny, balanced, key):
    message = refusal(check(key, model=balanced))
    assert "router_aux_loss_coef: 0.5" in message and "Set model.router_loss: skip" in message
    assert check(key, "model.router_loss=skip", model=balanced).exit_code == 0
    assert check(key, model=tiny("mixtral")).exit_code == 0


def test_frozen_routers_need_no_loss(balanced, tmp_path):
    job = local.make_job(balanced, tmp_path, {"train.max_steps": 1})
    check_settings(job.spec)
    first = local.train(job)[0]["loss"]
    assert first == pytest.approx(plain.saved_loss(balanced, local.TRAIN_ROWS[:4]), rel=1e-5)
