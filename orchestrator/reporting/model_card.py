"""The model card. It has counts, settings and scores, and no row of the data or local path."""

import json
import re
from pathlib import Path
from typing import Any

from orchestrator.filenames import SETTINGS, SETTINGS_FORMAT
from orchestrator.reporting.card_program import card_program
from orchestrator.reporting.few_rows import few_rows_note
from orchestrator.reporting.formatting import load_template
from orchestrator.reporting.leaderboard import data_line, score_title
from orchestrator.run_folder.folder import read_identity
from orchestrator.run_folder.result import RunResult, Scores, Trial, scores_of
from orchestrator.specs.yaml_file import yaml_text
from workers.sections import LOSS, Model
from workers.spec import Spec, flatten
from workers.storage import Folder

Facts = dict[str, Any]  # the rows of the card's table

MADE_WITH = "Made with LoRA Orchestrator."


def winners_card(run: Folder, spec: Spec, result: RunResult, best: Trial) -> str:
    identity = read_identity(run)
    trained = (identity.pinned(spec) if identity else spec).with_params(best.params)
    tokenizer = json.loads(Folder(str(best.path)).read("tokenizer_config.json"))
    settings = run.read_json(SETTINGS, SETTINGS_FORMAT)
    facts = training_facts(trained, result, best)
    is_adapter = spec.lora is not None
    return render_card(spec.name, trained.model, bool(spec.vision), facts, is_adapter, settings, tokenizer)


def training_facts(trained: Spec, result: RunResult, trial: Trial) -> Facts:
    task, lora = trained.task_definition, trained.lora
    facts: Facts = {"Data": data_line(result.data), "Trial": f"{trial.id}, {trial.steps} steps"}
    if not trained.has_default_task:
        facts["Task"] = task.name
    given = trained.objective.model_dump(exclude={"rewards"})
    settings = flatten({key: given.get(key) for key in task.keys.model_fields})
    if objective := ", ".join(f"{key} {value}" for key, value in settings.items() if value):
        facts["Objective"] = objective
    if trained.vision and not trained.model.adapter:
        facts["Parts"] = ", ".join(f"{part}: {mode}" for part, mode in trained.modes.items())
    if trained.vision and trained.vision.encoder:
        facts["Vision encoder"] = _public_name(trained.vision.encoder)
    if lora:
        facts |= {"Rank": lora.r, "Alpha": lora.effective_alpha}
        if lora.variant != "lora":
            facts["Variant"] = lora.variant
    if trained.model.quantization:
        facts["Base weights in training"] = trained.model.quantization
    facts["Learning rate"] = f"{trial.lr:g}" if trial.lr else trained.train.lr
    facts["Batch size"] = trained.train.batch_size
    stages: dict[str, Scores | Trial] = {"before": result.base, "after": trial}
    if result.start:
        stages = {"base": result.base, "starting adapter": result.start, "after": trial}
    for name, score in scores_of(trial).items():
        if score is not None and (name != LOSS or task.has_eval_loss):
            scores = {stage: scores_of(holder).get(name) for stage, holder in stages.items()}
            shown = [f"{value:.4f} {stage}" for stage, value in scores.items() if value is not None]
            facts[score_title(result, name)] = ", ".join(shown)
    if note := few_rows_note(result):
        facts["Caution"] = note
    return facts


def is_local(name: str) -> bool:
    """Whether a model's name is a folder and not a Hub id, as `from_pretrained` would take it."""
    return name.startswith(("/", ".", "~")) or Path(name).is_dir()


def _public_name(name: str) -> str:
    return Path(name).name if is_local(name) else name


def render_card(
    title: str,
    base_model: Model,
    has_vision: bool,
    facts: Facts,
    is_adapter: bool,
    settings: dict[str, Any],
    tokenizer: dict[str, Any],
) -> str:
    """Renders the table of facts, and a program that prompts the model as it was trained.

    `settings` and `tokenizer` are the contents of generation.json and tokenizer_config.json.
    """
    header = {"title": title, "base_model": base_model, "has_vision": has_vision, "made_with": MADE_WITH}
    name = base_model.name or ""
    metadata = yaml_text({"base_model": name}) if name and not is_local(name) else ""
    header |= {"base_name": _public_name(name), "base_metadata": metadata}
    usage = {
        "is_adapter": is_adapter,
        "labels": settings.get("labels"),
        "program": card_program(settings, tokenizer, base_model.dtype, is_adapter),
    }
    # Not `ModelCard.from_template`, which parses the YAML header and writes it again in its own way.
    return load_template("model_card.md.jinja").render(header | usage, facts=facts) + "\n"


def in_repository(card: str, repo: str) -> str:
    """Points the card's program at a repository on the Hub, and cuts the paths in an older export's card."""
    card = re.sub(r"(?m)^(\| (?:Base model|Vision encoder) \| )/.*/", r"\1", card)
    return re.sub(r'(?m)^source = ".*$', f'source = "{repo}"', card)
