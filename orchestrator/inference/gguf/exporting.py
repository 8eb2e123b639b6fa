"""Merges, converts and quantizes a model, writes the files beside it, and has the result asked."""

import gc
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.filenames import CARD
from orchestrator.inference.exporting import export_to, write_checked
from orchestrator.inference.gguf.comparison import compare_answers
from orchestrator.inference.gguf.conversion import check_architecture, convert, quantize
from orchestrator.inference.gguf.prompting import Prompting, plan_prompting
from orchestrator.inference.gguf.questions import Questions, read_questions
from orchestrator.inference.gguf.tools import Tools
from orchestrator.inference.load import ModelLoader
from orchestrator.inference.model_source import ModelSource
from orchestrator.inference.reports.export import Export
from orchestrator.inference.reports.gguf import GRAMMAR, MODELFILE, Gguf
from orchestrator.reporting.formatting import load_template
from orchestrator.reporting.model_card import MADE_WITH, is_local, training_facts
from orchestrator.reporting.progress import announce
from orchestrator.text import counted
from workers.errors import InputError
from workers.storage import files_under


def export_gguf(source: ModelSource, target: Path, tools: Tools, type_: str, data: Any, rows: int) -> Export:
    """All that can be refused without the weights is refused before they are read."""
    loader, file = ModelLoader(source), f"model-{type_}.gguf"
    check_architecture(tools, loader.config)
    prompting = plan_prompting(loader, file)
    questions, notes = _questions(loader, data, rows)

    def write(stage: Path) -> Export:
        merged, fallbacks = _write_file(loader, tools, prompting, stage / file, type_)
        (stage / MODELFILE).write_bytes(prompting.modelfile.encode())
        if prompting.grammar:
            (stage / GRAMMAR).write_bytes(prompting.grammar.encode())
        check = None
        if questions and tools.server:
            check = compare_answers(questions, tools.server, stage / file, prompting)
        gguf = Gguf(
            name=source.name,
            file=file,
            type=type_,
            bytes=(stage / file).stat().st_size,
            context=prompting.context,
            max_new_tokens=prompting.max_new_tokens,
            has_grammar=bool(prompting.grammar),
            check=check,
            notes=[*notes, *fallbacks, *prompting.notes],
        )
        (stage / CARD).write_text(_card(source, gguf, [*fallbacks, *prompting.notes]), encoding="utf-8")
        return replace(
            merged, kind="gguf", bytes=sum(f.stat().st_size for f in files_under(stage)), gguf=gguf
        )

    return export_to(target, write)


def _questions(loader: ModelLoader, data: Any, rows: int) -> tuple[Questions | None, list[str]]:
    """The rows to ask, if any, and what the report must say of them."""
    unasked = "The file has not been asked anything"
    if not rows:
        return None, [f"{unasked}, since --rows is 0."]
    if data is None and not loader.source.has_held_out_rows:
        return None, [f"{unasked}, since there are no held-out rows. Name a file with --data."]
    try:
        questions = read_questions(loader, data, rows)
    except InputError as error:
        if data is not None:
            raise
        raise InputError(f"{error} Or add --rows 0, to export the file without asking it.") from None
    notes = []
    if loader.settings["chat"] and (count := questions.requests.count(None)):
        cause = "since their messages could not be read again from the data"
        notes.append(f"llama.cpp got {counted(count, 'prompt')} as training rendered them, {cause}.")
    if any(request and request.tools for request in questions.requests):
        notes.append(
            "Some rows bring their own tools. llama.cpp takes such requests, and Ollama refuses them."
        )
    return questions, notes


def _write_file(
    loader: ModelLoader, tools: Tools, prompting: Prompting, file: Path, type_: str
) -> tuple[Export, list[str]]:
    """Returns the merge's report, and a note if some tensors got another type."""
    folder, in_f16 = file.parent.with_name("merged"), file.parent.with_name("f16.gguf")
    folder.mkdir()
    announce("Merging")
    merged = write_checked(loader.source, folder, True, "fp32")
    gc.collect()
    announce("Converting")
    convert(tools, folder, in_f16, loader.source.name, loader.settings["trust_remote_code"])
    shutil.rmtree(folder)
    announce(f"Writing {file.name}")
    fallbacks = quantize(tools, in_f16, file, type_, bool(prompting.added_bos), prompting.stop_id)
    in_f16.unlink()
    if not fallbacks:
        return merged, []
    count, total = fallbacks
    return merged, [
        f"{count} of {total} tensors have a shape that {type_} cannot take, and got another type."
    ]


def _card(source: ModelSource, gguf: Gguf, notes: list[str]) -> str:
    """It has no row of the data and no local path."""
    base, origin = source.base_model.name, source.origin
    facts = {"Base model": Path(base).name if is_local(base) else base} if base else {}
    facts |= training_facts(origin.spec, origin.run, origin.trial) if origin else {}
    table = gguf.check.table(gguf.type) if gguf.check else []
    parts = {"title": source.name, "made_with": MADE_WITH, "facts": facts, "table": table, "notes": notes}
    return load_template("card.md.jinja", __package__).render(parts, commands=gguf.commands(Path())) + "\n"
