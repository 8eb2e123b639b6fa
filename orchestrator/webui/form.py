"""From the page's fields to a spec. It can hold only the keys that are written here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.dataprep.image_detection import have_images, named_images
from orchestrator.dataprep.sources import resolve_sources
from orchestrator.preflight.column_guess import with_other_roles
from orchestrator.preflight.label_guess import count_labels
from orchestrator.specs import load_spec
from orchestrator.webui.path_policy import PathPolicy
from workers.data.formats.column_names import image_column
from workers.data.formats.columns import UnknownColumns
from workers.data.sources import find_sources
from workers.errors import InputError
from workers.sections import TEMPLATES, Columns, Data
from workers.storage.encodings import codec_name
from workers.tasks.classify import CLASSIFY

FORMATS = {"prompt": "a prompt and answer", "messages": "a chat", "text": "plain text"}
OWN_TEMPLATE = "the model's own"
NO_IMAGES = "(none)"
UNICODE = "Unicode"
ENCODINGS = {
    UNICODE: "UTF-8 or UTF-16",
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1251": "Cyrillic",
    "cp1253": "Greek",
    "cp1254": "Turkish",
    "cp1255": "Hebrew",
    "cp1256": "Arabic",
    "cp932": "Japanese, Shift JIS",
    "gb18030": "Simplified Chinese",
    "cp950": "Traditional Chinese, Big5",
    "cp949": "Korean",
    "mac-roman": "Western European, Mac",
}


@dataclass(frozen=True)
class ColumnMapping:
    """A file's column names, and the role that each has."""

    names: list[str]
    shape: str  # a key of FORMATS
    first: str | None  # the column of prompts, chats or texts
    answer: str | None
    image: str | None
    is_guess: bool


@dataclass(frozen=True)
class Form:
    model: str
    upload: str | None
    path: str  # of a file on the server
    shape: str
    first: str | None
    answer: str | None
    image: str | None
    system: str
    template: str
    search: bool
    rank: int | None
    alpha: float | None
    learning_rate: str  # a number, or empty for auto
    epochs: str
    batch_size: int | None
    max_rows: int | None
    name: str
    encoding: str | None = UNICODE
    ignored: list[str] | None = None  # data.ignore_columns
    classify: bool = False


def chosen_encoding(choice: str | None) -> str | None:
    """Returns `data.encoding` for what was chosen or typed."""
    if (name := (choice or "").strip()) in ("", UNICODE):
        return None
    try:
        return codec_name(name)
    except ValueError as error:
        raise InputError(f'Encoding "{name}" {error}.') from None


def find_mapping(file: Path, encoding: str | None = None, ignored: list[str] | None = None) -> ColumnMapping:
    try:
        (source,) = find_sources(Data(train=str(file), encoding=encoding, ignore_columns=ignored or []))
    except UnknownColumns as unknown:
        names, roles, is_guess = unknown.names, unknown.vision_guess or unknown.guess, True
        image = roles.get("image")
    else:
        roles, is_guess = source.columns.named, False
        image = image_column(list(source.unused)) if have_images([source]) else None
        used = [name for name in roles.values() if name in source.config.first_names]
        names = [*used, *source.unused]
    shape = next((role for role in FORMATS if role in roles), "prompt")
    return ColumnMapping(names, shape, roles.get(shape), roles.get("completion"), image, is_guess)


def has_labels(file: Path, encoding: str | None, found: ColumnMapping) -> bool:
    """Whether the answers look like labels, with the columns that `find_mapping` chose."""
    roles = {found.shape: found.first, "completion": found.answer, "image": found.image}
    try:
        data = Data(train=str(file), encoding=encoding, columns=Columns(**roles) if found.is_guess else None)
        return bool(count_labels(find_sources(data)))
    except InputError:  # which Preview and Start will show
        return False


def spec_tree(form: Form, policy: PathPolicy, keep_upload: bool = False) -> dict[str, Any]:
    """Builds and validates a spec that has only what was chosen."""
    file = policy.data_file(form.upload, form.path)
    model = {"name": policy.model(form.model)}
    data: dict[str, Any] = {"train": str(policy.persist(file) if keep_upload else file)}
    if encoding := chosen_encoding(form.encoding):
        data["encoding"] = encoding
    if form.ignored:
        data["ignore_columns"] = form.ignored
    if columns := _columns(form, find_mapping(file, encoding, form.ignored)):
        data["columns"] = columns
    if columns := with_other_roles(Data.model_validate(data)):
        data["columns"] = columns
    if (form.system or "").strip():
        data["system"] = form.system
    if form.max_rows:
        data["max_rows"] = form.max_rows
    if form.template in TEMPLATES:
        model["chat_template"] = form.template
    name = (form.name or "").strip() or file.name.partition(".")[0][:80] or "run"
    tree = {"name": name, "output": str(policy.output), "model": model, "data": data}
    if form.classify and form.shape != "text":
        tree["task"] = CLASSIFY.name
    train = {"epochs": _number_or_auto("Epochs", form.epochs)}
    train["batch_size"] = _positive("Batch size", form.batch_size)
    if form.search:
        tree |= {"train": train, "sweep": {}}
    else:
        lora = {"r": _positive("Rank", form.rank), "alpha": _positive("Alpha", form.alpha)}
        tree |= {"lora": lora, "train": {"lr": _number_or_auto("Learning rate", form.learning_rate)} | train}
    spec, sources = resolve_sources(load_spec(tree))
    for place, image in named_images(spec, sources[0]) if spec.vision else []:
        policy.check_image(image, f"{file.name} {place}")
    return tree


def _columns(form: Form, found: ColumnMapping) -> dict[str, str]:
    """Returns `data.columns`. It is empty for the detected ones, so that their input and system stay."""
    answer = form.answer if form.shape == "prompt" else None
    image = None if form.image == NO_IMAGES or form.shape == "text" else form.image or found.image
    chosen, detected = (form.shape, form.first, answer), (found.shape, found.first, found.answer)
    shape, first, answer = chosen if form.first or (answer and image) else detected
    if (shape, first, answer, image) == (*detected, found.image) and not found.is_guess:
        return {}
    if shape == "prompt" and answer in (None, first):
        raise InputError("The answer needs a column of its own. Choose one.")
    columns = {shape: first, "completion": answer, "image": image}
    return {role: name for role, name in columns.items() if name}


def _number_or_auto(label: str, text: str | None) -> float | str:
    if (written := (text or "").strip()).lower() in ("", "auto"):
        return "auto"
    try:
        return _positive(label, int(written) if written.isdecimal() else float(written))
    except ValueError:
        raise InputError(f'{label} is "{written}". Give a number above 0, such as 0.5, or auto.') from None


def _positive(label: str, number: float | None) -> float:
    if number is None or number <= 0:
        raise InputError(f"{label} is {'empty' if number is None else number}. Give a number above 0.")
    return number
