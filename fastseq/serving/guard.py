"""Decides who may use the server, and reads a request's body within its limits."""

import asyncio
import hmac
import ipaddress
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from fastseq.serving.errors import ApiError

LARGEST_BODY = 2 << 20  # bytes
LARGEST_BODY_WITH_IMAGES = 32 << 20
BODY_SECONDS = 30
Body = TypeVar("Body", bound=BaseModel)


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


class Guard:
    """Middleware that checks the API key, and keeps web pages out."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        app = self._app if refusal is None else refusal.response()
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        # Browsers add these, and the server has no pages of its own. "none" means that the user typed the address.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return ApiError(403, "requests from web pages are not allowed")
        if self._api_key is not None:
            given = headers.get("authorization", "").encode("latin-1")
            if given[:7].lower() == b"bearer " and hmac.compare_digest(given[7:], self._api_key.encode()):
                return None
            return ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        # A page can make its own domain resolve to this computer (DNS rebinding), but the request still names it.
        with suppress(ValueError):
            if is_loopback(urlsplit("//" + headers.get("host", "")).hostname):
                return None
        return ApiError(403, "without an API key, the server must be addressed as localhost or 127.0.0.1")


async def read_body(request: Request, form: type[Body], limit: int) -> Body:
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > limit:
                    raise ApiError(413, f"a request may have at most {limit:,} bytes", "request_too_large")
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the request's body did not arrive within {BODY_SECONDS} seconds") from None
    try:
        return form.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise ApiError.of_invalid(error) from None
