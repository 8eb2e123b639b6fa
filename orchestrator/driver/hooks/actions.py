"""The requests that each type of hook makes. The Hub's own client is not used, since it has no time-out."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from orchestrator.driver.hooks.event import Event
from workers.sections import Hook

TIMEOUT_SECONDS = 10
RETRY_SECONDS = (1, 4)

Tell = Callable[[str], None]


class Undelivered(Exception):
    """Its message holds no URL and no token."""


def target(hook: Hook) -> str:
    """A webhook's URL, or what to pause."""
    if hook.url_env:
        url = os.environ.get(hook.url_env, "").strip()
        if not url.startswith(("http://", "https://")):
            raise Undelivered(f"{hook.url_env} is {'no http or https URL' if url else 'not set'}")
        return url
    from huggingface_hub import get_token

    key, variable = ("space", "SPACE_ID") if hook.type == "pause_space" else ("endpoint", "ENDPOINT_ID")
    if not (name := getattr(hook, key) or os.environ.get(variable)):
        raise Undelivered(f"{variable} is not set, and the hook names no {key}")
    if not get_token():
        raise Undelivered("HF_TOKEN is not set")
    return str(name)


def post_webhook(url: str, event: Event) -> None:
    _request("POST", url, json=event.to_dict())


def pause_space(space: str, events: list[Event], tell: Tell) -> None:
    from huggingface_hub import constants

    url = f"{constants.ENDPOINT}/api/spaces/{space}"
    try:
        if news := [event for event in events if event.is_new]:
            _leave_note(url, news)
    except Undelivered as error:
        tell(f"No note was left on {space}: {error}.")
    _request("POST", f"{url}/pause", headers=_hub_headers())


def pause_endpoint(endpoint: str, events: list[Event], tell: Tell) -> None:
    from huggingface_hub import constants

    url = f"{constants.INFERENCE_ENDPOINTS_ENDPOINT}/endpoint/{endpoint}/pause"
    _request("POST", url, headers=_hub_headers())


PAUSES = {"pause_space": pause_space, "pause_endpoint": pause_endpoint}


def _leave_note(url: str, events: list[Event]) -> None:
    """An error may quote the data, so only a private Space is told it."""
    private = False
    with suppress(Undelivered, ValueError):
        private = _request("GET", url, headers=_hub_headers()).json().get("private") is True
    lines = [event.text if private else event.headline for event in events]
    note = {
        "title": events[0].headline[:200] if len(events) == 1 else f"{len(events)} runs have ended",
        "description": "\n\n".join([*lines, "LoRA Orchestrator is pausing this Space, to stop its billing."]),
        "pullRequest": False,
    }
    _request("POST", f"{url}/discussions", json=note, headers=_hub_headers())


def _hub_headers() -> dict[str, str]:
    from huggingface_hub import get_token

    return {"Authorization": f"Bearer {get_token()}"}


def _request(method: str, url: str, **options: Any) -> Any:
    import requests

    for pause in (0, *RETRY_SECONDS):
        time.sleep(pause)
        try:
            # A redirected POST arrives as a GET, which would pass for a success.
            response = requests.request(
                method, url, timeout=TIMEOUT_SECONDS, allow_redirects=False, **options
            )
        except requests.RequestException as error:  # whose own message has the URL
            cause = f"the server could not be reached ({type(error).__name__})"
            continue
        if response.status_code < 300:
            return response
        cause = f"the server answered {response.status_code}"
        if response.status_code < 500 and response.status_code != 429:
            break
    raise Undelivered(cause)
