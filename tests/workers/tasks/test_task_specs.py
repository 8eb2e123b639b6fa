"""The `objective` section and `model.init`: defaults that follow the task, and keys that do not fit it."""

import json
import shutil

import pytest
import transformers

import orchestrator as orc
from orchestrator.dataprep.cache import DataSummary
from orchestrator.dataprep.inputs import check_settings
from orchestrator.results import Run
from orchestrator.run_folder.fingerprint import content_digests, differences
from orchestrator.run_folder.result import Scores, Trial
from tests.support import local
from tests.support.tasks import SIZES
from workers.contract.plan import Plan

GRPO = {"task": "grpo", "objective.rewards": ["exact_match"]}
NEW = {"task": "pretrain", "model": {"tokenizer": "a/b", "init": {"architecture": "llama"}}}


def load(overrides):
    return orc.load_spec({"model": {"name": "a/b"}, "data": {"train": "rows.csv"}}, overrides)


@pytest.mark.parametrize(
    ("overrides", "lr", "metric", "beta"),
    [
        ({}, 1e-3, "eval_loss", None),
        ({"lora": None}, 1e-4, "eval_loss", None),
        ({"task": "pretrain"}, 1e-3, "eval_loss", None),
        (NEW, 1e-3, "eval_loss", None),
        ({"task": "dpo"}, 5e-5, "reward_accuracy", 0.1),
        ({"task": "dpo", "lora": None}, 5e-6, "reward_accuracy", 0.1),
        (GRPO, 5e-5, "reward", 0),
    ],
)
def test_defaults_follow_the_task(overrides, lr, metric, beta):
    spec, swept = load(overrides), load(overrides | {"sweep": {"search": "tpe"}})
    assert (Plan(spec, 100, 10).lr, spec.goal.metric, swept.sweep.metric, spec.objective.beta) == (
        lr,
        metric,
        metric,
        beta,
    )
    assert swept.sweep.space["train.lr"].low <= lr <= swept.sweep.space["train.lr"].high
    assert (spec.lora is None) == (overrides is NEW or "lora" in overrides)
    assert orc.load_spec(swept) == swept


def test_held_out_completions_may_be_as_long_as_rollouts():
    assert load(GRPO).eval.generation.max_new_tokens == 512
    assert load(GRPO | {"objective.generation.max_new_tokens": 9}).eval.generation.max_new_tokens == 9
    assert load(GRPO | {"eval.generation.max_new_tokens": 5}).eval.generation.max_new_tokens == 5
    searched = {"sweep.space": {"objective.generation.max_new_tokens": [16, 1024]}, "eval.generation": {}}
    assert load(GRPO | searched).eval.generation.max_new_tokens == 1024
    ranged = {"sweep.space": {"objective.generation.max_new_tokens": {"int": [16, 600]}}}
    assert [load(keys).max_rollout_tokens for keys in ({}, GRPO, GRPO | ranged)] == [0, 512, 600]


def test_plain_cross_entropy_reserves_no_name_for_a_metric():
    metrics = {"eval.metrics": [{"function": "m:kl"}, {"function": "m:train_score"}]}
    for plain in ({}, {"task": "pretrain"}):
        assert load(metrics | plain).score_names == ["eval_loss", "kl", "train_score"]
    for other in ({"task": "dpo"}, {"objective.label_smoothing": 0.1}):
        with pytest.raises(orc.InputError, match="a name that this objective logs"):
            load(metrics | other)


