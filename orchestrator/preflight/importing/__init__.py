"""`init --from`: a spec that trains what a config of Axolotl, LLaMA-Factory or TRL does."""

import copy
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.preflight.importing.axolotl import read_axolotl
from orchestrator.preflight.importing.batch_size import set_batch_size
from orchestrator.preflight.importing.config import Config, ImportedKey
from orchestrator.preflight.importing.draft import Draft
from orchestrator.preflight.importing.llama_factory import read_llama_factory
from orchestrator.preflight.importing.result import ImportedSpec, sources_of, spec_text
from orchestrator.preflight.importing.trl import read_trl
from orchestrator.preflight.init_spec import check_new_spec, write_new
from orchestrator.run_folder.folder import expanded
from orchestrator.specs import load_spec
from orchestrator.specs.document import Document, plain
from orchestrator.specs.peers.option import AXOLOTL, LLAMA_FACTORY, TRL
from orchestrator.specs.yaml_file import read_document
from workers.errors import InputError
from workers.secrets import redact
from workers.spec import Spec, without

__all__ = ["TOOLS", "ImportedSpec", "import_spec"]

TOOLS: dict[str, tuple[str, Callable[[Draft], None]]] = {
    "axolotl": (AXOLOTL, read_axolotl),
    "llama-factory": (LLAMA_FACTORY, read_llama_factory),
    "trl": (TRL, read_trl),
    **{f"trl-{task}": (TRL, partial(read_trl, task=task)) for task in ("sft", "dpo", "grpo")},
}
# Keys that show whose a config is, in the order in which they are looked for.
_SIGNS = {
    "axolotl": ("base_model", "sequence_len"),
    "llama-factory": ("stage", "finetuning_type", "dataset", "template", "cutoff_len", "model_class"),
    "trl": ("model_name_or_path", "dataset_name", "use_peft"),
}
_MISSING_EXTRA = "Run: pip install"
_AFTER_REFUSAL = (
    "Nothing was written. --set KEY=VALUE changes a key for this import, and KEY=null removes it."
)


def import_spec(
    config: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    tool: str | None = None,
    model: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    examples_per_sequence: float | None = None,
) -> ImportedSpec:
    """Writes a new spec from a config of Axolotl, LLaMA-Factory or TRL, and says what became of each key.

    `model` replaces its model. `overrides` sets its own keys first, such as `{"datasets.0.split": "train"}`,
    and None removes one. `examples_per_sequence` takes the place of measuring how it packs. Raises
    `InputError`, with a line for each key that cannot be carried over, and then writes nothing.
    """
    path = expanded(config)
    target = check_new_spec(output or f"{path.stem}-imported.yaml")
    if examples_per_sequence is not None and not 1 <= examples_per_sequence < 1e6:
        raise InputError(f"--examples-per-sequence is {examples_per_sequence}. Give a number of 1 or more.")
    document = read_document(path, "a model and a data set")
    for key, value in (overrides or {}).items():
        _override(document, key, plain(value))
    name, read = TOOLS[_tool_of(document, tool)]
    if model:
        document.tree["base_model" if name == AXOLOTL else "model_name_or_path"] = model
        for key in ("base_model_config", "revision_of_model", "model_revision"):  # which are the old model's
            document.tree.pop(key, None)
    draft = Draft(Config(document.tree, name), path)
    read(draft)
    draft.config.close()
    with tempfile.TemporaryDirectory() as scratch:
        if draft.template:
            draft.set("model.chat_template", str(Path(scratch, "template.jinja")))
            Path(scratch, "template.jinja").write_text(draft.template, "utf-8")
        set_batch_size(draft, partial(_load, draft), examples_per_sequence)
        _load(draft)
    if draft.config.is_refused:
        refused = [key for key in draft.config.account.values() if key.status == "unsupported"]
        faults = [(key.key, redact(f"{key.key} {key.reason}").replace("`", "")) for key in refused]
        order = {key: at for at, key in enumerate(document.tree)}
        faults.sort(key=lambda fault: order.get(fault[0].partition(".")[0], len(order)))
        error = document.errors([(key, text if text.endswith("?") else f"{text}.") for key, text in faults])
        raise InputError(f"{error}\n{_AFTER_REFUSAL}")
    return _write(draft, target)


def _tool_of(document: Document, tool: str | None) -> str:
    tool = tool or next((name for name, keys in _SIGNS.items() if document.tree.keys() & set(keys)), None)
    if tool is None:
        cause = (
            "has neither base_model nor model_name_or_path, so it is no training config that is known here"
        )
        raise InputError(f"{document.origin} {cause}. If it is one, say whose with --tool.")
    if tool not in TOOLS:
        raise InputError(f'--tool is "{tool}". Use one of: {", ".join(TOOLS)}.')
    return tool


def _override(document: Document, key: str, value: Any) -> None:
    """Sets a dotted key, in which a number is a place in a list."""
    *parents, last = key.split(".")
    section: Any = document.tree
    try:
        for part in parents:
            section = section[int(part)] if isinstance(section, list) else section.setdefault(part, {})
        section[int(last) if isinstance(section, list) else last] = copy.deepcopy(value)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"--set has {key}, but {document.origin} has no such section. Correct it.") from None
    document.places[key] = "--set"


def _load(draft: Draft, left_out: tuple[str, ...] = ()) -> Spec | None:
    """Checks the spec. A fault in it is put on the key that its value came from."""
    account, is_refused = draft.config.account, draft.config.is_refused
    try:
        return load_spec(without(draft.tree(), left_out) | {"name": "imported"})
    except InputError as error:
        lines = str(error).splitlines()
        if extras := [line for line in lines if _MISSING_EXTRA in line]:  # the job may be for another machine
            for line in extras:
                draft.note(line)
            keys = {line.split()[0].removesuffix(".report_to") for line in extras}
            return _load(draft, tuple(keys))
        for line in lines:
            ours = line.split()[0].rstrip(":")
            names = sources_of(ours, list(account.values()))
            is_new = ours in draft.settings and not ours.startswith("objective.")
            if (names and is_new) or not is_refused:  # or else it follows from a key that is refused already
                key = names[-1] if names else ours
                account[key] = ImportedKey(
                    key, "unsupported", reason=f"gives no valid spec: {line.rstrip('.')}"
                )
        return None


def _write(draft: Draft, target: Path) -> ImportedSpec:
    template = target.with_suffix(".jinja") if draft.template else None
    if template:
        if template.exists():
            raise InputError(f"{template} exists already, and the template needs that name. Change --output.")
        draft.settings["model.chat_template"] = str(template.absolute())
    keys = [_as_used(key, draft) for key in draft.config.account.values()]
    result = ImportedSpec(target, draft.config.tool, template, keys, draft.notes)
    text = spec_text(draft, result)
    if template:
        write_new(template, draft.template)
    write_new(target, text)
    return result


def _as_used(key: ImportedKey, draft: Draft) -> ImportedKey:
    """A key that was read, and left nothing in the spec, was not carried over."""
    ours = "data.train" if key.ours == "data.columns" else key.ours
    if key.status != "carried over" or any(f"{name}.".startswith(f"{ours}.") for name in draft.settings):
        return key
    return replace(
        key, status="not needed", ours="", reason="It is off, or has no effect beside the other keys"
    )
