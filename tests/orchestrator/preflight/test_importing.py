"""`init --from`. The configs and their rows are model-written."""

import json
import sys

import pytest
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.dataprep.sources import resolve_sources
from orchestrator.preflight.preview import preview
from tests.support.tiny import rows, write_jsonl

INSTRUCTIONS = [
    {"instruction": "sun", "input": "moon", "output": "star"},
    {"instruction": "rain", "input": "", "output": "snow"},
    {"instruction": "{{ 1 }}", "output": "wind"},
]
CHATS = [
    {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "sun"}]}
    for row in rows(10)
]
PAIRS = [{"prompt": row["prompt"], "chosen": "sun", "rejected": "moon"} for row in rows(4)]
INFO = {
    "tasks": {"file_name": "tasks.jsonl"},
    "chats": {
        "file_name": "chats.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages"},
        "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user"},
    },
    "pairs": {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "columns": {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"},
    },
}


@pytest.fixture
def theirs(tiny, tmp_path, monkeypatch):
    """Writes a config in project/configs, whose paths start from project. Imports run in another folder."""
    project = tmp_path / "project"
    for folder in (project / "data", project / "configs", tmp_path / "elsewhere"):
        folder.mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    for name, content in {"tasks": INSTRUCTIONS, "chats": CHATS, "pairs": PAIRS, "plain": rows(8)}.items():
        write_jsonl(project / f"data/{name}.jsonl", content)
    (project / "data/dataset_info.json").write_text(json.dumps(INFO))
    usual = {
        "axolotl": {
            "base_model": tiny(),
            "learning_rate": "2e-4",
            "datasets": [{"path": "data/chats.jsonl", "type": "chat_template"}],
        },
        "llama-factory": {"model_name_or_path": tiny(), "dataset": "chats"},
        "trl": {"model_name_or_path": tiny(), "dataset_name": "data/chats.jsonl"},
    }

    def theirs(tool, **keys):
        (path := project / "configs/theirs.yml").write_text(json.dumps(usual[tool] | keys, indent=1))
        return path

    return theirs


def imported(path, **options):
    output = next(name for at in range(99) if not (name := path.parents[2] / f"specs/{at}.yaml").exists())
    return orc.load_spec(orc.import_spec(path, output, **options).path)


def refused(path, **options):
    """The keys that the refusal names."""
    with pytest.raises(orc.InputError) as caught:
        imported(path, **options)
    return [line.split(": ", 1)[1].split()[0] for line in str(caught.value).splitlines()[:-1]]


def texts(spec):
    """Each example, with what is trained in brackets."""
    return [
        "".join(f"[{text}]" if is_trained else text for text, is_trained in example.sequences[0].spans)
        for example in preview(*resolve_sources(spec), None)
    ]


@pytest.mark.parametrize(
    ("tool", "keys", "train", "data", "lora"),
    [
        ("axolotl", {}, (2e-4, 1, 1, "cosine", 0.03), (512, "drop", "assistant"), None),
        ("llama-factory", {}, (5e-5, 8, 3, "linear", 0), (2048, "truncate", "assistant"), (8, 16, 0)),
        ("trl", {"use_peft": "yes"}, (2e-5, 8, 3, "linear", 0), (1024, "truncate", "all"), (16, 32, 0.05)),
    ],
)
def test_a_silent_file_gets_that_tools_defaults(theirs, tool, keys, train, data, lora):
    spec = imported(theirs(tool, **keys))
    ours = spec.train
    assert (ours.lr, ours.batch_size, ours.epochs, ours.schedule, ours.warmup_ratio) == train
    assert (spec.data.max_length, spec.data.overlong, spec.data.train_on) == data
    assert (spec.lora and (spec.lora.r, spec.lora.alpha, spec.lora.dropout)) == lora
    assert (spec.data.evaluated, ours.select, ours.seed) == (False, "last", 42)
    assert len(texts(spec)) == len(CHATS)  # so the path leads from the spec's folder to the rows


