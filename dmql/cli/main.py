"""Implements the `dmql` command."""

import atexit
import codecs
import gc
import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from decimal import Decimal
from functools import partial
from pathlib import Path

from dmql import __version__
from dmql.cli.console import FORMATS, Console, OutputError
from dmql.errors import Error, Script
from dmql.parser.scripts import SCRIPT_SUFFIXES, read_script
lazy from dmql.cli.precompilation import precompile_kernels
lazy from dmql.cli.repl import run_repl
lazy from dmql.connectors.connection_url import is_database_address
lazy from dmql.report import HtmlReport
lazy from dmql.ui.server import check_page_built, serve_notebook

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(?P<fraction>\.[0-9]+)?")
_INITIAL_GC_THRESHOLD = 300_000
_EXIT_FAILURE, _EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 1, 130, 141


def run_process() -> int:
    """Run `main` as the process entry point, deferring garbage collection while libraries are imported."""
    default_threshold = gc.get_threshold()
    gc.set_threshold(_INITIAL_GC_THRESHOLD)
    gc.callbacks.append(lambda phase, details: gc.set_threshold(*default_threshold))
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # The stream was closed, as by `>&-`.
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    exit_codes: list[int] = []
    # Registered first, so that it runs after every other library's handler.
    atexit.register(_exit_without_teardown, exit_codes)
    exit_codes.append(main())
    return exit_codes[0]