def test_a_reward_cannot_take_the_name_of_a_value_that_its_own_task_logs():
    rewards = {"objective.rewards": [{"function": "m:greedy_reward"}]}
    assert "greedy_reward" in load(GRPO | rewards).score_names
    with pytest.raises(orc.InputError, match="greedy_reward, a name that this objective logs"):
        load(rewards | {"objective.self_critical": {}})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"objective.beta": 0.1}, "objective.beta is for task: dpo or grpo, and this one is sft"),
        ({"task": "dpo", "objective.label_smoothing": 0.1}, "is for task: sft or classify or pretrain"),
        ({"task": "pretrain", "objective.token_weights": {}}, "token_weights is for task: sft,"),
        ({"task": "dpo", "objective.beta": 0}, "is 0, so nothing is learned"),
        ({"task": "grpo"}, "objective.rewards is needed"),
        ({"objective.self_critical": {}}, "objective.rewards is needed"),
        ({"objective.rewards": ["table"]}, "has no use without objective.self_critical"),
        ({"objective.generation.temperature": 1}, "has no use without objective.self_critical"),
        (GRPO | {"objective.num_generations": 1}, "greater than or equal to 2"),
        (GRPO | {"objective.rewards": ["regex"]}, "regex without a pattern"),
        (GRPO | {"objective.rewards": [{"pattern": "("}]}, "no regular expression"),
        (GRPO | {"objective.rewards": [{"name": "valid_json", "rel_tol": 0.1}]}, "only the built-in table"),
        (GRPO | {"objective.rewards": [{"name": "table", "weight": 0}]}, "all have the weight 0"),
        (GRPO | {"objective.rewards": [{"function": "gone.py:f"}]}, "gone.py, which is not a file"),
        (
            GRPO | {"objective.rewards": ["table", {"function": "m:reward"}]},
            "a name that this objective logs",
        ),
        (
            GRPO | {"eval.metrics": [{"function": "m:exact_match"}]},
            "differs from the one in objective.rewards",
        ),
        ({"eval.metrics": [{"name": "table", "weight": 2}]}, "has weight, which an entry does not take"),
        (GRPO | {"data.overlong": "truncate"}, "cut off the end of a prompt"),
        ({"task": "dpo", "data.train_on": "all"}, "has no effect on task: dpo"),
        ({"task": "pretrain", "data.overlong": "error"}, "cuts documents into blocks"),
        ({"data.columns": {"chosen": "a", "rejected": "b"}}, "Set task: dpo"),
        (
            {"task": "dpo", "data.columns": {"prompt": "a", "completion": "b"}},
            "must name chosen and rejected",
        ),
        (
            {"task": "pretrain", "data.train": [{"path": "a.csv", "columns": {"messages": "a"}}]},
            "must name text",
        ),
        ({"sweep.space": {"objective.beta": [0.1]}}, "sweep.space: objective.beta is for task"),
        (GRPO | {"sweep.space": {"objective.rewards": [["table"]]}}, "cannot be searched"),
        (
            {"task": "dpo", "sweep": {"space": {"objective.beta": [0.1, 1]}, "metric": "eval_loss"}},
            "beta scales",
        ),
        (GRPO | {"objective.rewards": [{"function": "m:kl"}]}, "a name that this objective logs"),
        ({"objective": {"self_critical": {}, "rewards": ["table"]}, "data.overlong": "truncate"}, "cut off"),
        (
            {"objective": {"self_critical": {"weight": 1}, "rewards": ["table"], "focal_gamma": 1}},
            "no likelihood",
        ),
        ({"sweep.space": {"objective.self_critical.weight": [0.1]}}, "while objective.self_critical is off"),
        (NEW | {"model.name": "a/b"}, "model.name has no place"),
        (NEW | {"lora.r": 4}, "Set lora: null"),
        (NEW | {"model.tokenizer": None}, "needs model.tokenizer"),
        (NEW | {"task": "dpo"}, "cannot refine"),
    ],
)
def test_a_key_that_does_not_fit_is_refused(overrides, message):
    with pytest.raises(orc.InputError, match=message):
        load(overrides)


