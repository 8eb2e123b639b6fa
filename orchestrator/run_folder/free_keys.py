"""The keys that may change without making another run, since they cannot change a trial."""

from itertools import chain

from orchestrator.dataprep.cache import DataSummary
from workers.data.formats.column_names import CHAT_NAMES, OPTIONAL_NAMES, PAIR_NAMES, detect_pair, first_match
from workers.sections import Params
from workers.spec import Spec

_NAMING = ("name", "output", "on_change")
_ALWAYS = ("compute", "tracking", "hub", "hooks", "train.checkpoint_every", "train.keep_checkpoints")
_EXTENDING = ("sweep.trials", "sweep.space", "sweep.max_time")


def free_keys(old: Spec, new: Spec) -> tuple[str, ...]:
    """Lists the keys that make no difference between these two specs, whatever their data."""
    both = (old, new)
    is_free = {
        "eval.samples": True,
        "eval.generation": not any(spec.metrics for spec in both),  # without which only samples are generated
        "data.eval_fraction": all(spec.data.eval for spec in both),
        "data.encoding": old.data.encoding is None,  # its files could be read only as they were
        # A classifier may take any column that is left for its text or its label.
        "data.ignore_columns": not new.dataset_type.has_labels
        and _ignore_alike(*({*spec.data.ignore_columns} for spec in both)),
        "data.overlong": {spec.data.overlong for spec in both} <= {"auto", "drop"},
        "train.epochs": all(spec.train.max_steps for spec in both),
        **dict.fromkeys(("train.select", "train.eval_every"), not any(spec.data.evaluated for spec in both)),
        "sweep.mode": old.goal == new.goal,
    }
    return (*_NAMING, *_ALWAYS, *_EXTENDING, *(key for key in is_free if is_free[key]))


def _ignore_alike(old: set[str], new: set[str]) -> bool:
    """Whether one only adds columns that no name would have given a role, which merely lifts a refusal."""
    return (old <= new or new <= old) and not any(map(_has_a_role, old ^ new))


def _has_a_role(name: str) -> bool:
    others = chain(["text"], CHAT_NAMES, *PAIR_NAMES.values(), *OPTIONAL_NAMES.values())
    is_in_a_pair = any(detect_pair([name], {known}, rare=True) for known in ("prompt", "completion"))
    return is_in_a_pair or bool(first_match([name], *others))


def idle_keys(old: Spec, old_defaults: Params, rows: DataSummary | None, new: Spec) -> tuple[str, ...]:
    """Lists the keys that make no difference to a stored run, given how it began and what its rows were."""
    has_no_bad_rows = rows is not None and not rows.dropped.keys() - {"overlong"}
    all_fit = rows is not None and not (rows.truncated or rows.dropped.get("overlong"))
    enough = min(old.data.max_length, old_defaults.get("data.max_length", old.data.max_length))
    was_strict = "bad_row" in (old.data.special_tokens, old_defaults.get("data.special_tokens"))
    is_idle = {
        "data.encoding": "data.encoding" in old_defaults and new.data.encoding is None,
        "data.bad_rows": has_no_bad_rows,
        "data.special_tokens": has_no_bad_rows and was_strict,
        "data.overlong": all_fit,
        "data.max_length": all_fit and new.data.max_length >= enough and not new.dataset_type.joins_documents,
    }
    return tuple(key for key in is_idle if is_idle[key])
