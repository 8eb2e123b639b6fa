"""The errors that users see. Each holds only its message, so it survives pickling."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class OrchestratorError(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(OrchestratorError):
    """The spec or the data is wrong. The message gives the place, the cause and the fix."""


class RunError(OrchestratorError):
    """The input was accepted, but the run could not finish."""


def nearest(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `word` is most likely a typo of."""
    return next(iter(get_close_matches(word, list(candidates), n=1)), None)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def lacks_memory(error: BaseException) -> bool:
    """On a CPU, PyTorch says so only in words."""
    words = r"out of memory|can't allocate memory|not enough memory|ALLOC_FAILED"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error), re.IGNORECASE))


def lacks_space(error: BaseException) -> bool:
    """safetensors, Arrow and Ray pass the system's error on only in words."""
    words = "No space left on device|Dis[kc] quota exceeded|not enough space on the disk"
    return not isinstance(error, OrchestratorError) and bool(re.search(words, str(error)))


def full_disk(output: str) -> RunError:
    return RunError(
        f"A disk is full. Make room, first of all for {output}, and run the same command. "
        "It goes on from the last checkpoint."
    )
