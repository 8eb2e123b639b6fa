"""Each held-out row's loss and completion, against transformers and PEFT alone."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from orchestrator.dataprep.inputs import open_inputs
from orchestrator.inference.settings import write_settings
from tests.support import local, plain
from tests.support import tiny as tiny_data
from tests.support.local import Listener, make_job, scored_rows, weights_folder
from workers.contract.protocol import Baseline
from workers.data.shards import SplitReader
from workers.data.sources import Source
from workers.errors import InputError
from workers.generation.pyfunc import PyfuncModel
from workers.model.settings import SETTINGS
from workers.runtime.worker import Worker
from workers.sections import Columns
from workers.storage import Folder

# Prompts of several lengths, so that batches are padded.
# A column that happens to be called `references` must not take the place of the real ones.
ROWS = [
    row | {"prompt": row["prompt"] + " sun" * n, "size": n, "references": "a book"}
    for n, row in enumerate(local.EVAL_ROWS)
]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
def test_each_rows_loss_and_batched_completion_equal_those_of_the_row_alone(tiny, tmp_path, architecture):
    settings = {"eval.metrics": ["valid_json"], "eval.generation.max_new_tokens": 6, "train.eval_every": 9}
    job = make_job(tiny(architecture), tmp_path, settings, held_out=ROWS)
    local.train(job)
    found, tokenizer = scored_rows(job), tiny_data.tokenizer()
    model = AutoPeftModelForCausalLM.from_pretrained(str(weights_folder(job))).eval()
    with torch.no_grad():
        losses = [plain.mean_nll(model, tokenizer, [row]).item() for row in ROWS]
        assert found["answer"] == [plain.greedy_answer(model, tokenizer, row, 6) for row in ROWS]
    assert [nll / n for nll, n in zip(found["nll"], found["tokens"], strict=True)] == pytest.approx(
        losses, rel=1e-5
    )
    assert found["reference"] == [row["completion"] for row in ROWS]


THINKING = tiny_data.TEMPLATE.replace(
    "{{ m.content }}", "{{ '<hm>' if m.role == 'assistant' }}{{ m.content }}"
)


@pytest.mark.slow
@pytest.mark.parametrize("template", [tiny_data.TEMPLATE, THINKING], ids=["plain", "opens each reply"])
def test_exact_match_rises_as_answers_are_memorised(tiny, tmp_path, template):
    (tmp_path / "chat.jinja").write_text(template)
    settings = {"lora": None, "train.max_steps": 40, "train.lr": 1e-2, "train.eval_every": 40}
    settings |= {"eval.metrics": ["exact_match"], "eval.generation.max_new_tokens": 12}
    settings["model.chat_template"] = str(tmp_path / "chat.jinja")
    trained = tiny_data.rows(2)
    job = make_job(tiny(), tmp_path, settings, trained, [*trained, {"prompt": "new", "completion": "7"}])
    assert Worker(job, Listener()).do(Baseline()).scores["exact_match"] == 0
    assert local.train(job)[-1]["exact_match"] == pytest.approx(2 / 3)


def own_metric(tiny, tmp_path, body):
    (tmp_path / "scores.py").write_text(f"def mine(prompts, completions, **columns):\n    return {body}\n")
    settings = {
        "eval.metrics": [{"function": f"{tmp_path}/scores.py:mine"}],
        "eval.generation.max_new_tokens": 1,
    }
    return (
        Worker(make_job(tiny(), tmp_path, settings, held_out=ROWS), Listener()).do(Baseline()).scores["mine"]
    )


def test_the_users_function_sees_the_rows_columns(tiny, tmp_path):
    body = "columns['size'] if columns['references'] == columns['completion'] and '100' in prompts[0] else []"
    assert own_metric(tiny, tmp_path, body) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "columns['label']",
            r"mine failed on rows line 1 .*scores.py line 2: KeyError: 'label'\).*completion, size",
        ),
        ("[1]", "gave 1 scores for 7 answers"),
        ("0.5", "must return a list of numbers"),
        ("[float('nan') if s == 2 else 1 for s in columns['size']]", "gave nan for rows line 3 "),
        ("[None] * 7", "gave None"),
    ],
)
def test_a_faulty_function_is_reported_with_its_place(tiny, tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        own_metric(tiny, tmp_path, body)


@pytest.mark.parametrize("settings", [{"data.system": "Be brief."}, {"model.chat_template": "none"}], ids=str)
def test_a_saved_model_is_prompted_with_the_tokens_that_it_was_trained_on(tiny, tmp_path, settings):
    job = make_job(
        tiny(), tmp_path, settings | {"eval.metrics": ["valid_json"], "eval.generation.max_new_tokens": 4}
    )
    local.train(job)
    inputs = open_inputs(job.spec)
    inputs.tokenizer.save_pretrained(weights_folder(job))
    write_settings(
        Folder(str(tmp_path)), inputs, [Source("", Columns(prompt="p", completion="c"), (), False)], {}, ()
    )
    pyfunc = PyfuncModel(str(weights_folder(job)), json.loads((tmp_path / SETTINGS).read_text()))
    examples = SplitReader(job.eval).take(range(job.eval.rows))
    for example in examples:
        (sequence,) = example.sequences
        assert pyfunc.encode(example.prompt).ids == sequence.ids[: sequence.reply_start].tolist()
    assert pyfunc.predict([example.prompt for example in examples]) == scored_rows(job)["answer"]
