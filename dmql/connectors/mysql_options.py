"""Derives PyMySQL's connection arguments from a URL, option files and the environment, as the `mysql` client does."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dmql.connectors.server import ConnectionUrl
from dmql.errors import Error, make_name_error

_URL_OPTIONS = (
    *("user", "password", "socket", "unix_socket", "read_default_file", "connect_timeout"),
    *("ssl_mode", "ssl_ca", "ssl_capath", "ssl_cert", "ssl_key", "ssl_cipher"),
    # These have no effect, since text is always transferred as UTF-8.
    *("charset", "default_character_set"),
)
_SSL_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
_ENVIRONMENT_VARIABLES = {"host": "MYSQL_HOST", "port": "MYSQL_TCP_PORT", "password": "MYSQL_PWD"}
_CLIENT_GROUPS = frozenset({"client", "client-server", "client-mariadb", "mysql"})
_OPTION = re.compile(r"""([\w-]+)\s*=\s*(?:(["'])((?:\\.|.)*?)\2|([^#]*?))\s*(?:#.*)?""")
_ESCAPES = {"b": "\b", "t": "\t", "n": "\n", "r": "\r", "s": " ", "\\": "\\", '"': '"', "'": "'"}
_MAX_INCLUDE_DEPTH = 10


def build_connection_arguments(url: ConnectionUrl) -> list[dict[str, Any]]:
    """Return the arguments of `pymysql.connect` for each host of `url`."""
    explicit = {_normalize_name(name): value for name, value in url.options.items()}
    for name in explicit:
        if name not in _URL_OPTIONS:
            raise make_name_error("MySQL URL option", name, _URL_OPTIONS)
    options = {name: os.environ.get(variable, "") for name, variable in _ENVIRONMENT_VARIABLES.items()}
    options |= read_option_file(Path(explicit.get("read_default_file", "~/.my.cnf")).expanduser())
    options |= {name: value for name in ("user", "password", "database") if (value := getattr(url, name))} | explicit
    common = {name: options.get(name) for name in ("user", "database")} | _build_ssl_arguments(options)
    # The driver would encode a `str` as Latin-1.
    common["password"] = os.fsencode(options["password"])
    common["connect_timeout"] = _parse_integer("connect_timeout", options.get("connect_timeout")) or 15
    arguments = []
    for url_host, url_port in url.addresses:
        host, port = url_host or options["host"], _parse_integer("port", url_port or options["port"])
        default_socket = options.get("socket") if host in ("", "localhost") and not url_port else None
        socket = explicit.get("unix_socket") or explicit.get("socket") or default_socket
        arguments.append(common | {"host": host, "port": port, "unix_socket": socket})
    return arguments


def read_option_file(path: Path, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield the client options of `path` and of the files that it includes, in order. A missing file has none."""
    if depth > _MAX_INCLUDE_DEPTH or not path.is_file():
        return
    group = ""
    for line in map(str.strip, path.read_text("utf-8-sig", "surrogateescape").splitlines()):
        if include := re.fullmatch(r"!include(dir)?\s+(.+)", line):
            for included in sorted(Path(include[2]).glob("*.cnf")) if include[1] else [Path(include[2])]:
                yield from read_option_file(included, depth + 1)
        elif header := re.match(r"\[(.*?)\]", line):
            group = header[1].strip().lower()
        elif group in _CLIENT_GROUPS and (option := _OPTION.fullmatch(line)):
            value = re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), option[3] or option[4] or "")
            yield _normalize_name(option[1]), value


def _normalize_name(name: str) -> str:
    return name.lower().replace("-", "_").removeprefix("loose_")


def _parse_integer(name: str, text: str | None) -> int:
    if text and not (text.isdecimal() and int(text) < 2**16):
        raise Error(f"MySQL's `{name}` must be an integer from 0 to 65535, not `{text}`")
    return int(text or 0)


def _build_ssl_arguments(options: dict[str, str]) -> dict[str, Any]:
    ssl = {name: value for name in ("ca", "capath", "cert", "key", "cipher") if (value := options.get(f"ssl_{name}"))}
    has_authority = "ca" in ssl or "capath" in ssl
    mode = options.get("ssl_mode", "VERIFY_IDENTITY" if has_authority else "PREFERRED").upper()
    if mode not in _SSL_MODES:
        raise make_name_error("`ssl-mode`", mode, _SSL_MODES)
    is_verified = mode.startswith("VERIFY")
    if is_verified and not has_authority:
        raise Error(f"`ssl-mode={mode}` requires `ssl-ca` or `ssl-capath`")
    if mode == "DISABLED" or (mode == "PREFERRED" and not ssl):
        return {"ssl_disabled": mode == "DISABLED"}
    return {"ssl": ssl | {"verify_mode": is_verified, "check_hostname": mode == "VERIFY_IDENTITY"}}
