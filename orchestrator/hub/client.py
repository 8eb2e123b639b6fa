"""One model repository on the Hub. No error from here holds the token."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workers.errors import InputError, OrchestratorError, RunError, first_line
from workers.spec import REPOSITORY

_SECONDS = 30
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

    def check(self) -> None:
        """Raises `InputError` if a push would be refused, and `RunError` if that cannot be told."""
        with self._asking():
            found, account = self._info(), self._api.whoami()
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError(f"The token can only read, so it cannot push to {self.name}. {_LOG_IN}.")
        owners = [account["name"], *(one["name"] for one in account.get("orgs", []))]
        owner = self.name.partition("/")[0]
        # A token of narrow scope is not told its user's organizations.
        is_narrow = account.get("auth", {}).get("accessToken", {}).get("role") == "fineGrained"
        if not (found or is_narrow or owner.lower() in map(str.lower, owners)):
            raise InputError(f"The token cannot create {self.name}. Use the owner {' or '.join(owners)}.")
        self._check_visibility(found)

    def commit(self, files: Mapping[str, Path | bytes], message: str, replacing: str = "") -> None:
        """Files that match the pattern `replacing`, and are not among these, are removed."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        with self._asking():
            self._api.create_repo(self.name, private=self._private, exist_ok=True)
            self._check_visibility(found := self._info())
            present = [one.rfilename for one in (found and found.siblings) or []]
            stale = [name for name in present if name not in files and re.fullmatch(replacing, name)]
            additions = [CommitOperationAdd(name, content) for name, content in files.items()]
            operations: list[Any] = [*map(CommitOperationDelete, stale), *additions]
            self._api.create_commit(self.name, operations, commit_message=message)

    def _info(self) -> Any:
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            return self._api.model_info(self.name, timeout=_SECONDS)
        except RepositoryNotFoundError:
            return None

    def _check_visibility(self, found: Any) -> None:
        """It is never changed from here, since that would show or hide the repository's whole history."""
        if found and self._private and not found.private:
            raise InputError(f"{self.name} is public. To push there, add --public or set hub.private: false.")
        if found and found.private and not self._private:
            raise InputError(f"{self.name} is private. Make it public in its settings, or push privately.")

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except OrchestratorError:
            raise
        except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403):
                raise InputError(f"The Hub refuses this token for {self.name}. {_LOG_IN}.") from None
            cause = f"it answered {status}" if status else first_line(error).replace(self._token, "***")
            raise RunError(
                f"{self.name} could not be reached on the Hub ({cause}). Try again later."
            ) from None
