"""What is trained, and what is saved."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.support import local, plain
from tests.support.local import EVAL_ROWS, Listener, make_job, tensors, weights_folder
from workers.contract.protocol import Baseline
from workers.errors import InputError, as_passing_fault
from workers.model.load import load_model, load_skeleton
from workers.model.lora_targets import resolve_targets
from workers.runtime.worker import Worker
from workers.sections import Lora, Model

PROJECTIONS = ["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma3", {}),
        ("qwen3_moe", {}),
        ("tied", {"lora.modules_to_save": ["lm_head"]}),
        ("tied", {"lora": None}),
        ("gemma3", {"lora": None}),
        ("qwen3_moe", {"lora": None}),
    ],
    ids=str,
)
def test_saved_weights_give_the_reported_loss_and_not_the_bases(tiny, tmp_path, architecture, settings):
    job = make_job(tiny(architecture), tmp_path, settings)
    reported = local.train(job)[-1]["eval_loss"]
    assert plain.saved_loss(weights_folder(job), EVAL_ROWS, tiny(architecture)) == pytest.approx(
        reported, rel=1e-5
    )
    assert plain.saved_loss(tiny(architecture), EVAL_ROWS) != pytest.approx(reported, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"lora.targets": ["q_proj"]}], ids=str)
def test_lora_stays_out_of_a_vision_tower(tiny, tmp_path, settings):
    job = make_job(tiny("gemma3"), tmp_path, settings)
    local.train(job)
    assert all("language_model" in name for name in tensors(weights_folder(job)))


@pytest.mark.slow
def test_training_all_weights_leaves_a_vision_tower_alone(tiny, tmp_path):
    job = make_job(tiny("gemma3"), tmp_path, {"lora": None})
    local.train(job)
    before, after = tensors(tiny("gemma3")), tensors(weights_folder(job))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "language_model" in name} != set(before)


def test_all_linear_is_every_projection_but_the_head(tiny):
    assert resolve_targets(load_skeleton(Model(name=tiny())), Lora()).target_modules == PROJECTIONS


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (Lora(targets=["q_proj", "v_porj"]), f'"v_porj".*{", ".join(PROJECTIONS)}.*Did you mean "v_proj"'),
        (Lora(targets=["lm_head"]), 'lora.targets: "lm_head"'),
        (Lora(targets=["proj"]), 'lora.targets: "proj"'),
        (Lora(modules_to_save=["embed_token"]), 'lora.modules_to_save.*Did you mean "embed_tokens"'),
    ],
)
def test_a_name_that_matches_nothing_is_refused(tiny, lora, message):
    with pytest.raises(InputError, match=message):
        resolve_targets(load_skeleton(Model(name=tiny())), lora)


@pytest.fixture(scope="module")
def earlier(tiny, tmp_path_factory):
    job = make_job(tiny(), tmp_path_factory.mktemp("earlier"))
    return local.train(job)[-1]["eval_loss"], weights_folder(job)


def test_training_starts_from_the_given_adapter(tiny, tmp_path, earlier):
    job = make_job(tiny(), tmp_path, {"model.adapter": str(earlier[1])})
    worker = Worker(job, Listener())
    assert worker.do(Baseline()).scores["eval_loss"] == earlier[0]
    reported = local.train(job, worker)[-1]["eval_loss"]
    assert reported < earlier[0]
    assert plain.saved_loss(weights_folder(job), EVAL_ROWS, tiny()) == pytest.approx(reported, rel=1e-5)
    assert json.loads((weights_folder(job) / "adapter_config.json").read_text())["r"] == 3


def test_a_starting_adapter_that_is_away_for_a_moment_blames_no_trial(tiny, tmp_path):
    job = make_job(tiny(), tmp_path, {"model.adapter": str(tmp_path / "unmounted")})
    with pytest.raises(Exception) as raised:
        local.train(job)
    assert as_passing_fault(raised.value)


def test_the_base_beneath_a_starting_adapter_is_scored_as_the_base_alone(tiny, tmp_path, earlier):
    alone = Worker(make_job(tiny(), tmp_path / "alone"), Listener()).do(Baseline()).scores
    worker = Worker(make_job(tiny(), tmp_path / "on", {"model.adapter": str(earlier[1])}), Listener())
    assert worker.do(Baseline(without_adapter=True)).scores == alone != worker.do(Baseline()).scores


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda found: {f"module.{name}": tensor for name, tensor in found.items()}, "has no place for"),
        (lambda found: dict(list(found.items())[1:]), "it lacks"),
        (lambda found: {name: tensor[:2].clone() for name, tensor in found.items()}, "has shape"),
    ],
)
def test_an_adapter_that_does_not_fit_is_an_error(tiny, tmp_path, earlier, damage, message):
    adapter = shutil.copytree(earlier[1], tmp_path / "adapter")
    save_file(damage(tensors(earlier[1])), adapter / "adapter_model.safetensors")
    with pytest.raises(InputError, match=f"model.adapter: .*{message}"):
        Worker(make_job(tiny(), tmp_path, {"model.adapter": str(adapter)}), Listener()).do(Baseline())


def test_a_base_with_missing_weights_is_an_error(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    save_file(
        {k: v for k, v in tensors(tiny()).items() if k != "lm_head.weight"}, model / "model.safetensors"
    )
    with pytest.raises(InputError, match=r"no weights for lm_head\.weight"):
        load_model(Model(name=str(model)), torch.float32)
