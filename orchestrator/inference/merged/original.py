"""The checkpoint that a whole model was trained from: its weights, and the files that go with them."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor

from workers.errors import InputError
from workers.model.pretrained import explain_load_errors
from workers.sections import Model

# Files are named, since a folder may also have other formats of the old weights, or its owner's data.
_TOKENIZER_FILES: tuple[str, ...] = ("*tokeniz*", "*_tokens*.json", "*vocab*", "*merges*", "tekken*")
_TOKENIZER_FILES += ("*.model", "*.spm", "*.bpe", "*.tiktoken")
_OTHER_FILES = ("config.json", "generation_config.json", "*processor*", "chat_template.json", "*.py")
_TERMS = ("LICEN[CS]E*", "NOTICE*", "*POLICY*")
_PREDICTION_LAYERS = ("*mtp*.safetensors", "*nextn*.safetensors")  # which an index may leave out
_NEVER = ("*/*", ".*", "*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "*.jsonl", "*.parquet", "*.arrow")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in transformers' order
_WANTED = (*_TOKENIZER_FILES, *_OTHER_FILES, *_TERMS, *_PREDICTION_LAYERS)


@dataclass(frozen=True)
class Original:
    folder: Path
    shards: list[Path]
    is_cached_part: bool  # of a repository that could not be reached

    def copy_files(self, stage: Path, with_tokenizer: bool) -> None:
        """Copies what goes with the weights, except the files that `stage` has."""
        files = [file for file in self.folder.iterdir() if file.is_file() and file not in self.shards]
        files = [file for file in files if _matches(file, _WANTED) and not _matches(file, _NEVER)]
        has_code = any(b'"auto_map"' in file.read_bytes() for file in files if file.match("*config.json"))
        unwanted = (*([] if has_code else ["*.py"]), *([] if with_tokenizer else _TOKENIZER_FILES))
        for file in files:
            if not (_matches(file, unwanted) or (stage / file.name).exists()):
                shutil.copyfile(file, stage / file.name)


def open_original(model: Model) -> Original:
    """Finds the files in a folder, or downloads those of them that the Hub's cache lacks."""
    name = str(model.name)
    is_local = Path(name).is_dir()

    def fetch(file: str) -> Path | None:
        if is_local:
            return folder / file if (folder / file).is_file() else None
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(name, file, revision=folder.name))
        return None

    with explain_load_errors("model.name", name):
        folder, is_cached_part = (Path(name), False) if is_local else _download(name, model.revision)
        named = read_json(folder / "config.json").get("transformers_weights")
        for file in [named] if named else [whole + end for whole in _WEIGHTS for end in ("", ".index.json")]:
            if found := fetch(file):
                names = set(read_json(found)["weight_map"].values()) if found.suffix == ".json" else {file}
                if len(shards := [shard for shard in map(fetch, sorted(names)) if shard]) == len(names):
                    return Original(folder, shards, is_cached_part)
    raise InputError(f"model.name: {name} lacks its weights. Put them back.")


def _download(repo: str, revision: str | None) -> tuple[Path, bool]:
    """Returns the commit's folder in the cache, and whether it is known to lack some of the wanted files."""
    folder = Path(hf_hub_download(repo, "config.json", revision=revision)).parent
    try:
        snapshot_download(repo, revision=folder.name, allow_patterns=[*_WANTED], ignore_patterns=[*_NEVER])
    except LocalEntryNotFoundError:
        return folder, True
    return folder, False


def read_shard(shard: Path) -> dict[str, Tensor]:
    """Maps the file, so that a tensor takes memory only once it is read."""
    if shard.suffix == ".safetensors":
        return load_file(shard)
    with suppress(RuntimeError):  # a file from before PyTorch 1.6 cannot be mapped
        return dict(torch.load(shard, "cpu", weights_only=True, mmap=True))
    return dict(torch.load(shard, "cpu", weights_only=True))


def read_json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _matches(file: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(file.name, pattern) for pattern in patterns)
