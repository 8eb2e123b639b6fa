"""Rows with images: where they are found, how they look, and what is refused."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageCms

import orchestrator as orc
from orchestrator.dataprep.cache import fingerprint
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.driver.request import make_requests
from tests.orchestrator.jobs.test_bundle import unpacked
from tests.support import plain_vision, tiny_vision
from tests.support.previews import answers, refusal, texts
from tests.support.tiny import write_jsonl
from tests.support.tiny_vision import file_of, noise, uri
from workers import limits
from workers.data.images.decode import decode
from workers.storage import Folder

ROW = {"image": "a.png", "prompt": "one", "completion": "cat"}
CAT = {"role": "assistant", "content": "cat"}
BASE64 = uri(noise(0)).partition(",")[2]
ONE = {"type": "text", "text": "one"}


@pytest.fixture
def model(seeing, tmp_path):
    """The override that names it. Two images lie beside the data."""
    for seed, name in enumerate(("a.png", "b.png")):
        noise(seed).save(tmp_path / name)
    return f"model.name={seeing('qwen')}"


@pytest.fixture
def spec(seeing, model, tmp_path):
    def spec(rows=(ROW,), overrides=None):
        tree = {"model": {"name": seeing("qwen")}, "output": tmp_path / "runs", "name": "job"}
        tree["data"] = {"train": write_jsonl(tmp_path / "rows.jsonl", rows), "eval_fraction": 0}
        return orc.load_spec(tree, overrides)

    return spec


def own_ids(folder, row):
    processor = plain_vision.processor_of(folder, plain_vision.load(folder)[1])
    return plain_vision.inputs(processor, row)["input_ids"][0].tolist()


def asking(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, CAT]}


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        ROW | {"image": ["a.png"]},
        ROW | {"image": '["a.png"]'},
        ROW | {"image": {"bytes": None, "path": "a.png"}},
        ROW | {"image": uri(noise(0))},
        ROW | {"image": "file://HERE/a.png"},
        ROW | {"prompt": "<image>one"},
        asking({"type": "image", "image": "a.png"}, ONE),
        asking({"type": "image_url", "image_url": {"url": uri(noise(0))}}, ONE),
        asking({"type": "image"}, ONE) | {"images": ["HERE/a.png"]},
        {"conversations": [{"from": "human", "value": "<image>one"}, CAT], "image": "a.png"},
        ROW | {"image": BASE64},
        asking({"type": "image", "source": {"type": "base64", "data": BASE64}}, ONE),
        asking({"type": "image", "path": "a.png"}, ONE) | {"images": ["a.png"]},
    ],
    ids=range(14),
)
def test_each_way_to_name_an_image_gives_the_processors_own_tokens(show, seeing, model, tmp_path, row):
    ((sequence,),) = examples = show([json.loads(json.dumps(row).replace("HERE", str(tmp_path)))], model)
    assert sequence["input_ids"] == own_ids(seeing("qwen"), ROW | {"image": uri(noise(0))})
    assert answers(examples) == ["cat"] and len(sequence["images"]) == 1


@pytest.mark.parametrize("held", [lambda file: file, lambda file: {"bytes": file, "path": "gone.png"}])
def test_parquet_holds_images_as_bytes(show, model, tmp_path, held):
    rows = [ROW | {"image": held(file_of(noise(0)))}, ROW | {"image": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert texts(show(None, model, name="rows.parquet")) == texts(show([ROW, ROW | {"image": ""}], model))


@pytest.mark.slow
def test_images_are_fetched_from_the_web_and_from_a_bucket(show, invoke, model, bucket, tmp_path):
    Folder(bucket).write("a.png", file_of(noise(0)))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        found = texts(
            show([ROW | {"image": name} for name in ("a.png", f"{url}/a.png", f"{bucket}/a.png")], model)
        )
        gone = invoke([ROW | {"image": f"{url}/c.png?key=planted"}], model).stderr
        server.shutdown()
    assert len(found) == 3 and len(set(found)) == 1
    assert "c.png gives HTTP 404" in gone.splitlines()[-1] and "planted" not in gone.splitlines()[-1]
    down = refusal(invoke([ROW | {"image": f"{url}/a.png"}], model, "data.bad_rows=skip"))
    assert "rows.jsonl line 1: " in down and "Check the network" in down


def test_a_row_has_several_images_or_none_and_an_image_may_ask_alone(show, seeing, model):
    two, none, bare = show(
        [ROW | {"image": ["b.png", "a.png"]}, ROW | {"image": None}, ROW | {"prompt": ""}], model
    )
    assert two[0]["input_ids"] == own_ids(seeing("qwen"), ROW | {"image": [uri(noise(1)), uri(noise(0))]})
    assert (two[0]["images"], "images" in none[0]) == (["b.png", "a.png"], False)
    assert none[0]["input_ids"] == own_ids(seeing("qwen"), ROW | {"image": []})
    assert show(
        "scan,said\na.png,cat\n", model, "data.columns={image: scan, completion: said}", name="a.csv"
    ) == [bare]


def test_a_later_turn_may_bring_an_image(show, model):
    first, second = (asking(ONE, {"type": "image", "url": name})["messages"] for name in ("a.png", "b.png"))
    ((sequence,),) = examples = show([{"messages": first + second}], model, "data.system=sun")
    assert sequence["images"] == ["a.png", "b.png"] and answers(examples) == ["cat", "cat"]
    assert sequence["text"].startswith("<s><|system|>\nsun<|end|>\n<|user|>\none<|vision_start|>")


def test_a_text_model_refuses_images_unless_the_spec_leaves_them_out(show, invoke, model):
    assert 'column "image" seems to hold an image' in refusal(invoke([ROW]))
    assert texts(show([ROW], "data.ignore_columns=image")) == texts(
        show([{"prompt": "one", "completion": "cat"}])
    )
    assert "takes no images" in refusal(invoke([ROW], "data.columns.image=image"))
    assert "Name a vision-language model" in refusal(invoke([asking({"type": "image", "url": "a.png"}, ONE)]))


def _turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(noise(1).transpose(Image.Transpose.ROTATE_90), exif=exif), noise(1)


def _see_through_palette():
    image = Image.new("P", (4, 4))
    image.putpalette([0, 0, 0])
    return file_of(image, transparency=0), Image.new("RGB", (4, 4), "white")


def _plain(mode, colour, kind, seen, **options):
    return lambda: (file_of(Image.new(mode, (8, 8), colour), kind, **options), Image.new("RGB", (8, 8), seen))


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
LOOKS = {
    "turned by its camera": _turned,
    "a transparent palette": _see_through_palette,
    "transparent": _plain("RGBA", (0, 0, 0, 0), "PNG", "white"),
    "half transparent grey": _plain("LA", (0, 128), "PNG", (127, 127, 127)),
    "grey": _plain("L", 90, "JPEG", (90, 90, 90)),
    "16 bits": _plain("I;16", 90 * 257, "PNG", (90, 90, 90)),
    "1 bit": _plain("1", 1, "BMP", "white"),
    "CMYK": _plain("CMYK", (0, 255, 255, 0), "JPEG", "red"),
    "with a profile": _plain("RGB", (9, 99, 199), "PNG", (9, 99, 199), icc_profile=SRGB),
    "with a broken profile": _plain("RGB", (9, 99, 199), "PNG", (9, 99, 199), icc_profile=b"junk"),
}


@pytest.mark.parametrize("name", LOOKS)
def test_an_image_comes_out_as_a_person_sees_it(name):
    file, seen = LOOKS[name]()
    np.testing.assert_allclose(np.asarray(decode(file), int), np.asarray(seen, int), atol=1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": "gone.png"}, "the image gone.png does not exist"),
        ({"image": "half.png"}, "the image half.png is damaged"),
        ({"image": "job.json"}, "the image job.json is none of PNG"),
        ({"image": "huge.png"}, "the image huge.png has more than 10,000 pixels"),
        ({"image": "long.png"}, "the image long.png has more than 1 MB"),
        ({"image": "thin.png"}, "the model's processor refuses the row's images"),
        ({"image": "ftp://127.0.0.1/a.png"}, "is a URL of an unknown kind"),
        ({"image": {"src": "a.png"}}, "has no path, url or bytes"),
        ({"image": 7.5}, "is no path, URI or image"),
        ({"prompt": "<image> and <image>"}, "a place for 2 of the row's images"),
        ({"completion": "<|image_pad|>"}, "with no image for it"),
    ],
)
@pytest.mark.slow
def test_a_bad_image_is_named_with_its_row_or_counted(invoke, model, tmp_path, monkeypatch, change, cause):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 10_000)
    monkeypatch.setattr(limits, "IMAGE_BYTES", 2**20)
    (tmp_path / "half.png").write_bytes(file_of(noise(0))[:900])
    (tmp_path / "long.png").write_bytes(file_of(noise(0)) + bytes(2**20))
    for name, size in (("huge.png", (101, 100)), ("thin.png", (900, 1))):
        Image.new("1", size).save(tmp_path / name)
    message = refusal(invoke([ROW, ROW | change], model))
    assert "rows.jsonl line 2: " in message and cause in message
    skipped = invoke([ROW, ROW | change], model, "data.bad_rows=skip")
    assert skipped.exit_code == 0 and "Dropped (image)" in skipped.stderr


@pytest.mark.slow
def test_an_overlong_row_is_dropped_and_counted_though_text_is_truncated(spec):
    long = ROW | {"completion": "| cat | dog |\n" * 9}
    settings = {"data.max_length": 40, "data.overlong": "truncate"}
    data = orc.check(spec([ROW, long, long | {"image": None}], settings)).data
    assert (data.train_rows, data.dropped, data.truncated) == (2, {"overlong": 1}, 1)


@pytest.mark.parametrize(("family", "most", "tokens"), [("qwen", 256, [9, 4]), ("smolvlm", 256, [20, 4])])
@pytest.mark.slow
def test_the_pixel_budget_bounds_an_images_tokens(show, invoke, seeing, model, family, most, tokens):
    model = f"model.name={seeing(family)}"
    found = [texts(show([ROW], model, *more))[0] for more in ([], [f"vision.max_pixels={most}"])]
    assert [text.count("<|image_pad|>") + text.count("<image>") for text in found] == tokens
    assert "takes at least" in refusal(invoke([ROW], model, "vision.max_pixels=9"))
    assert "fixes its images' size" in refusal(
        invoke([ROW], f"model.name={seeing('gemma')}", "vision.max_pixels=9")
    )


def test_preview_names_the_image_and_writes_its_tokens_once(invoke, model):
    shown = invoke([ROW], model).stdout
    assert "Image: a.png" in shown and "<|vision_start|><|image_pad|>×9<|vision_end|>one" in shown


@pytest.mark.slow
def test_the_shards_fingerprint_follows_the_images_contents_and_the_budget(spec, tmp_path):
    def taken(overrides=None):
        (request,) = make_requests([spec([ROW], overrides)])
        return fingerprint(request.spec, request.contents, open_inputs(request.spec).processor, 99)

    found = [taken(), taken(), taken({"vision.max_pixels": 256})]
    noise(3).save(tmp_path / "a.png")
    assert found[0] == found[1] and len({*found, taken()}) == 3


@pytest.mark.slow
def test_check_counts_images_and_parts_and_holds_out_by_image(spec):
    rows = tiny_vision.coloured(10)
    twice = rows + [row | {"prompt": "two"} for row in rows]
    found = orc.check(spec(twice, {"data.eval_fraction": 0.26, "train.batch_size": 1}))
    assert (found.data.eval_rows, found.problems) == (6, [])
    assert (
        "An epoch has 14 images. Training encoder: frozen, connector: frozen, language: lora." in found.notes
    )
    connector = orc.check(spec(twice, {"vision.train": {"connector": "full", "language": "frozen"}}))
    assert connector.plan.trainable[0] == 16 + 64 * 64 + 64 + 64 * 32 + 32


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"vision.train.language": "frozen"}, "freezes every part"),
        ({"vision.train.encoder": "lora", "lora": None}, "but lora is null"),
        ({"vision.train.language": "full", "lora.r": 2}, "has lora for no part"),
        ({"vision.train": {"encoder": "lora", "language": "full"}}, "there is no adapter"),
        ({"vision.train.encoder": "lora", "lora.targets": ["q_proj"]}, "has no layer in it"),
        ({"vision.encoder": "team/encoder", "lora.r": 2}, "Train LoRA in a second job"),
        ({"vision.encoder": "team/encoder"}, "has an encoder already"),
        ({"vision.encoder": "./gone"}, "is not a folder"),
        ({"vision": {}, "task": "pretrain"}, "pretrain has none"),
        ({"data.train_on": "all"}, "cannot be trained"),
    ],
)
@pytest.mark.slow
def test_a_combination_that_cannot_work_is_refused(spec, overrides, cause):
    with pytest.raises(orc.InputError, match=cause):
        orc.check(spec([ROW], overrides))


@pytest.mark.slow
def test_a_submitted_job_takes_its_images_along(spec, tmp_path):
    (request,) = make_requests([given := spec()])
    _, file = unpacked(given, tmp_path)
    (tmp_path / "a.png").unlink()
    assert make_requests([orc.load_spec(file)])[0].contents == request.contents
