"""A trial's evaluation as Tune's objects expect it, and the calls into those objects."""

import io
import logging
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from ray.tune.result import DEFAULT_METRIC

from orchestrator.run_folder.journal import TrialState
from workers.contract.plan import Plan
from workers.contract.protocol import has_diverged
from workers.errors import RunError, first_line
from workers.sections import LOSS

logger = logging.getLogger(__name__)

Result = dict[str, Any]
Say = Callable[[str], None]

TIME_ATTRS = ("training_iteration", "step", "epoch", "time_total_s")
TRAINING_SCORES = ("loss", "grad_norm")
ERRORS = ("failed", "diverged")


def last_result(job: Plan, state: TrialState) -> Result | None:
    """Describes the trial's last step, if it was evaluated. Its times are those of its training steps."""
    if not state.history or has_diverged(last := state.history[-1]):
        return None
    if LOSS not in last and job.eval_rows:
        return None
    earlier = [record["step"] for record in state.history[:-1] if LOSS in record]
    seconds = [record["seconds"] for record in state.history]
    return last | {
        "trial_id": state.id,
        "config": dict(state.params),
        "training_iteration": len(earlier) + 1,
        "epoch": last["step"] / job.for_trial(state.params).epoch_steps,
        "time_total_s": sum(seconds),
        "time_this_iter_s": sum(seconds[max(earlier, default=0) :]),
        "timestamp": int(time.time()),
        "done": has_ended(state),
    }


def has_ended(state: TrialState) -> bool:
    """A trial that the default search or the time budget has stopped may go on later."""
    return state.status != "running" and not (
        state.status == "stopped" and (state.pause_at or state.cut_short)
    )


def flat_result(job: Plan, result: Result) -> Result:
    """Searchers and schedulers get no nested mapping. One that has only a mode reads `DEFAULT_METRIC`."""
    config = {f"config/{key}": value for key, value in result["config"].items()}
    rest = {key: value for key, value in result.items() if key != "config"}
    return rest | config | {DEFAULT_METRIC: result[job.spec.goal.metric]}


def call(say: Say, tune_object: Any, method: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls the user's object. What it prints is shown, although the process's output goes to the log."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            return getattr(tune_object, method)(*arguments, **keywords)
    except Exception as error:
        logger.exception("A Ray Tune object failed")
        cause = f"{type(tune_object).__name__}.{method} failed ({type(error).__name__}: {first_line(error)})"
        raise RunError(f"{cause}. Correct it, and the same call goes on from the last checkpoint.") from None
    finally:
        for line in printed.getvalue().splitlines():
            say(line)
