"""One model repository on the Hub. No error from here holds the token."""

import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hf  # which loads each name at its first use

from orchestrator.filenames import CARD, SETTINGS
from orchestrator.hub.manifest import MANIFEST, Digests, Snapshot, digest_of, manifest_of
from workers.errors import InputError, OrchestratorError, RunError
from workers.secrets import redact
from workers.sections import REPOSITORY

_CHECK_SECONDS, _UPLOAD_SECONDS = 30, 300
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".onnx", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".npz")
_LOG_IN = "Set HF_TOKEN to a token with write access, or run: hf auth login"
_TIMEOUTS: list[float] = []  # one for each call under way, in any thread


class Repository:
    def __init__(self, name: str, private: bool, token: str | None = None) -> None:
        if not REPOSITORY.fullmatch(name):
            raise InputError(f'"{name}" is not a repository on the Hub. Write owner/name.')
        if not (token := (token or "").strip() or hf.get_token()):
            raise InputError(f"Pushing to {name} needs a Hugging Face token. {_LOG_IN}.")
        self.name, self.private, self._token = name, private, token
        self._api = hf.HfApi(token=token)
        self.url = f"{self._api.endpoint}/{name}"

    def check(self, base: str | None, names: Collection[str] = ()) -> None:
        """Raises `InputError` if a push of these files would be refused, or `RunError` if that is unknown."""
        from huggingface_hub.errors import RepositoryNotFoundError

        if base and base.lower() == self.name.lower():
            raise InputError(f"{self.name} is the base model, which a push would replace. Name another.")
        with self._hub_call(_CHECK_SECONDS):
            try:
                self._api.auth_check(self.name, write=True)
            except RepositoryNotFoundError:
                self._check_can_create()
            if info := self._info():
                self._inspect(info, dict.fromkeys(names, ""))

    def commit(self, files: Mapping[str, Path | bytes], message: str, keeping: str = ".*") -> bool:
        """Uploads files as one commit. Returns whether the card was left out, since the user has their own.

        It removes what earlier pushes wrote, except the files that match the pattern `keeping`.
        """
        digests = {name: digest_of(content) for name, content in files.items()}
        with self._hub_call(_UPLOAD_SECONDS):
            self._api.create_repo(self.name, private=self.private, exist_ok=True)
            info = self._api.model_info(self.name, files_metadata=True)
            ours, theirs = self._inspect(info, digests)
            new = {name: content for name, content in files.items() if name not in theirs}
            kept = {name: digest for name, digest in ours.items() if re.fullmatch(keeping, name)}
            new[MANIFEST] = manifest_of(kept | {name: digests[name] for name in new})
            additions = [hf.CommitOperationAdd(name, content) for name, content in new.items()]
            stale = sorted(ours.keys() - kept.keys() - new.keys())
            operations: list[Any] = [*map(hf.CommitOperationDelete, stale), *additions]
            self._api.create_commit(self.name, operations, commit_message=message, parent_commit=info.sha)
        return CARD in theirs & files.keys()

    def _check_can_create(self) -> None:
        """Goes by the token's own description, since the Hub can check access only to what exists."""
        account, owner = self._api.whoami(), self.name.partition("/")[0].lower()
        token = account.get("auth", {}).get("accessToken", {})
        if token.get("role") == "read":
            raise InputError(f"The token can only read, so it cannot push to {self.name}. {_LOG_IN}.")
        if token.get("role") == "fineGrained":  # which is not told its user's organizations
            scopes = token.get("fineGrained", {}).get("scoped", [])
            writable = [scope["entity"] for scope in scopes if "repo.write" in scope["permissions"]]
            if "fineGrained" in token and not any(
                entity.get("name", owner).lower() == owner for entity in writable
            ):
                raise InputError(f"The token cannot write to the repositories of {owner}. {_LOG_IN}.")
            return
        orgs = [org["name"] for org in account.get("orgs", []) if org.get("roleInOrg") != "read"]
        if owner not in map(str.lower, owners := [account["name"], *orgs]):
            raise InputError(f"The token cannot create {self.name}. Use the owner {' or '.join(owners)}.")

    def _info(self) -> "hf.ModelInfo | None":
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            return self._api.model_info(self.name, files_metadata=True)
        except RepositoryNotFoundError:
            return None

    def _inspect(self, info: "hf.ModelInfo", wanted: Digests) -> tuple[Digests, set[str]]:
        """Returns the files that are as a push left them, and the others, which `wanted` must not change."""
        with tempfile.TemporaryDirectory() as scratch:
            snapshot = Snapshot(self._api, info, scratch)
            ours = snapshot.pushed()
            theirs = snapshot.files.keys() - ours.keys()
            clashes = {name for name in theirs & wanted.keys() if snapshot.digest(name) != wanted[name]}
        if SETTINGS not in snapshot.files and any(name.endswith(_WEIGHTS) for name in theirs):
            raise InputError(f"{self.name} has weights that were not pushed from here. Name another.")
        if "config.json" in wanted:  # transformers would load these in place of the new model
            clashes |= theirs & {"adapter_config.json", "model.safetensors"} - wanted.keys()
        if clashes := clashes - {CARD}:
            raise InputError(
                f"{self.name} has {', '.join(sorted(clashes))} from another source, which a push never "
                "replaces. Rename or delete that on the Hub, or name another repository."
            )
        # A change of visibility would affect the whole history.
        if self.private and not info.private:
            raise InputError(f"{self.name} is public. To push there, add --public or set hub.private: false.")
        if info.private and not self.private:
            raise InputError(f"{self.name} is private. Make it public in its settings, or push privately.")
        return ours, theirs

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
            cause = hub_message(error, self._token)
            if status in (401, 403):
                raise InputError(
                    f"The Hub refuses this token for {self.name} ({cause}). {_LOG_IN}."
                ) from None
            if isinstance(error, ValueError) or (status and status < 500 and status != 429):
                raise RunError(f"The Hub refused the upload to {self.name} ({cause}).") from None
            raise RunError(f"{self.name} could not be reached on the Hub ({cause}). Try later.") from None
        finally:
            _TIMEOUTS.remove(seconds)


def hub_message(error: Exception, token: str | None) -> str:
    """Returns the client's whole message, which has the Hub's own reason, on one line."""
    message = str(error).replace(token, "***") if token else str(error)
    return " ".join(redact(message).split()).rstrip(".") or type(error).__name__


def _limit_wait(request: Any) -> None:
    """Gives an httpx request a time-out if it has none, while a call of ours is under way."""
    if seconds := max(_TIMEOUTS.copy(), default=None):
        limits = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: limit or seconds for phase, limit in limits.items()}