def _exit_without_teardown(exit_codes: list[int]) -> None:
    """Flush the streams and exit, skipping module teardown, which takes longer than a small statement."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
        if exit_codes:
            os._exit(exit_codes[0])


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    is_ui = list(argv[:1]) == ["ui"]
    arguments = build_argument_parser(is_ui=is_ui).parse_intermixed_args(argv[is_ui:])
    parameters = dict(arguments.parameters)
    console = Console(arguments.format, arguments.quiet, arguments.threads, parameters, arguments.workspace)
    try:
        (_run_ui if is_ui else _run_cli)(arguments, console)
    except Error as error:
        console.print_error(error)
        return _EXIT_FAILURE
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED
    except OSError as error:
        if isinstance(error, OutputError | BrokenPipeError):
            # Otherwise Python reports another error when it flushes stdout at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _EXIT_BROKEN_PIPE
        console.print_error(Error(str(error) if isinstance(error, OutputError) else f"operating system error: {error}"))
        return _EXIT_FAILURE
    finally:
        # After a failure, a rollback is reported too, and the exit code stays that of the failure.
        try:
            console.close()
        except Error as error:
            console.print_error(error)
    return 0


def _run_cli(arguments: Namespace, console: Console) -> None:
    if arguments.hide_code and not arguments.report:
        build_argument_parser().error("--hide-code requires --report")
    scripts, load_sources = _list_scripts(arguments), partial(_load_sources, arguments, console)
    if arguments.workspace is not None:
        # Open the workspace now, so that a failure is reported before the first prompt.
        console.run_script(Script(""))

    if not scripts and not arguments.commands and sys.stdin.isatty():
        if arguments.report:
            build_argument_parser().error("--report requires a script or -c")
        if arguments.files:
            load_sources()
        with precompile_kernels():
            run_repl(console, setup=None if arguments.files else load_sources, is_demo=arguments.demo)
        console.close()
        return
    load_sources()
    report = console.html_report = (
        HtmlReport(arguments.report, console.parameters, arguments.hide_code) if arguments.report else None
    )
    with report.write_on_exit(console.print_message) if report else nullcontext():
        for path in scripts:
            console.run_script(read_script(path, arguments.encoding or "utf-8"))
        for text in arguments.commands if scripts or arguments.commands else [_read_stdin(arguments.encoding)]:
            console.run_script(Script(text))
        console.close()


def _run_ui(arguments: Namespace, console: Console) -> None:
    scripts = _list_scripts(arguments)
    if len(scripts) > 1:
        build_argument_parser(is_ui=True).error("give at most one script to open")
    check_page_built()
    _load_sources(arguments, console)

    def print_url(url: str) -> None:
        print(f"dmql ui is at {url}\nPress Ctrl-C to stop it.", flush=True)

    script, port = next(iter(scripts), None), arguments.port
    with precompile_kernels():
        serve_notebook(
            console.session,
            console.parameters,
            script,
            port,
            print_url,
            should_open_browser=not arguments.no_browser,
            encoding=arguments.encoding,
        )


def _list_scripts(arguments: Namespace) -> list[Path]:
    paths = (Path(name) for name in arguments.files if not is_database_address(name))
    return [path for path in paths if path.suffix.lower() in SCRIPT_SUFFIXES]


def _load_sources(arguments: Namespace, console: Console) -> None:
    databases = [name for name in arguments.files if is_database_address(name)]
    for source in ["demo", *databases] if arguments.demo else databases:
        console.session.use_source(source)
    for name in arguments.files:
        if name not in databases and Path(name).suffix.lower() not in SCRIPT_SUFFIXES:
            console.load_file(Path(name), arguments.encoding)


def _read_stdin(encoding: str | None) -> str:
    try:
        return sys.stdin.buffer.read().decode(encoding or "utf-8")
    except UnicodeError:
        raise Error(f"standard input is not {encoding or 'UTF-8'} text", hint="specify its `--encoding`") from None


def build_argument_parser(*, is_ui: bool = False) -> ArgumentParser:
    parser = ArgumentParser(
        prog="dmql ui" if is_ui else "dmql",
        description="Open a notebook in the browser."
        if is_ui
        else "Run data mining statements. With no script and no -c, opens the REPL or reads standard input.",
        epilog=None
        if is_ui
        else 'Try: dmql --demo -c "mine associations from sales with support 5% confidence 60%", or: dmql ui --demo',
        allow_abbrev=False,
    )
    add = parser.add_argument
    add_repeatable = partial(add, action="append", default=[])
    action = "open" if is_ui else "run"
    add("files", nargs="*", metavar="FILE", help=f"a .dmql script to {action}, or a data file to load as a table")
    add_repeatable("-p", dest="parameters", type=_parse_parameter, metavar="NAME=VALUE", help="bind parameter :NAME")
    add("--demo", action="store_true", help="use the built-in demo database")
    add("--workspace", metavar="PATH", help="persist tables, definitions and named results in this file")
    add("--encoding", type=_parse_encoding, metavar="NAME", help="the text encoding of the FILEs (default: UTF-8)")
    add("--threads", type=_parse_thread_count, metavar="N", help="the number of threads (default: one per core)")
    if is_ui:
        add("--port", type=_parse_port, default=0, metavar="N", help="the port on 127.0.0.1 (default: any free one)")
        add("--no-browser", action="store_true", help="only print the URL")
        parser.set_defaults(format="table", quiet=False)
        return parser
    add_repeatable("-c", dest="commands", metavar="STATEMENTS", help="statements to run after the files")
    add("--format", choices=FORMATS, default="table", help="the output format")
    add("--report", type=_parse_report_path, metavar="PATH.html", help="also write an HTML report of the results")
    add("--hide-code", action="store_true", help="leave statements and loader notes out of the report")
    add("--quiet", action="store_true", help="suppress notes")
    add("--version", action="version", version=f"dmql {__version__}")
    return parser


def _parse_port(argument: str) -> int:
    if not argument.isdecimal() or int(argument) > 65_535:
        raise ArgumentTypeError(f"expected a port number up to 65535, not {argument!r}")
    return int(argument)


def _parse_parameter(argument: str) -> tuple[str, object]:
    """Parse NAME=VALUE. A plain number becomes a number; anything else, including `007`, stays a string."""
    name, equals, value = argument.partition("=")
    if not equals or not name.isidentifier():
        raise ArgumentTypeError(f"{argument!r} is not NAME=VALUE")
    number = _NUMBER.fullmatch(value)
    return name, value if not number else Decimal(value) if number["fraction"] else int(value)


def _parse_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ArgumentTypeError(f"unknown encoding {name!r}") from None


def _parse_report_path(argument: str) -> Path:
    # A report overwrites its file, so an omitted path must not consume the script argument that follows.
    if not argument.lower().endswith((".html", ".htm")):
        raise ArgumentTypeError("the report path must end in .html")
    return Path(os.path.expanduser(argument))


def _parse_thread_count(argument: str) -> int:
    if not argument.isdecimal() or int(argument) < 1:
        raise ArgumentTypeError(f"expected a positive integer, not {argument!r}")
    return int(argument)
