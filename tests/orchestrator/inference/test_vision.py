"""A model that was trained on images: scored, prompted, exported and trained further."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from tests.support import formulas, local, plain_vision
from tests.support.finished import card_output, finished_run
from tests.support.tiny import write_jsonl
from tests.support.tiny_vision import EVAL_ROWS, TRAIN_ROWS, noise

pytestmark = pytest.mark.slow

SETTINGS = {"vision": {}, "train.lr": 0.02, "train.select": "last"}


@pytest.fixture(scope="module", params=["smolvlm", "qwen", "joined"])
def run(request, tiny, seeing, tmp_path_factory):
    model, more = tiny("tied"), {"vision.encoder": seeing("siglip"), "lora": None}
    if request.param != "joined":
        model, more = seeing(request.param), {"vision.train.connector": "full", "vision.max_pixels": 512}
    settings = SETTINGS | more | {"eval.metrics": ["table"]}
    return finished_run(model, tmp_path_factory.mktemp("run"), settings, TRAIN_ROWS, EVAL_ROWS)


def plain_answer(folder, row):
    model, config = plain_vision.load(folder)
    processor = plain_vision.processor_of(folder, config)
    prompt = plain_vision.inputs(processor, row, None)["input_ids"][0].tolist()
    tokens = formulas.answer(plain_vision.WithImages(model, processor, [row]), processor.tokenizer, prompt, 6)
    return processor.decode(tokens).removesuffix("<|end|>").removesuffix("</s>")


def test_plain_libraries_get_the_reported_loss_from_the_saved_weights_and_processor(run):
    assert plain_vision.saved_loss(run.best.path, EVAL_ROWS) == pytest.approx(run.best.eval_loss, rel=1e-5)
    assert run.best.eval_loss != pytest.approx(run.base.eval_loss, rel=1e-3)


def test_eval_scores_the_held_out_rows_or_a_file(run, tmp_path):
    for data in (None, write_jsonl(tmp_path / "rows.jsonl", EVAL_ROWS)):
        scores = orc.evaluate(run, data=data).scores
        assert scores["eval_loss"].tuned.value == pytest.approx(run.best.eval_loss, rel=1e-5)
        assert scores["eval_loss"].base.value == pytest.approx(run.base.eval_loss, rel=1e-5)
        assert scores["table"].tuned.value == run.best.metrics["table"]


def test_answers_are_the_plain_models_alone_in_a_batch_and_during_training(run, tmp_path):
    expected, model = [plain_answer(run.best.path, row) for row in EVAL_ROWS], orc.open_model(run)
    assert [model.generate(row["prompt"], images=plain_vision.pictures(row)) for row in EVAL_ROWS] == expected
    prompts = write_jsonl(
        tmp_path / "a.jsonl", [{k: row[k] for k in ("image", "prompt")} for row in EVAL_ROWS]
    )
    assert [row["answer"] for row in model.generate_file(prompts)] == expected
    texts, images = [row["prompt"] for row in EVAL_ROWS], list(map(plain_vision.pictures, EVAL_ROWS))
    assert run.generate(texts, images=images) == expected
    assert run.generate(texts[0], images=images[0]) == expected[0]
    scored = local.pq.read_table(Path(run.path, "trials", run.best.id, "eval.parquet"))
    assert scored["answer"].to_pylist() == expected


def test_the_command_takes_images_for_a_prompt_and_for_a_chat(run, tmp_path):
    noise(0).save(path := tmp_path / "a.png")
    expected = plain_answer(run.best.path, {"image": str(path), "prompt": "one"})
    for prompt, typed in ((["one"], None), ([], "one\ntwo\n")):
        done = CliRunner().invoke(app, ["generate", run.path, *prompt, "--image", str(path), "--json"], typed)
        assert done.exit_code == 0 and json.loads(done.stdout.splitlines()[0])["answer"] == expected
    done = CliRunner().invoke(app, ["generate", run.path, "one", "--image", "gone.png"])
    assert done.exit_code == 2 and "gone.png does not exist" in done.stderr


def test_a_file_of_prompts_may_have_images_alone_but_none_under_another_name(run, tmp_path):
    model, (image,) = orc.open_model(run), EVAL_ROWS[0]["image"]
    (row,) = model.generate_file(write_jsonl(tmp_path / "a.jsonl", [{"id": 1, "image": image}]))
    assert row["answer"] == plain_answer(run.best.path, {"image": image, "prompt": ""})
    with pytest.raises(orc.InputError, match='column "photo" seems to hold images'):
        list(model.generate_file(write_jsonl(tmp_path / "b.jsonl", [{"prompt": "one", "photo": image}])))


def test_a_text_model_refuses_an_image(trained):
    with pytest.raises(orc.InputError, match="a model of text alone"):
        orc.open_model(trained).generate("one", images=[noise(0)])


def test_an_export_has_its_processor_and_scores_as_the_run_did(run, tmp_path, monkeypatch, capsys):
    is_adapter, image = run.best.path.endswith("adapter"), noise(0)
    for merge in (False, True) if is_adapter else (False,):
        done = orc.export(run, tmp_path / str(merge), merge=merge)
        assert plain_vision.saved_loss(done.path, EVAL_ROWS) == pytest.approx(run.best.eval_loss, rel=1e-5)
        expected = plain_answer(run.best.path, {"image": TRAIN_ROWS[0]["image"], "prompt": "Hello"})
        scored = orc.evaluate(done.path, data=EVAL_ROWS).scores["eval_loss"]
        assert scored.tuned.value == pytest.approx(run.best.eval_loss, rel=1e-5)
        assert merge or not is_adapter or scored.base.value == pytest.approx(run.base.eval_loss, rel=1e-5)
        assert orc.open_model(done.path).generate("Hello", images=[image]) == expected
        if "Qwen" not in Path(done.path, "processor_config.json").read_text():  # whose own needs torchvision
            monkeypatch.chdir(done.path)
            image.save("image.png")
            assert card_output(Path("README.md").read_text(), capsys) == expected


def test_the_next_stage_starts_where_the_run_ended(run, tmp_path):
    key = "model.adapter" if run.best.path.endswith("adapter") else "model.name"
    start = shutil.copytree(run.best.path, tmp_path / "start")
    base = orc.load_spec(Path(run.path, "spec.yaml")).model.name
    settings = SETTINGS | (
        {key: str(start)} if key == "model.adapter" else {"vision.train.connector": "full"}
    )
    second = finished_run(
        base if key == "model.adapter" else str(start), tmp_path, settings, TRAIN_ROWS, EVAL_ROWS
    )
    assert (second.start or second.base).eval_loss == pytest.approx(run.best.eval_loss, rel=1e-5)
    assert plain_vision.saved_loss(second.best.path, EVAL_ROWS) == pytest.approx(
        second.best.eval_loss, rel=1e-5
    )
    assert any(
        "connector" in name or "merger" in name or "projector" in name
        for name in local.tensors(second.best.path)
    )


def test_a_quantized_run_is_used_as_it_was_trained(seeing, tmp_path):
    run = finished_run(seeing(), tmp_path, SETTINGS | {"model.quantization": "nf4"}, TRAIN_ROWS, EVAL_ROWS)
    assert orc.evaluate(run).scores["eval_loss"].tuned.value == pytest.approx(run.best.eval_loss, rel=1e-5)
    model = orc.open_model(run)._model
    assert all(p.dtype == torch.float32 for name, p in model.named_parameters() if "vision" in name)
    assert orc.export(run, tmp_path / "out", merge=True).kind == "model"
