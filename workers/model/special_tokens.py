"""Gives a tokenizer the chat template that the spec asks for, and the special tokens that go with it."""

from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from workers.data.example import BadRow
from workers.data.tokenize.chat_template import ChatTemplate
from workers.errors import InputError
from workers.sections import TEMPLATES, Model
from workers.storage.encodings import whole_text

TRAINED = "trained_tokens"  # in tokenizer_config.json, beside an adapter that holds their embeddings
IMAGE_TOKEN = "<image>"  # of a model that is joined here
_MARKERS = {"chatml": ["<|im_start|>", "<|im_end|>"]}


@dataclass(frozen=True)
class Vocabulary:
    """What the model's embeddings need."""

    size: int = 0
    trained: tuple[int, ...] = ()
    new: tuple[int, ...] = ()  # those of them that the tokenizer did not have
    stop: tuple[int, int] | None = None  # one of them that ends replies, and the token that did before


def configure_tokenizer(tokenizer: Any, model_spec: Model, inherits: bool) -> Vocabulary:
    """`inherits` says that the tokenizer is the starting adapter's."""
    inherited = tokenizer.init_kwargs.pop(TRAINED, [])
    inherited = inherited if inherits else []
    # Where the model's own template has a marker, the model has learned it.
    own_template = str(tokenizer.chat_template)
    unlearned = [one for one in _MARKERS.get(model_spec.chat_template or "", []) if one not in own_template]
    trained = list(dict.fromkeys([*inherited, *model_spec.special_tokens, *unlearned]))
    if model_spec.adapter and (more := [token for token in trained if token not in inherited]):
        key = "special_tokens" if more[0] in model_spec.special_tokens else "chat_template"
        raise InputError(
            f"model.{key} needs {more[0]} to be trained, but model.adapter has no place for that. "
            "Remove the key, or start from the base model."
        )
    known = tokenizer.get_vocab() if trained else {}
    markers = [*_MARKERS.get(model_spec.chat_template or "", []), *model_spec.special_tokens]
    if absent := [token for token in dict.fromkeys(markers) if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_tokens(absent, special_tokens=True)
    _set_template(tokenizer, model_spec)
    if not trained:
        return Vocabulary()
    tokenizer.init_kwargs[TRAINED] = trained
    ids = dict(zip(trained, tokenizer.convert_tokens_to_ids(trained), strict=True))
    new = tuple(id_ for token, id_ in ids.items() if token not in known)
    return Vocabulary(len(tokenizer), tuple(ids.values()), new, _set_stop(tokenizer, ids))


def add_image_token(tokenizer: Any) -> None:
    """Gives a language model's tokenizer the image token, and its template content parts."""
    tokenizer.add_tokens([IMAGE_TOKEN], special_tokens=True)
    tokenizer.chat_template = _built_in("image_parts") + tokenizer.get_chat_template()


def _built_in(name: str) -> str:
    return resources.files(__package__).joinpath(f"templates/{name}.jinja").read_text("utf-8")


def _set_template(tokenizer: Any, model_spec: Model) -> None:
    name = model_spec.chat_template
    if name == "none":
        tokenizer.chat_template = None
    elif name in TEMPLATES:
        starts_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        tokenizer.chat_template = "{{- bos_token }}\n" * starts_with_bos + _built_in(name)
    elif name:
        tokenizer.chat_template = whole_text(name, Path(name).read_bytes())
        if not tokenizer.chat_template.strip():
            raise InputError(f"model.chat_template: {name} is empty. Write a template in it, or set none.")
    # Kept in tokenizer_config.json, so that a job which starts from the adapter renders alike.
    if model_spec.chat_template_kwargs:
        if not tokenizer.chat_template:
            raise InputError(
                "model.chat_template_kwargs: there is no chat template to pass them to. Remove them."
            )
        inherited = tokenizer.init_kwargs.get("chat_template_kwargs", {})
        tokenizer.init_kwargs["chat_template_kwargs"] = inherited | model_spec.chat_template_kwargs


def _set_stop(tokenizer: Any, ids: dict[str, int]) -> tuple[int, int] | None:
    """A trained token that ends replies becomes the end-of-text token, where servers look for it."""
    try:
        stops = ChatTemplate(tokenizer).stop_tokens if tokenizer.chat_template else []
    except BadRow:  # which is reported with the first row
        return None
    if not stops or stops[0] not in ids or stops[0] == tokenizer.eos_token:
        return None
    before = tokenizer.eos_token_id
    if "eos_token" not in str(tokenizer.chat_template):
        tokenizer.eos_token = stops[0]
    return ids[stops[0]], before
