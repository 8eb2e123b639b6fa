"""Turns a saved tokenizer into its original's files, changed only where the job changed the tokenizer."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from orchestrator.inference.merged.original import Original, read_json, write_json

_CONFIG = "tokenizer_config.json"
_HOW_IT_WAS_LOADED = ("is_local", "local_files_only")


def restore_files(
    tokenizer: PreTrainedTokenizerBase, original: Original | None, trusted: bool, stage: Path
) -> bool:
    """Rewrites what `tokenizer` has saved in `stage`. Returns whether it has the original's vocabulary."""
    saved = read_json(stage / _CONFIG)
    earlier = _load(original, trusted) if original else None
    if not (original and earlier and earlier.get_vocab().items() <= tokenizer.get_vocab().items()):
        write_json(stage / _CONFIG, _for_transformers_4(saved))
        return False
    with tempfile.TemporaryDirectory() as scratch:
        earlier.save_pretrained(scratch)
        unchanged = read_json(Path(scratch, _CONFIG))
        if _content(Path(scratch, "tokenizer.json")) == _content(stage / "tokenizer.json"):
            with suppress(FileNotFoundError):
                shutil.copyfile(original.folder / "tokenizer.json", stage / "tokenizer.json")
    changes = _for_transformers_4({key: value for key, value in saved.items() if unchanged.get(key) != value})
    if special := read_json(original.folder / "special_tokens_map.json"):
        named = {
            key: changes[key] for key in changes if key.endswith(("_token", "additional_special_tokens"))
        }
        write_json(stage / "special_tokens_map.json", special | named)
    if tokenizer.added_tokens_decoder != earlier.added_tokens_decoder:
        # Those who read the vocabulary from a SentencePiece model look for added tokens in these two places.
        added = sorted(tokenizer.added_tokens_decoder.items())
        changes["added_tokens_decoder"] = {str(id_): token.__getstate__() for id_, token in added}
        new = {token.content: id_ for id_, token in added if id_ >= earlier.vocab_size}
        write_json(stage / "added_tokens.json", read_json(original.folder / "added_tokens.json") | new)
    write_json(stage / _CONFIG, _for_transformers_4(read_json(original.folder / _CONFIG)) | changes)
    return True


def align_templates(stage: Path) -> None:
    """Makes the copies of the template that older formats keep in JSON equal to chat_template.jinja."""
    file, has_several = stage / "chat_template.jinja", (stage / "additional_chat_templates").exists()
    for copy in [*stage.glob("*config.json"), stage / "chat_template.json"]:
        if "chat_template" not in (content := read_json(copy)):
            continue
        if file.exists() and not has_several:
            write_json(copy, content | {"chat_template": file.read_bytes().decode()})
        elif copy.name != "chat_template.json":
            write_json(copy, {key: value for key, value in content.items() if key != "chat_template"})
        elif has_several:  # a processor refuses the two formats together
            copy.unlink()


def _load(original: Original, trusted: bool) -> PreTrainedTokenizerBase | None:
    """None for a checkpoint that has no tokenizer of its own."""
    with suppress(OSError, ValueError):
        if (original.folder / _CONFIG).exists() or (original.folder / "tokenizer.json").exists():
            return AutoTokenizer.from_pretrained(original.folder, trust_remote_code=trusted)
    return None


def _content(file: Path) -> bytes | None:
    return file.read_bytes() if file.exists() else None


def _for_transformers_4(settings: dict[str, Any]) -> dict[str, Any]:
    """Uses the names that both major releases read. llama.cpp's converter pins the older one."""
    settings = {key: value for key, value in settings.items() if key not in _HOW_IT_WAS_LOADED}
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings
