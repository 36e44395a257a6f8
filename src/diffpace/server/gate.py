"""What every request passes before its body is read: the API key, and the limit on its size."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diffpace.server.requests import ApiError
from diffpace.server.service import Service


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def error_response(error: ApiError) -> JSONResponse:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else {}
    if error.status == 500:  # OpenAI's client would send it twice more, and it would fail in the same way
        headers["x-should-retry"] = "false"
    return JSONResponse(error.body(), error.status, headers)


class Gate:
    def __init__(self, app: ASGIApp, service: Service, api_key: str | None) -> None:
        self._app, self._service, self._api_key = app, service, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._service.responses.labels(getattr(scope.get("route"), "path", "none"), message["status"]).inc()
            await send(message)

        refusal = None if scope["path"] == "/health" else self._refusal(Headers(scope=scope))
        return await (self._app if refusal is None else error_response(refusal))(scope, receive, counting)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self._api_key is not None:
            if not secrets.compare_digest(
                headers.get("authorization", "").encode(), f"Bearer {self._api_key}".encode()
            ):
                return ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        elif not _names_this_machine(headers):  # or any web page that the user opens could send requests
            return ApiError(403, "Without an API key, this server only takes requests that are addressed to localhost.")
        if "transfer-encoding" in headers:
            return ApiError(411, "A request must state its Content-Length.")
        if int(headers.get("content-length", 0)) > (most := self._service.limits.upload_bytes):
            return ApiError(413, f"A request may have {most:,} bytes at most.")
        return None


def _names_this_machine(headers: Headers) -> bool:
    host = f"//{headers.get('host', '')}"
    try:
        return all(is_loopback(urlsplit(each).hostname) for each in (host, headers.get("origin", host)))
    except ValueError:
        return False
