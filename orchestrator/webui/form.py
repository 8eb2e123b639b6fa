"""From the page's fields to a spec. It can hold only the keys that are written here."""

from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.dataprep.image_detection import named_images
from orchestrator.dataprep.sources import resolve_sources
from orchestrator.preflight.column_guess import with_other_roles
from orchestrator.specs import load_spec
from orchestrator.webui.column_mapping import (
    MAIN_ROLES,
    SHAPE_LABEL,
    ColumnMapping,
    DataFile,
    find_mapping,
    roles_of,
    shapes_of,
)
from orchestrator.webui.path_policy import PathPolicy
from workers.data.readers import kind_of
from workers.errors import InputError
from workers.sections import TEMPLATES, Data, Model
from workers.sections.data import MAX_LENGTH
from workers.storage.encodings import codec_name
from workers.tasks import DEFAULT_TASK, TASKS

OWN_TEMPLATE = "the model's own"
AUTO = "auto"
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
REWARDS = {
    "exact_match": "It equals the row's answer",
    "numeric_match": "It ends with the same number as the row's answer",
    "table": "It has the same table as the row's answer",
    "valid_json": "It is valid JSON",
}


@dataclass(frozen=True, kw_only=True)
class Form:
    model: str
    upload: str | None = None
    path: str = ""  # of a file on the server
    sheet: str | None = None
    encoding: str | None = UNICODE
    task: str = DEFAULT_TASK.name
    shape: str = "prompt"
    columns: dict[str, str | None] = field(default_factory=dict)  # by role, of any task
    ignored: list[str] | None = None
    reward: str = next(iter(REWARDS))
    system: str = ""
    template: str = OWN_TEMPLATE
    thinking: bool = False
    allow_markers: bool = False
    skip_bad_rows: bool = False
    search: bool = False
    rank: int | None
    alpha: float | None
    learning_rate: str = AUTO  # or a number
    epochs: str = AUTO
    batch_size: int | None
    max_rows: int | None = 0
    max_length: int | None = MAX_LENGTH
    overlong: str = AUTO
    held_out: str = AUTO
    four_bits: bool = False
    fp32: bool = False
    name: str = ""


def data_file(policy: PathPolicy, upload: str | None, path: str, encoding: str | None) -> DataFile:
    file, name = policy.data_file(upload, path), (encoding or "").strip()
    try:
        return DataFile(file, None if name in ("", UNICODE) else codec_name(name))
    except ValueError as error:
        raise InputError(f'data.encoding "{name}" {error}.') from None


def spec_tree(form: Form, policy: PathPolicy, keep_upload: bool = False) -> dict[str, Any]:
    """Builds and validates a spec that has only what was chosen."""
    file, task = data_file(policy, form.upload, form.path, form.encoding), TASKS[form.task]
    sheet = form.sheet if kind_of(str(file.path)) == ".xlsx" else None
    file = replace(file, sheet=sheet or None, ignored=tuple(form.ignored or ()))
    name = (form.name or "").strip() or file.path.name.partition(".")[0][:80] or "run"
    tree: dict[str, Any] = {"name": name, "output": str(policy.output)}
    tree["task"] = task.name
    tree |= {"model": _model(form, policy), "data": _data(form, file)} | _training(form)
    if task.dataset_type.is_prompt_only:
        if form.reward not in REWARDS:  # any other could name a Python function
            raise InputError("objective.rewards has no such choice. Choose one from its list.")
        tree["objective"] = {"rewards": [form.reward]}
    spec = load_spec(tree)
    if columns := with_other_roles(spec.data, task.dataset_type):
        tree["data"]["columns"] = columns
    spec, sources = resolve_sources(load_spec(tree))
    for place, image in named_images(spec, sources[0]) if spec.vision else []:
        policy.check_image(image, f"{file.path} {place}")
    if keep_upload:
        tree["data"]["train"] = replace(file, path=policy.persist(file.path)).section()["train"]
    return tree


