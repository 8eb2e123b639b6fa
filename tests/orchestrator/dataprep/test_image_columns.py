"""Which jobs read images, and from which columns. None is left out without a word."""

import pytest

import orchestrator as orc
from orchestrator.driver.request import make_requests
from orchestrator.jobs.bundle import Bundle
from orchestrator.preflight.init_spec import write_initial_spec
from orchestrator.webui.column_mapping import DataFile, find_mapping
from tests.support.previews import answers, refusal
from tests.workers.data import test_images
from tests.workers.data.test_images import ONE, ROW, asking

model, spec = test_images.model, test_images.spec  # fixtures

TEXT = {"prompt": "one", "completion": "cat"}
COLUMNS = {"prompt": "prompt", "completion": "completion"}


def images_of(examples):
    return [sequence.get("images", []) for (sequence,) in examples]


def test_each_row_may_spell_its_image_column_in_its_own_way(show, model):
    rows = [TEXT, ROW, TEXT | {"images": ["b.png", "a.png"], "prompt": "<image> or <image>"}]
    assert images_of(show(rows, model)) == [[], ["a.png"], ["b.png", "a.png"]]


@pytest.mark.slow
def test_an_image_after_many_rows_of_text_is_read_or_refused(spec):
    rows = [TEXT] * 1001 + [ROW]
    with pytest.raises(orc.InputError, match=r'line 1002: column "image" seems to hold an image.*set vision'):
        orc.check(spec(rows))
    assert "An epoch has 1 image." in orc.check(spec(rows, {"vision": {}})).notes[-1]


def test_a_column_is_for_images_only_if_its_cells_are_and_the_spec_leaves_it_open(spec):
    def reads(rows, overrides=None):
        return bool(make_requests([spec(rows, overrides)])[0].spec.vision)

    assert reads([ROW]) and reads([ROW], {"data.columns": COLUMNS, "vision": {}})
    assert not reads([ROW | {"image": "ubuntu:22"}]) and not reads([ROW], {"data.columns": COLUMNS})
    assert not reads([ROW], {"data.ignore_columns": ["image"]})


@pytest.mark.parametrize("overrides", [[], ["vision={}"]])
def test_a_column_that_a_format_string_quotes_is_text(show, model, overrides):
    examples = show([ROW], model, "data.format.prompt={prompt} {image}", *overrides)
    assert images_of(examples) == [[]]
    assert examples == show([TEXT | {"prompt": "one a.png"}], model, *overrides)


@pytest.mark.slow
def test_images_under_another_name_or_none_at_all_are_reported(spec, invoke):
    with pytest.raises(orc.InputError, match='column "photo" seems to hold images'):
        orc.check(spec([TEXT | {"photo": "a.png"}], {"vision": {}}))
    assert "no_images" in [problem.kind for problem in orc.check(spec([TEXT], {"vision": {}})).problems]
    with pytest.raises(orc.InputError, match=r"no row of data\.train has an image"):
        orc.check(spec([TEXT], {"vision.train.connector": "full"}))
    assert "Name a vision-language model" in refusal(
        invoke([asking({"type": "image"}, ONE) | {"images": ["a.png"]}])
    )


@pytest.mark.parametrize("name", ["text", "answer"])
def test_the_one_column_beside_an_image_is_its_answer(show, model, name):
    examples = show([{"id": 1, "image": "a.png", name: "cat"}], model, "data.columns.image=image")
    assert (images_of(examples), answers(examples)) == ([["a.png"]], ["cat"])


@pytest.mark.parametrize("cell", ["a.png", "ubuntu:22"])
def test_a_guess_has_the_image_column_only_for_images_and_a_vision_model(tiny, seeing, model, tmp_path, cell):
    (file := tmp_path / "rows.csv").write_text(f"title,image,description\none,{cell},cat\n")
    expected = "image" if cell == "a.png" else None
    for name, image in ((tiny(), None), (seeing(), expected)):
        path, _ = write_initial_spec(str(file), name, tmp_path / f"{name == tiny()}.yaml")
        columns = orc.load_spec(path).data.columns
        assert (columns.prompt, columns.completion, columns.image) == ("title", "description", image)
    assert find_mapping(DataFile(file)).roles.get("image") == expected


@pytest.mark.slow
def test_rows_in_memory_name_images_from_the_working_folder(spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for row in (ROW, asking({"type": "image", "url": "a.png"}, ONE)):
        found = orc.check(spec(), data=[row])
        assert found.error is None and "An epoch has 1 image." in found.notes[-1]


def test_an_image_outside_max_rows_is_not_read(spec, tmp_path):
    def contents():
        limited = spec([ROW, ROW | {"image": "b.png"}], {"data.max_rows": 1, "data.shuffle": False})
        return make_requests([limited])[0].contents

    before = contents()
    (tmp_path / "b.png").replace(tmp_path / "c.png")
    assert contents() == before
    (tmp_path / "c.png").replace(tmp_path / "a.png")
    assert contents() != before


def test_a_submitted_job_names_the_images_that_it_leaves(spec, tmp_path):
    assert str(tmp_path / "a.png") in Bundle([spec([ROW | {"image": str(tmp_path / "a.png")}])]).left
