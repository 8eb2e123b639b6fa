"""Who may ask: whoever has the key, or without one, a program on this machine that is no web page."""

import hmac
import re

from starlette.datastructures import Headers

from orchestrator.serving.errors import ApiError


def check_access(headers: Headers, key: str | None, address: str) -> None:
    if key:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if not (hmac.compare_digest(given.strip().encode(), key.encode()) and scheme.lower() == "bearer"):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise ApiError(message, status=401, code="invalid_api_key")
        return
    # A browser posts to loopback for any page, with its Origin. After DNS rebinding, Host is the page's own.
    host = re.sub(r":\d+$", "", headers.get("host", "")).lower()
    if "origin" in headers or host not in ("localhost", "127.0.0.1", "[::1]", address.lower()):
        cause = "Without a key, this server answers no web page, and only under a loopback name"
        raise ApiError(f"{cause}. Start it with ORCHESTRATOR_API_KEY set.", status=403)
