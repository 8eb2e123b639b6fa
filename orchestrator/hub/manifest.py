"""Which of a repository's files a push wrote. Each push lists them there, with their SHA-256."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hf  # which loads each name at its first use

from orchestrator.filenames import CARD, SETTINGS
from orchestrator.reporting.model_card import MADE_WITH
from workers.storage import file_digest

Digests = dict[str, str]  # by file name

MANIFEST = ".pushed.json"
_FORMAT = 1

# What a push wrote before there was a manifest.
_OLD_METRICS = r"metrics/t\d+\.jsonl"
_OLD_SHARED = (
    r"generation\.json|spec\.yaml|tokenizer(_config)?\.json|processor_config\.json"
    r"|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)
_OLD_ADAPTER = r"adapter_config\.json|adapter_model\.safetensors"
_OLD_MODEL = r"(generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
_OLD_CARD = (
    r"---\n(base_model: .*\n)?library_name: \w+\npipeline_tag: [\w-]+\n---\n\n# .*\n\n"
    + re.escape(MADE_WITH)
    + r"\n\n\| \| \|\n\|---\|---\|\n(\| (Base (model|revision|weights in training)|Data|Trial|Task|Objective"
    r"|Parts|Vision encoder|Rank|Alpha|Variant|Learning rate|Batch size|Weights|Held-out \w+"
    r"|Loss on \d+ held-out rows) \| .* \|\n)+\n```python\n((?!```).*\n)+```\n"
)


def digest_of(content: Path | bytes) -> str:
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else file_digest(content)


def manifest_of(digests: Digests) -> bytes:
    return json.dumps({"format": _FORMAT, "sha256": digests}, indent=2, sort_keys=True).encode()


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit. The small files that are looked at are downloaded to `scratch`."""

    api: "hf.HfApi"
    info: "hf.ModelInfo"
    scratch: str

    @property
    def files(self) -> dict[str, Any]:
        return {entry.rfilename: entry for entry in self.info.siblings or []}

    def digest(self, name: str) -> str:
        return str(lfs.sha256) if (lfs := self.files[name].lfs) else digest_of(self._read(name))

    def pushed(self) -> Digests:
        """Returns the files that are still as a push left them."""
        if MANIFEST not in self.files:
            return {name: self.digest(name) for name in self._pushed_without_manifest()}
        listed: Digests = json.loads(self._read(MANIFEST))["sha256"]
        return {
            name: listed[name] for name in self.files if name in listed and self.digest(name) == listed[name]
        }

    def _pushed_without_manifest(self) -> list[str]:
        """Recognises an old push by its files' names, the form of its card and the title of its commit."""
        patterns = [_OLD_METRICS]
        if b'"stop_ids"' in self._read(SETTINGS):
            card = self._read(CARD).decode(errors="replace")
            is_adapter = "adapter_config.json" in self.files and "library_name: transformers" not in card
            patterns += [_OLD_SHARED, _OLD_ADAPTER if is_adapter else _OLD_MODEL]
            if re.fullmatch(_OLD_CARD, card):
                patterns.append(re.escape(CARD))
        if not (names := [name for name in self.files if re.fullmatch("|".join(patterns), name)]):
            return []
        tree = self.api.list_repo_tree(self.info.id, recursive=True, expand=True, revision=self.info.sha)
        titles = {file.path: file.last_commit.title for file in tree if file.last_commit}
        return [name for name in names if name not in titles or _is_push(titles[name], name)]

    def _read(self, name: str) -> bytes:
        if name not in self.files:
            return b""
        file = self.api.hf_hub_download(self.info.id, name, revision=self.info.sha, cache_dir=self.scratch)
        return Path(file).read_bytes()


def _is_push(title: str, name: str) -> bool:
    """Tells "Upload <run>" from the titles that the Hub's site and client give to a user's own upload."""
    by_user = rf"huggingface_hub|^Upload (\d+ files|tokenizer|model|config|{re.escape(Path(name).name)})$"
    return title.startswith("Upload ") and not re.search(by_user, title)
