"""Each row with its texts and each model's scores, as `--output` writes them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from orchestrator.inference.eval_data import EvalData
from orchestrator.inference.table_files import write_rows
from orchestrator.reporting.progress import log_note
from workers.contract.checkpoint import EARLIER_MESSAGES, earlier_messages_column
from workers.data.example import Example
from workers.model.pretrained import load_tokenizer
from workers.spec import Spec

Columns = dict[str, list[Any]]
_FIRST = ("answer", "confidence", "loss")


def score_columns_of(table: pa.Table, has_loss: bool) -> Columns:
    """Takes one model's columns from an evaluation's table. A loss of tokens becomes their mean."""
    columns: Columns = table.to_pydict()
    if "nll" in columns:
        columns["loss"] = [
            nll / tokens for nll, tokens in zip(columns["nll"], columns["tokens"], strict=True)
        ]
    others = {"prompt", EARLIER_MESSAGES, "reference", "nll", "tokens", *(() if has_loss else ("loss",))}
    return {name: columns[name] for name in (*_FIRST, *columns) if name in columns and name not in others}


def text_columns(examples: Iterable[Example], spec: Spec, data_name: str | None) -> Columns:
    """`data_name` is given for rows that were in memory, and stands in for their temporary file's name."""
    tokenizer = load_tokenizer(spec.model, spec.vision)

    def decode(ids: Any) -> str:
        return str(tokenizer.decode(ids.tolist(), skip_special_tokens=True))

    names = ("place", EARLIER_MESSAGES, "prompt", "text", "reference", "rejected")
    columns: Columns = {name: [] for name in names}
    for example in examples:
        last, place = example.sequences[-1], example.origin
        is_plain = not (last.reply_start or example.prompt)
        columns["place"].append(f"{data_name} {place.partition(' ')[2]}" if data_name and place else place)
        columns[EARLIER_MESSAGES].append(example.earlier_messages)
        columns["prompt"].append(example.prompt)
        columns["text"].append(decode(last.ids) if is_plain else "")
        columns["reference"].append(example.reply)
        columns["rejected"].append(
            decode(last.ids[last.reply_start :]) if spec.dataset_type.takes_pairs else ""
        )
    if not earlier_messages_column(columns[EARLIER_MESSAGES]):
        del columns[EARLIER_MESSAGES]
    return {name: values for name, values in columns.items() if any(values)}


def write_scored_rows(
    path: Path, data: EvalData, spec: Spec, tables: dict[str, pa.Table], data_name: str | None
) -> None:
    """The tuned model's columns have plain names, and the others' begin with `base_` and `start_`."""
    examples = (data.reader.take([position])[0] for position in range(data.reader.rows))
    has_loss = spec.task_definition.has_eval_loss
    by_model = {name: score_columns_of(table, has_loss) for name, table in tables.items()}
    scores = {
        name if model == "tuned" else f"{model}_{name}": by_model[model][name]
        for name in by_model["tuned"]
        for model in ("base", "start", "tuned")
        if model in by_model
    }
    texts = text_columns(examples, data.with_vision(spec), data_name)
    columns = {f"row_{name}" if name in scores else name: values for name, values in texts.items()} | scores
    if "tokens" in tables["tuned"].column_names:
        columns["tokens"] = tables["tuned"]["tokens"].to_pylist()
    write_columns(path, columns)


def write_columns(path: Path, columns: Columns) -> None:
    for note in write_rows(path, list(columns), zip(*columns.values(), strict=True)):
        log_note(note)
