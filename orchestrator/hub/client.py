"""One model repository on the Hub. No error from here holds the token."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.filenames import SETTINGS
from workers.errors import InputError, OrchestratorError, RunError
from workers.secrets import redact
from workers.sections import REPOSITORY

_SECONDS, _UPLOAD_SECONDS = 30, 300
_WEIGHTS = (".safetensors", ".bin")
_LOG_IN = "Set HF_TOKEN to a token with write access, or run: hf auth login"


class Repository:
    def __init__(self, name: str, private: bool, token: str | None = None) -> None:
        from huggingface_hub import HfApi, get_token

        if not REPOSITORY.fullmatch(name):
            raise InputError(f'"{name}" is not a repository on the Hub. Write owner/name.')
        if not (token := (token or "").strip() or get_token()):
            raise InputError(f"Pushing to {name} needs a Hugging Face token. {_LOG_IN}.")
        self.name, self._private, self._token = name, private, token
        self._api = HfApi(token=token)
        self.url = f"{self._api.endpoint}/{name}"

    def check(self, base: str | None) -> None:
        """Raises `InputError` if a push would be refused, and `RunError` if that cannot be told."""
        if base and base.lower() == self.name.lower():
            raise InputError(f"{self.name} is the base model, which a push would replace. Name another.")
        with self._asking(_SECONDS):
            found, account = self._info(), self._api.whoami()
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError(f"The token can only read, so it cannot push to {self.name}. {_LOG_IN}.")
        owners = [account["name"], *(one["name"] for one in account.get("orgs", []))]
        owner = self.name.partition("/")[0]
        # A token of narrow scope is not told its user's organizations.
        is_narrow = account.get("auth", {}).get("accessToken", {}).get("role") == "fineGrained"
        if not (found or is_narrow or owner.lower() in map(str.lower, owners)):
            raise InputError(f"The token cannot create {self.name}. Use the owner {' or '.join(owners)}.")
        self._check_fit(found)

    def commit(self, files: Mapping[str, Path | bytes], message: str, replacing: str = "") -> None:
        """Files that match the pattern `replacing`, and are not among these, are removed."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        with self._asking(_UPLOAD_SECONDS):
            self._api.create_repo(self.name, private=self._private, exist_ok=True)
            self._check_fit(found := self._info())
            stale = [name for name in _files(found) if name not in files and re.fullmatch(replacing, name)]
            additions = [CommitOperationAdd(name, content) for name, content in files.items()]
            operations: list[Any] = [*map(CommitOperationDelete, stale), *additions]
            self._api.create_commit(self.name, operations, commit_message=message)

    def _info(self) -> Any:
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            return self._api.model_info(self.name, timeout=_SECONDS)
        except RepositoryNotFoundError:
            return None

    def _check_fit(self, found: Any) -> None:
        """Visibility is never changed from here, since that would show or hide the whole history."""
        if SETTINGS not in _files(found) and any(name.endswith(_WEIGHTS) for name in _files(found)):
            raise InputError(f"{self.name} has weights that were not pushed from here. Name another.")
        if found and self._private and not found.private:
            raise InputError(f"{self.name} is public. To push there, add --public or set hub.private: false.")
        if found and found.private and not self._private:
            raise InputError(f"{self.name} is private. Make it public in its settings, or push privately.")

    @contextmanager
    def _asking(self, seconds: float) -> Iterator[None]:
        """Gives up after that long a silence. Left alone, the client would wait for ever."""
        from huggingface_hub import get_session

        session = get_session()
        before, session.timeout = session.timeout, seconds
        try:
            yield
        except OrchestratorError:
            raise
        except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403):
                raise InputError(f"The Hub refuses this token for {self.name}. {_LOG_IN}.") from None
            cause = (
                " ".join(redact(str(error)).replace(self._token, "***").split())[:300] or type(error).__name__
            )
            if isinstance(error, ValueError) or (status and status < 500 and status != 429):
                raise RunError(f"The Hub refused the upload to {self.name} ({cause}).") from None
            cause = f"it answered {status}" if status else cause
            raise RunError(
                f"{self.name} could not be reached on the Hub ({cause}). Try again later."
            ) from None
        finally:
            session.timeout = before


def _files(found: Any) -> list[str]:
    return [one.rfilename for one in (found and found.siblings) or []]
