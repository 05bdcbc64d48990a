"""Builds the ASGI application: the static page, one route for each endpoint, and the guard around both."""

import inspect
from collections.abc import Awaitable, Callable
from pathlib import Path
from secrets import token_hex
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Route

from dmql.errors import Error
from dmql.ui.declarations import build_load_statement
from dmql.ui.endpoints import Endpoints
from dmql.ui.guard import RequestGuard
from dmql.ui.notebook_files import ConflictError
from dmql.ui.output_json import encode_error

type Handler = Callable[[Request], Awaitable[Response]]

_NONCE_PLACEHOLDER = "__STYLE_NONCE__"
_MAX_BODY_BYTES = 20_000_000


def create_app(endpoints: Endpoints, static_directory: Path, port: int, token: str) -> RequestGuard:
    assets = {f"/assets/{path.name}": path for path in static_directory.glob("assets/*")}

    async def send_page(request: Request) -> Response:
        page = (static_directory / "index.html").read_text("utf-8")
        return HTMLResponse(page.replace(_NONCE_PLACEHOLDER, request.scope["style_nonce"]))

    async def send_asset(request: Request) -> Response:
        return FileResponse(path) if (path := assets.get(request.scope["path"])) else Response(status_code=404)

    async def upload_file(request: Request) -> Response:
        upload = endpoints.download_directory / token_hex(8)
        try:
            with upload.open("wb") as file:
                async for chunk in request.stream():
                    file.write(chunk)
            name = await run_in_threadpool(
                endpoints.drafts.directory.store_upload, upload, request.query_params.get("name", "")
            )
        finally:
            upload.unlink(missing_ok=True)
        return _to_response({"name": name, "statement": build_load_statement(name)})

    methods = (getattr(endpoints, name) for name in vars(Endpoints) if not name.startswith("_"))
    routes = [
        Route("/", send_page),
        Route("/assets/{name}", send_asset),
        Route("/api/upload_file", upload_file, methods=["POST"]),
        *(Route(f"/api/{method.__name__}", _make_handler(method), methods=["POST"]) for method in methods),
    ]
    handlers: dict[Any, Any] = dict.fromkeys((Error, OSError, msgspec.DecodeError), _report_error)
    return RequestGuard(Starlette(routes=routes, exception_handlers=handlers), port, token, {"/", *assets})


def _make_handler(method: Callable[..., object]) -> Handler:
    """Return a handler that validates the JSON body against the signature of `method`, and calls it on a thread."""
    fields: list[Any] = [
        (name, parameter.annotation, *([] if parameter.default is parameter.empty else [parameter.default]))
        for name, parameter in inspect.signature(method).parameters.items()
    ]
    body_type = msgspec.defstruct("RequestBody", fields, forbid_unknown_fields=True)

    async def handle_request(request: Request) -> Response:
        body = bytearray()
        async for chunk in request.stream():
            if len(body := body + chunk) > _MAX_BODY_BYTES:
                raise Error(f"a request is limited to {_MAX_BODY_BYTES:,} bytes")
        arguments = msgspec.structs.asdict(msgspec.json.decode(body or b"{}", type=body_type))
        return await run_in_threadpool(lambda: _to_response(method(**arguments)))

    return handle_request


def _to_response(value: object, status_code: int = 200) -> Response:
    if isinstance(value, Path):
        return FileResponse(value, media_type="application/octet-stream", background=BackgroundTask(value.unlink))
    return Response(msgspec.json.encode(value), status_code, media_type="application/json")


def _report_error(request: Request, exception: Exception) -> Response:
    error = exception if isinstance(exception, Error) else Error(str(exception))
    return _to_response(encode_error(error), 409 if isinstance(error, ConflictError) else 400)
