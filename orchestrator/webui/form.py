"""From the page's fields to a spec. It can hold only the keys that are written here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.dataprep.image_detection import named_images, shows_images, with_sources
from orchestrator.specs import load_spec
from orchestrator.webui.path_policy import PathPolicy
from workers.data.formats.column_names import image_column
from workers.data.formats.columns import UnknownColumns
from workers.data.sources import find_sources
from workers.errors import InputError
from workers.sections import TEMPLATES, Data

SHAPES = {"prompt": "a prompt and answer", "messages": "a chat", "text": "plain text"}
OWN_TEMPLATE = "the model's own"
NO_IMAGES = "(none)"
TRIALS = 8


@dataclass(frozen=True)
class Mapping:
    """Which columns play which part."""

    names: list[str]
    shape: str  # a key of SHAPES
    first: str | None
    answer: str | None
    image: str | None
    is_guess: bool


@dataclass(frozen=True)
class Form:
    model: str
    upload: str | None
    named: str
    shape: str
    first: str | None
    answer: str | None
    image: str | None
    system: str
    template: str
    search: bool
    rank: int | None
    alpha: float | None
    rate: float | None
    epochs: float | None
    batch_size: int | None
    max_rows: int | None
    name: str


def find_mapping(file: Path) -> Mapping:
    try:
        (source,) = find_sources(Data(train=str(file)))
    except UnknownColumns as unknown:
        names, roles, is_guess = unknown.names, unknown.seeing or unknown.guess, True
        image = roles.get("image")
    else:
        roles, is_guess = source.columns.named, False
        image = image_column(list(source.unused)) if shows_images([source]) else None
        names = [name for role, name in roles.items() if role in (*SHAPES, "completion")] + list(
            source.unused
        )
    shape = next((role for role in SHAPES if role in roles), "prompt")
    return Mapping(names, shape, roles.get(shape), roles.get("completion"), image, is_guess)


def spec_tree(form: Form, policy: PathPolicy, keep_upload: bool = False) -> dict[str, Any]:
    """A checked spec, with only what was chosen."""
    file = policy.data_file(form.upload, form.named)
    model: dict[str, Any] = {"name": policy.model(form.model)}
    data: dict[str, Any] = {"train": str(policy.kept(file) if keep_upload else file)}
    data |= _columns(form, find_mapping(file))
    data |= {"system": form.system} if (form.system or "").strip() else {}
    data |= {"max_rows": form.max_rows} if form.max_rows else {}
    model |= {"chat_template": form.template} if form.template in TEMPLATES else {}
    name = (form.name or "").strip() or file.name.partition(".")[0][:80] or "run"
    tree = {"name": name, "output": str(policy.output), "model": model, "data": data}
    train = {"epochs": _filled("Epochs", form.epochs), "batch_size": _filled("Batch size", form.batch_size)}
    if form.search:
        tree |= {"train": train, "sweep": {"trials": TRIALS}}
    else:
        lora = {"r": _filled("Rank", form.rank), "alpha": _filled("Alpha", form.alpha)}
        tree |= {"lora": lora, "train": {"lr": _filled("Learning rate", form.rate)} | train}
    spec, sources = with_sources(load_spec(tree))
    for place, image in named_images(spec, sources[0]) if spec.vision else []:
        policy.check_image(image, f"{file.name} {place}")
    return tree


def _columns(form: Form, found: Mapping) -> dict[str, Any]:
    """None if they are the detected ones, which may come with others, such as a system prompt's."""
    answer = form.answer if form.shape == "prompt" else None
    image = None if form.image == NO_IMAGES or form.shape == "text" else form.image or found.image
    chosen, detected = (form.shape, form.first, answer), (found.shape, found.first, found.answer)
    shape, first, answer = chosen if form.first or (answer and image) else detected
    if (shape, first, answer, image) == (*detected, found.image) and not found.is_guess:
        return {}
    if shape == "prompt" and answer in (None, first):
        raise InputError("The answer needs a column of its own. Choose one.")
    columns = {shape: first, "completion": answer, "image": image}
    return {"columns": {role: name for role, name in columns.items() if name}}


def _filled(label: str, number: float | None) -> float:
    if number is None or number <= 0:
        raise InputError(f"{label} is {'empty' if number is None else number}. Give a number above 0.")
    return number
