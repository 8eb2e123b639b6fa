"""Names a winner's scores by what they measured, so that two runs compare only those that mean the same."""

from collections.abc import Callable
from typing import Any

from orchestrator.dataprep.cache import ShardCache
from orchestrator.run_folder.folder import read_identity
from orchestrator.run_folder.result import RunResult, scores_of
from workers.data.example import Example
from workers.data.shards import Split, SplitReader
from workers.sections import Reward
from workers.sections.eval_sets import SETS, loss_name
from workers.spec import Spec
from workers.storage import Folder, digest


def score_tags(spec: Spec, run: RunResult) -> dict[str, str]:
    """Returns a version's tag for each of the winner's scores. Empty if the held-out rows are gone."""
    assert run.best
    data, identity = ShardCache(spec.output, run.data.fingerprint).find(), read_identity(Folder(run.path))
    if not (data and identity):
        return {}
    spec, task = spec.with_params(run.best.params), spec.task_definition
    texts, targets = _rows_digest(data.eval, _text), _rows_digest(data.eval, _targets)
    objective = [spec.task, spec.objective.model_dump(mode="json"), identity.contents.get(Reward.key)]
    if task.precomputes_reference:  # its scores are relative to the model that it began with
        objective += [spec.model.name, identity.commit, identity.contents.get("model.adapter")]
    measured: dict[str, Any] = {name: [texts, targets, objective] for name in spec.score_names}
    for metric in spec.metrics:  # which scores text, so it compares across tokenizers
        measured[metric.name] = [texts, metric.options, metric.function and identity.contents.get(metric.key)]
    for name, settings in spec.eval.sets.items():  # `targets` stands for the tokenizer
        rows = identity.contents.get(f"{SETS}.{name}.path")
        measured[loss_name(name)] = [rows, settings.model_dump(exclude={"path"}), targets]
    scored = [name for name, score in scores_of(run.best).items() if score is not None and name in measured]
    return {name: f"orchestrator_{name}_{digest(measured[name])[:12]}" for name in scored}


def _rows_digest(rows: Split, describe: Callable[[Example], Any]) -> str:
    reader = SplitReader(rows)
    return digest(sorted(digest(describe(*reader.take([row]))) for row in range(rows.rows)))


def _text(example: Example) -> Any:
    images = [image.name for sequence in example.sequences for image in sequence.images]
    return [example.prompt, example.reply, example.columns, images]


def _targets(example: Example) -> Any:
    """The tokens in the loss. Those around them, such as a system prompt's, are part of the model."""
    return [sequence.ids[sequence.weights > 0].tolist() for sequence in example.sequences]