@pytest.mark.parametrize(
    ("architecture", "config", "message"),
    [
        ("lama", {}, "Did you mean llama"),
        ("bert", {}, "not a causal language model"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ("llama", {"attention_dropout": 0.1}, "Set model.dropout: true"),
        ("t5", {}, "not a causal language model"),
        ("gemma3", {}, "such as gemma3_text"),
        ("llama", {"hiden_size": 16}, "Did you mean hidden_size"),
        ("llama", {"vocab_size": 9}, "follows the tokenizer"),
        ("llama", {"num_attention_heads": 3}, "does not make a llama model"),
        ("llama", {"hidden_size": "big"}, "does not make a llama model"),
        ("qwen3", {}, "does not divide the 2 attention heads"),
    ],
)
def test_a_new_model_that_cannot_be_made_is_refused(tiny, architecture, config, message):
    init = {"architecture": architecture, "config": SIZES | config}
    with pytest.raises(orc.InputError, match=f"^model.init.*{message}"):
        check_settings(load(NEW | {"model": {"tokenizer": tiny(), "init": init}}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 48}, r"has shape \[32, 47\], not \[32, 48\]"),
        ({"num_hidden_layers": 1}, r"no place for model\.layers\.1"),
        ({"num_hidden_layers": 3}, r"no weights for model\.layers\.2"),
    ],
)
@pytest.mark.slow
def test_weights_that_do_not_match_their_model_are_an_error(tiny, tmp_path, change, message):
    file = shutil.copytree(tiny(), tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(orc.InputError, match=message):
        local.train(local.make_job(str(file.parent), tmp_path))


def test_a_rewards_code_and_settings_are_part_of_a_run(tmp_path):
    def described(code, weight=1, tolerance=0.1):
        (tmp_path / "r.py").write_text(code)
        rewards = [
            {"function": f"{tmp_path}/r.py:f", "weight": weight},
            {"name": "table", "rel_tol": tolerance},
        ]
        spec = load(GRPO | {"objective.rewards": rewards})
        return spec, content_digests(spec, [])

    first = described("f = 1")
    assert not differences(*first, *described("f = 1"))
    for other in (described("f = 2"), described("f = 1", weight=2), described("f = 1", tolerance=0.2)):
        assert differences(*first, *other) == ["the contents of objective.rewards changed"]


def test_beta_scales_nothing_that_ranks_pairs_not_even_among_ties():
    def trial(name, loss, accuracy, gap):
        scores = {"reward_accuracy": accuracy, "log_ratio_margin": gap}
        return Trial(name, {}, "finished", 1, loss, scores, None, None, None)

    trials = [trial("large β", 0.1, 0.8, 2), trial("small β", 0.6, 0.8, 3), trial("wrong", 0.05, 0.7, 9)]
    data = DataSummary(2, 1, 1, {}, {}, 0)
    run = Run("run", "finished", data, Scores(None), trials, None, [], None, None, "reward_accuracy", "max")
    assert [trial.id for trial in run.ranked()] == ["small β", "large β", "wrong"]


@pytest.mark.slow
def test_layers_that_look_ahead_may_be_left_over(tiny, tmp_path):
    file = shutil.copytree(tiny(), tmp_path / "model") / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 1, "num_nextn_predict_layers": 1})
    )
    assert len(local.train(local.make_job(str(file.parent), tmp_path))) == 4


@pytest.mark.slow
def test_a_model_that_sees_its_targets_is_refused(tiny, tmp_path):
    config = transformers.BertConfig(vocab_size=320, initializer_range=0.5, **SIZES)
    transformers.BertLMHeadModel(config).save_pretrained(tmp_path / "model")
    job = local.make_job(str(tmp_path / "model"), tmp_path, {"model.tokenizer": tiny()})
    with pytest.raises(orc.InputError, match="sees the tokens that it should predict"):
        local.train(job)


@pytest.mark.slow
def test_an_architecture_that_would_reload_another_tokenizer_is_refused(tmp_path):
    (tmp_path / "text.txt").write_text("red green blue\n")
    own = orc.train_tokenizer(tmp_path / "text.txt", output=tmp_path / "own", type="bpe", vocab_size=275).path

    def check(architecture):
        init = {"architecture": architecture, "config": SIZES | {"num_key_value_heads": 2}}
        check_settings(load(NEW | {"model": {"tokenizer": own, "init": init}}))

    check("qwen3")
    with pytest.raises(orc.InputError, match="loads a Qwen2Tokenizer, which would not give"):
        check("qwen2")
