"""Gives a tokenizer the chat template that the spec asks for, and the special tokens that go with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workers.data.tokenize.chat_template import ChatTemplate
from workers.data.tokenize.stops import Ending, Stops, get_model_stops, set_model_stops
from workers.errors import InputError
from workers.sections import TEMPLATES, Model
from workers.storage.encodings import whole_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IMAGE_TOKEN = "<image>"  # of a model that `vision.encoder` builds
_TEMPLATE_TOKENS = {"chatml": ["<|im_start|>", "<|im_end|>"]}


@dataclass(frozen=True)
class Vocabulary:
    """The tokenizer's size, and the special tokens whose embeddings are trained."""

    size: int = 0
    trained: tuple[int, ...] = ()
    new: tuple[int, ...] = ()  # the trained tokens that the tokenizer did not have
    stop: tuple[int, int] | None = None  # a trained token that ends completions, and the EOS that it replaces


def get_trained_tokens(tokenizer: "PreTrainedTokenizerBase | Mapping[str, Any]") -> list[str]:
    """The tokens whose embeddings an adapter holds, from its tokenizer or its tokenizer_config.json."""
    settings = tokenizer if isinstance(tokenizer, Mapping) else tokenizer.init_kwargs
    return list(settings.get("trained_tokens", []))


def set_trained_tokens(tokenizer: "PreTrainedTokenizerBase", tokens: list[str]) -> None:
    """Records them in `init_kwargs`, which transformers saves as tokenizer_config.json."""
    tokenizer.init_kwargs.pop("trained_tokens", None)
    if tokens:
        tokenizer.init_kwargs["trained_tokens"] = tokens


def configure_tokenizer(tokenizer: "PreTrainedTokenizerBase", model_spec: Model, inherit: bool) -> Vocabulary:
    """Adds the spec's template and tokens. With `inherit`, an adapter's trained tokens stay trained."""
    inherited = get_trained_tokens(tokenizer) if inherit else []
    template_tokens = _TEMPLATE_TOKENS.get(model_spec.chat_template or "", [])
    # The model has already learned any token that its own template uses.
    unlearned = [token for token in template_tokens if token not in str(tokenizer.chat_template)]
    trained = list(dict.fromkeys([*inherited, *model_spec.special_tokens, *unlearned]))
    if model_spec.adapter and (extra := [token for token in trained if token not in inherited]):
        key = "special_tokens" if extra[0] in model_spec.special_tokens else "chat_template"
        raise InputError(
            f"model.{key} needs {extra[0]} to be trained, but model.adapter has no place for that. "
            "Remove the key, or start from the base model."
        )
    known = tokenizer.get_vocab() if trained else {}
    needed = dict.fromkeys([*template_tokens, *model_spec.special_tokens])
    if absent := [token for token in needed if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_tokens(absent, special_tokens=True)
    _set_template(tokenizer, model_spec)
    set_trained_tokens(tokenizer, trained)
    if not trained:
        return Vocabulary()
    ids = dict(zip(trained, tokenizer.convert_tokens_to_ids(trained), strict=True))
    new = tuple(id_ for token, id_ in ids.items() if token not in known)
    return Vocabulary(len(tokenizer), tuple(ids.values()), new, _set_stop(tokenizer, ids))


def add_image_token(tokenizer: "PreTrainedTokenizerBase") -> None:
    """Adds the image token to a text-only tokenizer, and makes its template accept lists of content parts."""
    tokenizer.add_tokens([IMAGE_TOKEN], special_tokens=True)
    tokenizer.chat_template = _builtin_template("image_parts") + tokenizer.get_chat_template()


def _builtin_template(name: str) -> str:
    return resources.files(__package__).joinpath(f"templates/{name}.jinja").read_text("utf-8")


def _set_template(tokenizer: "PreTrainedTokenizerBase", model_spec: Model) -> None:
    name = model_spec.chat_template
    if name == "none":
        tokenizer.chat_template = None
    elif name in TEMPLATES:
        bos = "{{- bos_token }}\n" if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else ""
        tokenizer.chat_template = bos + _builtin_template(name)
    elif name:
        tokenizer.chat_template = whole_text(name, Path(name).read_bytes())
        if not tokenizer.chat_template.strip():
            raise InputError(f"model.chat_template: {name} is empty. Write a template in it, or set none.")
    # Kept in tokenizer_config.json, so that a job which starts from the adapter renders alike.
    if model_spec.chat_template_kwargs:
        if not tokenizer.chat_template:
            raise InputError("model.chat_template_kwargs: there is no chat template. Remove them.")
        inherited = tokenizer.init_kwargs.get("chat_template_kwargs", {})
        tokenizer.init_kwargs["chat_template_kwargs"] = inherited | model_spec.chat_template_kwargs


def _set_stop(tokenizer: "PreTrainedTokenizerBase", ids: dict[str, int]) -> tuple[int, int] | None:
    """Makes a trained token that ends completions the EOS token, which is where inference servers look."""
    stop, borrowed = Stops(ChatTemplate(tokenizer)).of_reply if tokenizer.chat_template else Ending()
    if borrowed or stop not in ids or stop == tokenizer.eos_token:
        return None
    old_eos = tokenizer.eos_token_id
    if "eos_token" not in str(tokenizer.chat_template):
        model_stops = tokenizer.convert_tokens_to_ids(get_model_stops(tokenizer))
        tokenizer.eos_token = stop
        set_model_stops(tokenizer, model_stops)
    return ids[stop], old_eos
