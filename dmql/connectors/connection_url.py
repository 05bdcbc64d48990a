"""Parses the argument of `connect`, a server URL or the path of a database file, and opens its connector."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

lazy from pyspark.sql import SparkSession as SparkSession

from dmql.connectors.connector import Connector
from dmql.connectors.server import ConnectionUrl, ServerConnector, build_missing_driver_error
from dmql.errors import Error, make_name_error
lazy from dmql.connectors.mysql import MySqlConnector
lazy from dmql.connectors.postgres import PostgresConnector
lazy from dmql.connectors.spark.connector import SparkConnector

_DUCKDB_SUFFIXES = frozenset({".duckdb", ".ddb"})
_SQLITE_SUFFIXES = frozenset({".sqlite", ".sqlite3", ".db"})
_SERVERS_BY_SCHEME: dict[str, tuple[str, Callable[[], type[ServerConnector]]]] = {
    **dict.fromkeys(("postgresql", "postgres"), ("postgres", lambda: PostgresConnector)),
    **dict.fromkeys(("mysql", "mariadb"), ("mysql", lambda: MySqlConnector)),
}
"""The package extra that installs each driver, and a function that imports the connector."""
# Users leave `@`, `/` and `#` in passwords unescaped, so the password extends to the last `@` before the host.
_URL = re.compile(
    r"(?P<scheme>[a-z]\w*)(\+\w+)?://((?P<user>[^:/?]*)(:(?P<password>.*))?@)?"
    r"(?P<addresses>[^/?@]*)(/(?P<database>[^?@]*))?(\?(?P<options>.*))?",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r"(?:\[([^\]]*)\]|([^:]*))(?::(\d*))?")
# As in SQLAlchemy, three slashes precede a relative path and four an absolute one.
_FILE_URL = re.compile(r"(sqlite|duckdb)(?:\+\w+)?:///([^?]+)(?:\?.*)?", re.IGNORECASE)


def is_database_address(address: str) -> bool:
    return "://" in address or Path(address).suffix.lower() in _DUCKDB_SUFFIXES | _SQLITE_SUFFIXES


def is_spark_session(value: object) -> bool:
    return any(cls.__name__ == "SparkSession" and cls.__module__.startswith("pyspark") for cls in type(value).__mro__)


def _is_spark_url(address: str) -> bool:
    return address.lower().startswith("sc://")


def derive_database_name(address: str) -> str:
    """Return `shop` for `postgresql://host/shop` and for `data/shop.sqlite`."""
    if _is_spark_url(address):
        return "spark"
    if file_url := _FILE_URL.fullmatch(address):
        return Path(unquote(file_url[2])).stem
    if "://" not in address:
        return Path(address).stem
    url = _URL.fullmatch(address)
    name = unquote(url["database"] or "") if url else ""
    return name if re.fullmatch(r"[\w -]+", name) else "remote"


def resolve_database_file(address: str) -> tuple[Path, bool] | None:
    """Return the path that `address` names and whether it is a DuckDB file, or None if it is a server's URL."""
    if file_url := _FILE_URL.fullmatch(address):
        name, is_duckdb = unquote(file_url[2]), file_url[1].lower() == "duckdb"
    elif "://" in address:
        return None
    else:
        name, is_duckdb = address, Path(address).suffix.lower() in _DUCKDB_SUFFIXES
    path = Path(os.path.expanduser(name))
    if not is_database_address(address):
        hint = "give a postgresql://, mysql:// or sc:// URL, or a .sqlite or .duckdb file; `load` reads data files"
        raise Error("this is not a supported database", hint=hint)
    if not path.is_file():
        raise Error(f"there is no file `{name}`")
    return path.resolve(), is_duckdb


def open_server(address: str) -> Connector:
    if _is_spark_url(address):
        return open_spark(url=address)
    url = _URL.fullmatch(address)
    matches = [_ADDRESS.fullmatch(text) for text in url["addresses"].split(",")] if url else []
    if not url or not all(matches):
        raise Error("this URL is malformed", hint="write it as in 'postgresql://user@host:5432/database'")
    if re.search(r"\?\w+=.*@", address):
        raise Error("the host of this URL is ambiguous", hint="in a password, write `?` as %3F and `@` as %40")
    if url["scheme"].lower() not in _SERVERS_BY_SCHEME:
        raise make_name_error("URL scheme", url["scheme"], [*_SERVERS_BY_SCHEME, "sc"])
    extra, import_connector = _SERVERS_BY_SCHEME[url["scheme"].lower()]
    try:
        connector_type = import_connector()
    except ModuleNotFoundError as error:
        raise build_missing_driver_error(error.name, extra) from None
    addresses = tuple((unquote(match[1] or match[2] or ""), match[3] or "") for match in matches if match)
    parts = {name: unquote(url[name] or "") for name in ("database", "user", "password")}
    # Unlike in an HTML form, `+` is not a space.
    pairs = (option.partition("=") for option in (url["options"] or "").split("&") if option)
    options = {unquote(name): unquote(value) for name, _, value in pairs}
    return connector_type(ConnectionUrl(addresses, **parts, options=options))


def open_spark(session: object = None, url: str = "") -> Connector:
    try:
        connector_type = SparkConnector
    except ModuleNotFoundError:
        raise build_missing_driver_error("pyspark", "spark") from None
    return connector_type(session, url)
