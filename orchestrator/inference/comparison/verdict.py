"""Says which model is better, if the rows show that."""

from orchestrator.inference.reports.base import Interval, format_interval
from orchestrator.inference.reports.comparison import Verdict
from orchestrator.reporting.few_rows import FEWEST_PROMPTS
from orchestrator.reporting.formatting import score_label
from orchestrator.text import counted
from workers.spec import Goal

# Five changes all go one way by chance once in 16 times, yet their interval would exclude 0.
_FEWEST_CHANGES = 6


def verdict_of(goal: Goal, difference: Interval, prompts: int, changed: int, is_same: bool) -> Verdict:
    """`changed` of the distinct `prompts` differ in the deciding score. With `is_same`, nothing differs."""
    by = f"by {score_label(goal.metric)} ({'lower' if goal.mode == 'min' else 'higher'} is better)"
    gap, more = f"B minus A is {format_interval(difference, '+')}", "Compare on more rows, with --data."
    if is_same:
        result, text = "tied", f"Tied, {by}: the two score the same on every row."
    elif prompts < FEWEST_PROMPTS or difference.low is None or difference.high is None:
        cause = f"a verdict needs {FEWEST_PROMPTS} distinct prompts, and these rows have {prompts}"
        result, text = "undecided", f"Undecided, {by}: {cause}. {more}"
    elif not changed or difference.low <= 0 <= difference.high:
        result, text = "tied", f"Tied, {by}: {gap}, which may be noise."
    elif changed < _FEWEST_CHANGES:
        result, text = (
            "undecided",
            f"Undecided, {by}: they differ on only {counted(changed, 'prompt')}. {more}",
        )
    else:
        result = "b" if goal.sign * difference.value < 0 else "a"
        text = f"{result.upper()} is better, {by}: {gap}."
    return Verdict(result, goal.metric, goal.mode, text)
