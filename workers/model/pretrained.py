"""A model's configuration and tokenizer: all that can be known without its weights."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, RevisionResolutionError
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from workers.data.tokenize.stops import set_model_stops
from workers.errors import InputError, first_line
from workers.model.from_scratch import new_config
from workers.model.special_tokens import Vocabulary, add_image_token, configure_tokenizer
from workers.model.template_preambles import fix_date, remove_defaults
from workers.sections import TEMPLATES, Model, Vision
from workers.sections.revisions import is_hub_id, split_revision
from workers.storage import Folder, is_remote


@contextmanager
def explain_load_errors(key: str, name: str) -> Iterator[None]:
    """Turns a failure to load `name` into an `InputError` about the spec key."""
    try:
        yield
    except (OSError, ValueError, RevisionResolutionError) as error:
        if "trust_remote_code" in str(error):
            fix = "If you trust its code, set model.trust_remote_code: true, or add --trust-remote-code"
        elif Path(name).is_dir():
            fix = "Name a folder that transformers' save_pretrained wrote"
        else:
            fix = "Check the name, model.revision and the network; a gated model needs HF_TOKEN"
        raise InputError(f"{key}: cannot load {name} ({first_line(error)}). {fix}.") from None


@contextmanager
def open_source(key: str, name: str) -> Iterator[str]:
    """Yields a name that `from_pretrained` accepts, after downloading a folder that is in object storage."""
    with explain_load_errors(key, name):
        fetching = Folder(name).fetched() if is_remote(name) else nullcontext(name)
        with fetching as source:
            yield str(source)


def find_commit(model_spec: Model) -> str | None:
    """The Hub commit that the name and revision stand for now; None for a folder or a new model."""
    if not model_spec.name or Path(model_spec.name).is_dir():
        return None
    with explain_load_errors("model.name", model_spec.name):
        return Path(hf_hub_download(model_spec.name, "config.json", revision=model_spec.revision)).parent.name


def find_other_commits(names: dict[str, str]) -> dict[str, str]:
    """The commits that these Hub ids stand for now, by id. `names` has ids and folders, by spec key."""
    commits = {}
    for key, name in names.items():
        if is_hub_id(name):
            repo, revision = split_revision(name)
            with explain_load_errors(key, name):
                commits[name] = HfApi().resolve_revision(repo, revision=revision).resolved
    return commits


def load_config(model_spec: Model) -> PreTrainedConfig:
    if model_spec.init:
        return new_config(model_spec.init, load_tokenizer(model_spec), model_spec.dropout)
    with explain_load_errors("model.name", str(model_spec.name)):
        return AutoConfig.from_pretrained(
            model_spec.name, revision=model_spec.revision, trust_remote_code=model_spec.trust_remote_code
        )


def refuse_second_encoder(model_spec: Model) -> None:
    if hasattr(load_config(model_spec), "vision_config"):
        raise InputError(f"vision.encoder: {model_spec.name} has an encoder already. Remove the key.")


def context_length(config: PreTrainedConfig) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def load_tokenizer(model_spec: Model, vision: Vision | None = None) -> PreTrainedTokenizerBase:
    """The tokenizer with the spec's template and tokens, ready to be saved with an adapter."""
    tokenizer = _load_both(model_spec, has_processor=vision is not None and not vision.encoder)[0]
    if vision and not tokenizer.chat_template:
        raise InputError(
            "model.chat_template: there is none, and images need one to place them. Set it to "
            + ("zephyr." if vision.encoder else "a .jinja file, or use an instruction-tuned model.")
        )
    if vision and vision.encoder:
        add_image_token(tokenizer)
    return tokenizer


def load_vocabulary(model_spec: Model) -> Vocabulary:
    if model_spec.special_tokens or model_spec.chat_template in TEMPLATES or model_spec.adapter:
        return _load_both(model_spec)[1]
    return Vocabulary()


def _load_both(model_spec: Model, has_processor: bool = False) -> tuple[PreTrainedTokenizerBase, Vocabulary]:
    key, name, revision = "model.name", str(model_spec.name), model_spec.revision
    if model_spec.tokenizer:
        key, (name, revision) = "model.tokenizer", split_revision(model_spec.tokenizer)
    elif model_spec.adapter and Folder(model_spec.adapter).has("tokenizer_config.json"):
        key, name, revision = "model.adapter", model_spec.adapter, None
    if not (is_remote(name) or Path(name).is_dir()):
        _check_self_contained(key, name, revision)
    with open_source(key, name) as source:
        tokenizer = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=model_spec.trust_remote_code
        )
        # An older processor keeps a template of its own, and only that one may know of images.
        legacy = _optional_file(source, "chat_template.json", revision) if has_processor else None
        if legacy and not _optional_file(source, "chat_template.jinja", revision):
            tokenizer.chat_template = json.loads(legacy).get("chat_template") or tokenizer.chat_template
    if tokenizer.eos_token_id is None or not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{key}: {name} has no tokenizer with an EOS token. Name one in model.tokenizer.")
    set_model_stops(tokenizer, None if model_spec.init else _eos_token_id(model_spec))
    remove_defaults(tokenizer)
    vocabulary = configure_tokenizer(tokenizer, model_spec, inherit=name == model_spec.adapter)
    remove_defaults(tokenizer)  # again, since model.chat_template may name an export's file
    fix_date(tokenizer, model_spec.template_date)
    return tokenizer, vocabulary


def _eos_token_id(model_spec: Model) -> int | list[int] | None:
    """Where transformers' `generate` stops: as generation_config.json says, or else config.json."""
    name, revision = str(model_spec.name), model_spec.revision
    with explain_load_errors("model.name", name):
        if saved := _optional_file(name, "generation_config.json", revision):
            eos: int | list[int] | None = json.loads(saved).get("eos_token_id")
        else:
            config = json.loads(_optional_file(name, "config.json", revision) or "{}")
            eos = GenerationConfig.from_model_config(config).eos_token_id
    return eos


def _optional_file(source: str, name: str, revision: str | None) -> bytes | None:
    if Path(source).is_dir():
        return Path(source, name).read_bytes() if Path(source, name).is_file() else None
    # A commit never changes, so where the cache records that it lacks the file, the Hub is not asked again.
    is_commit = re.fullmatch("[0-9a-f]{40}", revision or "")
    if is_commit and not isinstance(try_to_load_from_cache(source, name, revision=revision), str | None):
        return None
    try:
        return Path(hf_hub_download(source, name, revision=revision)).read_bytes()
    except EntryNotFoundError:
        return None


def _check_self_contained(key: str, repo: str, revision: str | None) -> None:
    """Refuses settings that name a local file, which would be read as a vocabulary and saved with the run."""
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        with explain_load_errors(key, repo):
            settings = dict(json.loads(_optional_file(repo, name, revision) or "{}"))
        for setting, value in settings.items():
            values = value if isinstance(value, list) else [value]
            if any(isinstance(item, str) and os.path.isfile(item) for item in values):  # noqa: PTH113
                raise InputError(
                    f"{key}: {setting} in the {name} of {repo} names a file on this machine. "
                    "If you trust it, download the model and name its folder."
                )
