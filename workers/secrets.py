"""Secrets come from the driver's environment, travel in memory, and are kept out of what we write."""

import os
import re
from dataclasses import dataclass, field

_NAMES = re.compile(
    r"(?!MLFLOW_TRACKING_AUTH$)"  # which names a plugin
    r"(.*(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|APIKEY|CREDENTIALS?|CONNECTION_STRING)"
    r"|.+_(KEY|PASS|PWD|PAT|AUTH|HEADERS))(_?\d+|_(VALUE|JSON|B64|BASE64|READ|WRITE|DEV|PROD))?",
    re.IGNORECASE,
)
# Under such a name, a switch, a file's path or a tokenizer's token is still no secret.
_HARMLESS = re.compile(r"(?i:|0|1|true|false|yes|no|on|off)|<.*>|~?(/[\w.-]+)+\.\w+|\$\{\w+\}")
# With such a word elsewhere in its name, as in API_KEY_OPENAI or TOKEN_LIMIT, the value's look decides.
_WORDS = re.compile(r"(^|_)(TOKENS?|SECRETS?|PASSWORD|(API)?KEYS?)(_|$)", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=.*\d)\w[\w+/=,-]{15,}")
_NO_PLACEHOLDER = r"(?!\$\{\w+\}(?:[@&;:\s]|$))"  # Ray and pip fill in ${NAME} from the node's environment
_IN_A_URI = re.compile(
    rf"(://[^/:\s]*:){_NO_PLACEHOLDER}[^/\s]+(?=@)"
    rf"|(https?://){_NO_PLACEHOLDER}[^/@:?#\s]+(?=(?::|:x-oauth-basic)?@(?![^/\s]*@))"  # as the user
    rf"|([?&;][\w-]*(?:password|pwd|token|secret|api_?key|sig|signature)=){_NO_PLACEHOLDER}[^&;\s]+",
    re.IGNORECASE,
)
_WELL_KNOWN = re.compile(
    r"\b(hf_|gh[pousr]_|dapi)[A-Za-z0-9]{30}|\b(sk-|github_pat_|glpat-|xox[abp]-)[\w-]{20}|\bBearer \S{8}"
    r"|PRIVATE KEY-----|hooks\.slack\.com/services/|discord\.com/api/webhooks/"
)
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
        if is_secret(name, value) and len(value) >= _SHORTEST:
            text = text.replace(value, "***")
    return _IN_A_URI.sub(r"\1\2\3***", text)


def is_secret(name: str, value: str) -> bool:
    """Whether a setting is a secret, by its name or by the form of a well-known service's tokens."""
    if _NAMES.fullmatch(name) and not _HARMLESS.fullmatch(value):
        return True
    return bool((_WORDS.search(name) and _RANDOM_TEXT.fullmatch(value)) or _WELL_KNOWN.search(value))


def has_password(uri: str) -> bool:
    """Whether a URI holds a password or a token."""
    return bool(_IN_A_URI.search(uri))