def _model(form: Form, policy: PathPolicy) -> dict[str, Any]:
    model: dict[str, Any] = {"name": policy.model(form.model)}
    if form.template in TEMPLATES:
        model["chat_template"] = form.template
    if form.thinking:
        model["chat_template_kwargs"] = _thinking_switch(Model(**model))
    if form.four_bits:
        model["quantization"] = "nf4"
    if form.fp32:
        model["dtype"] = "fp32"
    return model


def _thinking_switch(model: Model) -> dict[str, Any]:
    from workers.data.tokenize.chat_template import ChatTemplate
    from workers.data.tokenize.replies import ReplyRenderer
    from workers.model.pretrained import load_tokenizer

    tokenizer = load_tokenizer(model)
    if tokenizer.chat_template and (switch := ReplyRenderer(ChatTemplate(tokenizer)).thinking_switch):
        return switch
    raise InputError("This chat template has no thinking to turn on. Untick model.chat_template_kwargs.")


def _data(form: Form, file: DataFile) -> dict[str, Any]:
    found = find_mapping(file, form.task)
    columns, roles = _columns(form, found), roles_of(form.task, form.shape)
    # A column whose role was emptied would be found again by its name.
    emptied = [name for role, name in found.roles.items() if role in roles and not form.columns.get(role)]
    file = replace(file, ignored=(*file.ignored, *(name for name in emptied if name not in columns.values())))
    chosen = {
        "columns": columns or None,
        "system": form.system if (form.system or "").strip() else None,
        "bad_rows": "skip" if form.skip_bad_rows else None,
        "special_tokens": "allow" if form.allow_markers else None,
        "max_rows": form.max_rows or None,
        "max_length": _positive("data.max_length", form.max_length),
        "overlong": None if TASKS[form.task].dataset_type.joins_documents else form.overlong,
        "eval_fraction": _number_or_auto("data.eval_fraction", form.held_out),
    }
    return file.section() | {
        key: value for key, value in chosen.items() if value not in (None, Data.model_fields[key].default)
    }


def _columns(form: Form, found: ColumnMapping) -> dict[str, str]:
    """Returns `data.columns`. It lacks main roles that are detected, so that the others are too."""
    roles = roles_of(form.task, form.shape)
    if form.shape not in shapes_of(form.task):
        raise InputError(f'"{form.shape}" is not a choice of “{SHAPE_LABEL}”. Choose one from its list.')
    chosen = {role: name for role in roles if (name := form.columns.get(role))}
    main = {role: name for role, name in chosen.items() if role in MAIN_ROLES}
    for role, name in chosen.items():
        if (first := next(other for other in chosen if chosen[other] == name)) != role:
            both = f"data.columns.{first} and the data.columns.{role}"
            raise InputError(f'"{name}" is both the {both}. Each needs a column of its own.')
    if main == found.roles and not found.is_guess:
        return {role: name for role, name in chosen.items() if role not in main}
    required = (needed for needed in TASKS[form.task].dataset_type.required_roles if needed <= {*roles})
    if missing := min((needed - chosen.keys() for needed in required), key=len):
        raise InputError(f"Choose the data.columns.{min(missing, key=roles.index)}.")
    return chosen


def _training(form: Form) -> dict[str, Any]:
    train = {"epochs": _number_or_auto("train.epochs", form.epochs)}
    train["batch_size"] = _positive("train.batch_size", form.batch_size)
    if form.search:
        return {"train": train, "sweep": {}}
    lora = {"r": _positive("lora.r", form.rank), "alpha": _positive("lora.alpha", form.alpha)}
    return {"lora": lora, "train": {"lr": _number_or_auto("train.lr", form.learning_rate)} | train}


def _number_or_auto(key: str, text: str | None) -> float | str:
    if (written := (text or "").strip()).lower() in ("", AUTO):
        return AUTO
    try:
        return int(written) if written.isdecimal() else float(written)
    except ValueError:
        raise InputError(f'{key} is "{written}". Give a number, such as 0.5, or auto.') from None


def _positive(key: str, number: float | None) -> float:
    if number is None or number <= 0:
        raise InputError(f"{key} is {'empty' if number is None else number}. Give a number above 0.")
    return number