def test_every_key_is_accounted_for_in_the_file(theirs):
    keys = {"adapter": "qlora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True, "val_set_size": 2}
    keys |= {"micro_batch_size": 2, "gradient_accumulation_steps": 3, "warmup_steps": 0.1, "eval_steps": 5}
    keys |= {"wandb_project": "mine", "use_tensorboard": True, "flash_attention": True, "gptq": False}
    result = orc.import_spec(path := theirs("axolotl", **keys, load_in_8bit=False, wandb_name=None))
    spec, account = orc.load_spec(result.path), result.path.read_text("utf-8").partition("Carried over")[2]
    status = {key.key: key.status for key in result.keys}
    assert all(name in status and name in account for name in json.loads(path.read_text()))
    assert (status["eval_steps"], status["flash_attention"]) == ("carried over", "not needed")
    assert (spec.model.quantization, spec.lora.r, spec.data.eval_fraction) == ("nf4", 4, 0.2)
    assert (spec.train.batch_size, spec.train.warmup_ratio, spec.train.eval_every) == (6, 0.1, 5)
    assert (spec.tracking.report_to, spec.tracking.wandb_project) == (["tensorboard", "wandb"], "mine")
    assert "set 48 to match 8" in result.notes[-1]


def test_all_keys_that_change_what_is_learned_are_refused_at_once(theirs):
    keys = {"neftune_noise_alpha": 5, "never_seen": False, "optimizer": "muon", "adam_epsilon": 1e-5}
    keys |= {"micro_batch_size": 0, "weight_decay": -1, "plugins": ["my.Loss"], "hub_model_id": "no-owner"}
    path = theirs("axolotl", **keys)
    assert {*refused(path)} >= {*keys} - {"hub_model_id"} and not (path.parents[2] / "specs").exists()
    assert refused(path, overrides=dict.fromkeys({*keys} - {"hub_model_id"})) == ["hub_model_id"]
    assert imported(path, overrides=dict.fromkeys(keys) | {"adam_epsilon": "1e-8", "neftune_noise_alpha": 0})


@pytest.mark.parametrize(
    ("entry", "key"),
    [
        ({"type": "my_module.load"}, "type"),
        ({"roles_to_train": ["user"]}, "roles_to_train"),
        ({"message_property_mappings": {"role": "speaker"}}, "message_property_mappings.role"),
        ({"split": "train[5:]"}, "split"),
        ({"never_seen": 1}, "never_seen"),
    ],
)
def test_keys_inside_a_data_set_are_not_dropped_either(theirs, entry, key):
    entry = {"path": "data/chats.jsonl", "type": "chat_template"} | entry
    assert refused(theirs("axolotl", datasets=[entry])) == [f"datasets.0.{key}"]


def test_alpaca_rows_get_axolotls_prompts(theirs):
    spec = imported(theirs("axolotl", datasets=[{"path": "data/tasks.jsonl", "type": "alpaca"}]))
    with_input, empty, missing = texts(spec)
    assert with_input.startswith("<s>Below is an instruction that describes a task, paired with an input")
    assert with_input.endswith(".\n\n### Instruction:\nsun\n\n### Input:\nmoon\n\n### Response:\n[star</s>]")
    assert empty.startswith("<s>Below is an instruction that describes a task. Write")
    assert missing.endswith("request.\n\n### Instruction:\n{{ 1 }}\n\n### Response:\n[wind</s>]")


def test_a_format_of_ones_own_stays_text_in_the_template(theirs):
    kind = {
        "system_prompt": '{% "a" %} ',
        "format": "{instruction}+{input}{{x}}",
        "no_input_format": "{instruction}:",
    }
    spec = imported(theirs("axolotl", datasets=[{"path": "data/tasks.jsonl", "type": kind}]))
    assert texts(spec)[:2] == ['<s>{% "a" %} sun+moon{x}[star</s>]', '<s>{% "a" %} rain:[snow</s>]']


def test_a_named_template_is_written_out_for_a_model_that_lacks_it(theirs):
    assert (
        "<start_of_turn>model\n[sun<end_of_turn>"
        in texts(imported(theirs("axolotl", chat_template="gemma")))[0]
    )
    assert "\nAssistant:[sun</s>]" in texts(imported(theirs("llama-factory", template="default")))[0]
    assert refused(theirs("llama-factory", template="mistral")) == ["template"]
    assert refused(theirs("llama-factory", template="my_own")) == ["template"]


def test_trl_trains_on_what_the_rows_shape_decides(theirs):
    first = rows(1)[0]
    plain = texts(imported(theirs("trl", dataset_name="data/plain.jsonl")))[0]
    assert plain == f"<s>{first['prompt']}[{first['completion']}</s>]"
    assert texts(imported(theirs("trl")))[0].startswith("<s>[<|user|>")
    assert texts(imported(theirs("trl", assistant_only_loss=True)))[0].startswith("<s><|user|>")


def test_the_batch_counts_the_examples_in_packed_sequences(theirs):
    same = [{"prompt": "sun", "completion": "moon"}] * 30
    write_jsonl(theirs("trl").parents[1] / "data/same.jsonl", same)
    keys = {"dataset_name": "data/same.jsonl", "per_device_train_batch_size": 2}
    unpacked = imported(theirs("trl", **keys))
    length = len(next(preview(*resolve_sources(unpacked), 1)).sequences[0].input_ids)
    packed = imported(theirs("trl", **keys, packing=True, max_length=4 * length - 1))
    assert (unpacked.train.batch_size, packed.train.batch_size) == (2, 2 * 3)


def test_packing_that_cannot_be_measured_is_not_guessed(theirs):
    path = theirs(
        "axolotl", datasets=[{"path": "absent.jsonl", "type": "chat_template"}], sample_packing=True
    )
    assert refused(path) == ["sample_packing"]
    assert imported(path, examples_per_sequence=7).train.batch_size == 7
    with pytest.raises(orc.InputError, match="has no effect"):
        imported(theirs("axolotl"), examples_per_sequence=7)


def test_max_samples_limits_each_data_set(theirs):
    spec = imported(theirs("llama-factory", dataset="tasks, chats", max_samples=4))
    assert (spec.data.max_rows, [entry.share for entry in spec.data.train]) == (7, [3, 4])
    assert imported(theirs("llama-factory", dataset="tasks, chats", max_samples=10)).data.max_rows is None
    assert refused(theirs("llama-factory", dataset="task")) == ["dataset"]


def test_other_stages_become_their_tasks(theirs):
    spec = imported(theirs("llama-factory", stage="dpo", dataset="pairs", pref_beta=0.3, lora_dropout=0.1))
    assert (spec.task, spec.objective.beta, spec.lora.dropout, len(texts(spec))) == (
        "dpo",
        0.3,
        0,
        len(PAIRS),
    )
    assert refused(theirs("llama-factory", stage="dpo", dataset="pairs", pref_loss="simpo")) == ["pref_loss"]
    assert imported(theirs("llama-factory", stage="pt", dataset="tasks")).task == "pretrain"
    assert imported(theirs("trl", dataset_name="data/pairs.jsonl")).train.lr == 1e-6
    path = theirs("trl", reward_funcs=["rewards.short"], num_generations=4)
    assert refused(path) == ["reward_funcs"]
    (path.parents[1] / "rewards.py").write_text(
        "def short(completions): return [-len(c) for c in completions]"
    )
    spec = imported(path)
    assert (spec.task, spec.train.batch_size, spec.objective.rewards[0].name) == ("grpo", 2, "short")
    assert spec.objective.rewards[0].file == str(path.parents[1] / "rewards.py")


def test_a_pattern_of_targets_becomes_the_layers_that_it_matches(theirs):
    keys = {"adapter": "lora", "lora_r": 2, "lora_alpha": 2}
    path = theirs("axolotl", **keys, lora_target_modules=r".*\.up_proj|.*\.1\.self_attn\.q_proj")
    assert imported(path).lora.targets == ["up_proj", "1.self_attn.q_proj"]


def test_secrets_are_neither_copied_nor_shown(theirs):
    secret = "hf_" + "a1" * 17
    keys = {"hub_token": secret, "env": {"A": secret}, "mlflow_tracking_uri": f"http://me:{secret}@localhost"}
    result = orc.import_spec(theirs("axolotl", **keys))
    assert secret not in result.path.read_text("utf-8") + json.dumps(result.to_dict())
    for keys in (
        {"optimizer": secret},
        {"datasets": [{"path": f"s3://me:{secret}@b/k.jsonl", "type": "alpaca"}]},
    ):
        with pytest.raises(orc.InputError) as caught:
            imported(theirs("axolotl", **keys))
        assert secret not in str(caught.value)
    assert (
        imported(theirs("axolotl", mlflow_tracking_uri="http://localhost")).tracking.uri == "http://localhost"
    )


def test_the_command_prints_json_and_overwrites_nothing(theirs):
    arguments = [
        "init",
        "--from",
        str(theirs("llama-factory")),
        "-o",
        "a.yaml",
        "--set",
        "lora_rank=2",
        "--json",
    ]
    first, second = (CliRunner().invoke(app, arguments) for _ in range(2))
    assert json.loads(first.stdout)["tool"] == "LLaMA-Factory" and orc.load_spec("a.yaml").lora.alpha == 4
    assert second.exit_code == 2 and "exists already" in second.stderr


def test_extras_that_this_machine_lacks_are_named_and_stop_no_import(theirs, tmp_path, monkeypatch):
    keys = {"adapter": "qlora", "lora_r": 8, "lora_alpha": 8, "lora_target_linear": True}
    path = theirs("axolotl", optimizer="adamw_8bit", wandb_project="mine", **keys)
    with monkeypatch.context() as patch:
        for package in ("bitsandbytes", "wandb"):
            patch.setitem(sys.modules, package, None)
        done = orc.import_spec(path, tmp_path / "ours.yaml")
    assert sum("pip install" in note for note in done.notes) == 3
    spec = orc.load_spec(done.path)
    assert (spec.model.quantization, spec.tracking.wandb_project) == ("nf4", "mine")


def test_a_folders_hidden_files_are_not_taken_for_its_split(theirs, tmp_path):
    (folder := tmp_path / "project/splits").mkdir()
    for name in ("train.jsonl", "._train.jsonl", "test.jsonl"):
        write_jsonl(folder / name, CHATS)
    (entry,) = imported(theirs("trl", dataset_name="splits")).data.train
    assert entry.path == str(folder / "train.jsonl")


@pytest.mark.parametrize(("path", "cause"), [("x" * 300, "name too long"), ("data\0_rows.jsonl", "a NUL")])
def test_a_path_that_no_file_can_have_is_named_as_the_cause(theirs, path, cause):
    with pytest.raises(orc.InputError, match=cause):
        resolve_sources(imported(theirs("trl", dataset_name=path)))
