"""One model repository on the Hub. No error from here holds the token."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hf  # which loads each name at its first use

from orchestrator.filenames import SETTINGS
from workers.errors import InputError, OrchestratorError, RunError
from workers.secrets import redact
from workers.sections import REPOSITORY

_CHECK_SECONDS, _UPLOAD_SECONDS = 30, 300
_WEIGHTS = (".safetensors", ".bin")
_LOG_IN = "Set HF_TOKEN to a token with write access, or run: hf auth login"
_TIMEOUTS: list[float] = []  # one for each call under way, in any thread


class Repository:
    def __init__(self, name: str, private: bool, token: str | None = None) -> None:
        if not REPOSITORY.fullmatch(name):
            raise InputError(f'"{name}" is not a repository on the Hub. Write owner/name.')
        if not (token := (token or "").strip() or hf.get_token()):
            raise InputError(f"Pushing to {name} needs a Hugging Face token. {_LOG_IN}.")
        self.name, self._private, self._token = name, private, token
        self._api = hf.HfApi(token=token)
        self.url = f"{self._api.endpoint}/{name}"

    def check(self, base: str | None) -> None:
        """Raises `InputError` if a push would be refused, and `RunError` if that cannot be told."""
        if base and base.lower() == self.name.lower():
            raise InputError(f"{self.name} is the base model, which a push would replace. Name another.")
        with self._hub_call(_CHECK_SECONDS):
            info, account = self._info(), self._api.whoami()
        role = account.get("auth", {}).get("accessToken", {}).get("role")
        if role == "read":
            raise InputError(f"The token can only read, so it cannot push to {self.name}. {_LOG_IN}.")
        owners = [account["name"], *(org["name"] for org in account.get("orgs", []))]
        owner = self.name.partition("/")[0]
        # A fine-grained token is not told its user's organizations.
        if not (info or role == "fineGrained" or owner.lower() in map(str.lower, owners)):
            raise InputError(f"The token cannot create {self.name}. Use the owner {' or '.join(owners)}.")
        self._check_compatible(info)

    def commit(self, files: Mapping[str, Path | bytes], message: str, replacing: str = "") -> None:
        """Uploads files as one commit, which also removes any others that match the pattern `replacing`."""
        with self._hub_call(_UPLOAD_SECONDS):
            self._api.create_repo(self.name, private=self._private, exist_ok=True)
            self._check_compatible(info := self._info())
            stale = [name for name in _files(info) if name not in files and re.fullmatch(replacing, name)]
            additions = [hf.CommitOperationAdd(name, content) for name, content in files.items()]
            operations: list[Any] = [*map(hf.CommitOperationDelete, stale), *additions]
            self._api.create_commit(self.name, operations, commit_message=message)

    def _info(self) -> "hf.ModelInfo | None":
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            return self._api.model_info(self.name, timeout=_CHECK_SECONDS)
        except RepositoryNotFoundError:
            return None

    def _check_compatible(self, info: "hf.ModelInfo | None") -> None:
        """Refuses foreign weights, and a change of visibility, which would affect the whole history."""
        if SETTINGS not in _files(info) and any(name.endswith(_WEIGHTS) for name in _files(info)):
            raise InputError(f"{self.name} has weights that were not pushed from here. Name another.")
        if info and self._private and not info.private:
            raise InputError(f"{self.name} is public. To push there, add --public or set hub.private: false.")
        if info and info.private and not self._private:
            raise InputError(f"{self.name} is private. Make it public in its settings, or push privately.")

    @contextmanager
    def _hub_call(self, seconds: float) -> Iterator[None]:
        """Gives up after that long a silence, and turns the client's errors into ours."""
        # A hook leaves the shared client as it is. `set_client_factory` would replace the user's factory,
        # and close the client under other threads.
        if _limit_wait not in (hooks := hf.get_session().event_hooks["request"]):
            hooks.append(_limit_wait)
        _TIMEOUTS.append(seconds)
        try:
            yield
        except OrchestratorError:
            raise
        except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403):
                raise InputError(f"The Hub refuses this token for {self.name}. {_LOG_IN}.") from None
            message = redact(str(error)).replace(self._token, "***")
            cause = " ".join(message.split())[:300] or type(error).__name__
            if isinstance(error, ValueError) or (status and status < 500 and status != 429):
                raise RunError(f"The Hub refused the upload to {self.name} ({cause}).") from None
            cause = f"it answered {status}" if status else cause
            raise RunError(f"{self.name} could not be reached on the Hub ({cause}). Try later.") from None
        finally:
            _TIMEOUTS.remove(seconds)


def _limit_wait(request: Any) -> None:
    """Gives an httpx request a time-out if it has none, while a call of ours is under way."""
    if seconds := max(_TIMEOUTS.copy(), default=None):
        limits = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: limit or seconds for phase, limit in limits.items()}


def _files(info: "hf.ModelInfo | None") -> list[str]:
    return [entry.rfilename for entry in info.siblings or []] if info else []
