"""Serves the page on the loopback address until the process is interrupted."""

import asyncio
import secrets
import socket
import webbrowser
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from types import FrameType

import uvicorn

from dmql.errors import Error
from dmql.session import Session
from dmql.ui.app import create_app
from dmql.ui.cell_runner import CellRunner
from dmql.ui.drafts import DraftStore
from dmql.ui.endpoints import Endpoints
from dmql.ui.notebook_files import NotebookDirectory

STATIC_DIRECTORY = Path(__file__).with_name("static")
_LOOPBACK_ADDRESS = "127.0.0.1"
_SHUTDOWN_TIMEOUT_SECONDS, _CANCEL_INTERVAL_SECONDS = 3, 0.05


class _NotebookServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, runner: CellRunner) -> None:
        super().__init__(config)
        self._runner = runner

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Return normally, so that the workspace is closed."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Cancel repeatedly, since another request may be waiting to start its statement."""
        task = asyncio.create_task(super().shutdown(sockets))
        while not task.done():
            self._runner.cancel_run()
            await asyncio.wait([task], timeout=_CANCEL_INTERVAL_SECONDS)


def check_page_built() -> None:
    if not (STATIC_DIRECTORY / "index.html").exists():
        hint = "install Node.js 26, then reinstall dmql (in a clone, run `make ui`); a wheel needs no Node.js"
        raise Error("this installation has no browser page, because it was built without Node.js", hint=hint)


def serve_notebook(
    session: Session,
    parameters: Mapping[str, object],
    script: Path | None,
    port: int,
    print_url: Callable[[str], None],
    *,
    should_open_browser: bool,
    encoding: str | None = None,
) -> None:
    """Open `script`, or the untitled notebook, without running it. With `port` 0, the system chooses one."""
    drafts = DraftStore(NotebookDirectory(Path.cwd().resolve(), encoding or "utf-8"))
    drafts.open_notebook(str(script) if script else None)
    try:
        listener = socket.create_server((_LOOPBACK_ADDRESS, port))
    except OSError as error:
        raise Error(f"cannot listen on port {port}: {error.strerror}", hint="choose another `--port`") from None
    port, token, runner = listener.getsockname()[1], secrets.token_urlsafe(32), CellRunner(session, parameters)
    with listener, TemporaryDirectory(prefix="dmql-ui-") as downloads:
        app = create_app(Endpoints(runner, drafts, Path(downloads)), STATIC_DIRECTORY, port, token)
        config = uvicorn.Config(
            app,
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        # A browser sends no fragment to a server, so the token is in no log and no Referer header.
        print_url(url := f"http://{_LOOPBACK_ADDRESS}:{port}/#token={token}")
        if should_open_browser:
            Thread(target=webbrowser.open, args=(url,), name="dmql browser", daemon=True).start()
        _NotebookServer(config, runner).run([listener])
