"""`generate --output`: a file's rows, written again with their answers."""

import os
from collections.abc import Callable

from orchestrator.inference.batch_answers.saved import locked_folder
from orchestrator.inference.batch_answers.table import read_table
from orchestrator.inference.model_source import RunLike, open_source
from orchestrator.inference.prompts import find_prompt_files
from orchestrator.inference.reports.answers import Answers
from orchestrator.inference.table_files import check_output
from workers.errors import InputError


def generate_file(
    run: RunLike,
    file: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    column: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    seed: int | None = None,
    base: bool = False,
    trust_remote_code: bool = False,
    on_note: Callable[[str], object] = lambda _: None,
) -> Answers:
    """Writes the rows of `file` to the new file `output`, with `answer`, and a classifier's `confidence`.

    After an interruption, the same call goes on where it was. `column` names the prompt's column. A row with
    an empty prompt gets no answer, and with `skip_bad_rows` nor does one whose prompt the model cannot take.
    `seed`, 0 by default, is for a `temperature`. `on_note` is given each of the report's notes as it arises.
    """
    if seed is not None and not temperature:
        raise InputError("seed is for sampling. Set a temperature too, or remove it.")
    if seed is not None and type(seed) is not int:
        raise InputError(f"seed is {seed!r}. Give a whole number.")
    target, notes = check_output(output), list[str]()

    def note(text: str) -> None:
        if text not in notes:
            notes.append(text)
            on_note(text)

    with open_source(run, trust_remote_code) as source, locked_folder(target) as folder:
        files = find_prompt_files(os.fspath(file), source, column, sheet, encoding, note)
        table = read_table(files, column, target, note)
        from orchestrator.inference.answerer import check_options
        from orchestrator.inference.batch_answers.answering import (
            answer_table,
            check_rows,
            weights_fingerprint,
        )
        from orchestrator.inference.tuned_model import TunedModel

        check_options(source.saved, max_new_tokens, temperature)
        model = TunedModel(source, lambda: open_source(run, trust_remote_code))
        answerer = model.answerer(column, max_new_tokens, temperature, base)
        added = table.free_names(["answer", "confidence"] if model.labels else ["answer"], note)
        checked = check_rows(answerer, table, skip_bad_rows, note)
        fingerprint = [weights_fingerprint(source), checked.digest]
        saved, resumed = answer_table(answerer, table, folder, fingerprint, seed or 0, note)
        for text in table.write(target, added, saved.answers(), folder):
            note(text)
    return Answers(
        path=str(target),
        rows=table.count,
        answered=table.count - checked.empty - checked.skipped,
        empty=checked.empty,
        skipped=checked.skipped,
        resumed=resumed,
        prompt_columns=checked.columns,
        answer_column=added["answer"],
        confidence_column=added.get("confidence"),
        notes=notes,
    )
