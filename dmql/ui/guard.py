"""Checks every request before it is routed, and adds the security headers to every response."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# CodeMirror and AG Grid add style elements with the nonce, and ECharts' tooltips set style attributes.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'nonce-{nonce}'; style-src-attr 'unsafe-inline';"
    " img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


@dataclass(frozen=True)
class RequestGuard:
    """ASGI middleware that denies by default, so that a new route needs no check of its own."""

    app: ASGIApp
    port: int
    token: str
    static_paths: Collection[str]
    """The only paths that can be read without the token."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        nonce = scope["style_nonce"] = secrets.token_urlsafe(16)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(
                    _HEADERS | {"content-security-policy": _POLICY.format(nonce=nonce)}
                )
            await send(message)

        await (self._reject_request(scope) or self.app)(scope, receive, send_with_headers)

    def _reject_request(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        host = headers.get("host")
        # Another name that resolves to the loopback address belongs to another site.
        if host not in (f"127.0.0.1:{self.port}", f"localhost:{self.port}"):
            return JSONResponse({"message": "the Host header does not name this server"}, 403)
        if headers.get("origin") not in (None, f"http://{host}"):
            return JSONResponse({"message": "the request comes from another origin"}, 403)
        if scope["method"] in ("GET", "HEAD") and scope["path"] in self.static_paths:
            return None
        if not secrets.compare_digest(headers.get("authorization", "").encode(), f"Bearer {self.token}".encode()):
            return JSONResponse(
                {"message": "the token is missing or has expired", "hint": "open the URL that `dmql ui` printed"}, 401
            )
        return None
