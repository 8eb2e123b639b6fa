"""Secrets come from the driver's environment, travel in memory, and are kept out of what we write."""

import os
import re
from dataclasses import dataclass, field

_NAMES = re.compile(r"(HF|HUGGING_FACE|AWS|MLFLOW|RAY)_.*(TOKEN|SECRET|SECRET_ACCESS_KEY|PASSWORD)")
_IN_A_URI = re.compile(r"(://[^/@:\s]*:)[^/\s]*(?=@)|([?&;]password=)[^&;\s]*")
_SHORTEST = 8  # a shorter value may be an ordinary word


@dataclass(frozen=True)
class WorkerEnv:
    """Variables that a worker needs. Ray would list and log them if they were in a runtime environment."""

    variables: dict[str, str | None] = field(default_factory=dict, repr=False)  # None unsets one

    def apply(self) -> None:
        for name, value in self.variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def redact(text: str) -> str:
    """Masks the secrets in a library's message, which may quote what it was given."""
    for name, value in list(os.environ.items()):
        if is_secret(name) and len(value) >= _SHORTEST:
            text = text.replace(value, "***")
    return _IN_A_URI.sub(r"\1\2***", text)


def is_secret(variable: str) -> bool:
    return bool(_NAMES.fullmatch(variable))


def has_password(uri: str) -> bool:
    return bool(_IN_A_URI.search(uri))
