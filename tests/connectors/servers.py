"""Real databases for the tests, each in a temporary directory and on the loopback address."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from decimal import Decimal
from glob import glob
from pathlib import Path
from urllib.parse import quote, urlsplit

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

PASSWORD = "s3cr@t/pa ss#word"
TOKEN = "s3cr3t-t0ken"
SERVER_TIMEZONES = {"postgres": "Europe/Berlin", "mysql": "+05:30", "spark": "Asia/Tokyo"}


def skip_missing(what):
    """CI sets DMQL_ALL_SOURCES, so that there no source goes untested."""
    (pytest.fail if os.environ.get("DMQL_ALL_SOURCES") else pytest.skip)(f"{what} is not installed")


def find_program(name):
    directories = [os.environ["PATH"], "/usr/sbin", *sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True)]
    return shutil.which(name, path=os.pathsep.join(directories)) or skip_missing(name)


def import_driver(name):
    try:
        return __import__(name, fromlist=["_"])
    except ImportError:
        return skip_missing(name)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass
class Server:
    """`address` is for dmql. `open` gives a connection that may write."""

    kind: str
    address: str
    open: object
    stored: set = field(default_factory=set)

    def execute(self, *statements):
        connection = self.open()
        try:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            rows = cursor.fetchall() if statements[-1].startswith("select") else None
            cursor.close()
            connection.commit()
            return rows
        finally:
            connection.close()

    def store(self, name, rows):
        self.stored.add(name)

        def quote_name(text):
            return '"' + text.replace('"', '""') + '"'

        columns = ", ".join(f"{quote_name(column.name)} {self._format_type(column.type)}" for column in rows.schema)
        values = [f"({', '.join(map(_format_literal, row.values()))})" for row in rows.to_pylist()]
        inserts = [
            f"insert into {quote_name(name)} values {', '.join(values[start : start + 2000])}"
            for start in range(0, len(values), 2000)
        ]
        self.execute(
            f"drop table if exists {quote_name(name)}", f"create table {quote_name(name)} ({columns})", *inserts
        )

    def _format_type(self, kind):
        if pa.types.is_decimal(kind):
            return f"numeric({kind.precision}, {kind.scale})"
        if pa.types.is_timestamp(kind):
            return "datetime(6)" if self.kind == "mysql" else "timestamp"
        if pa.types.is_integer(kind):
            return "bigint"
        names = {pa.float64(): "double precision", pa.date32(): "date", pa.bool_(): "boolean"}
        return names.get(kind, "varchar(200)")


def _format_literal(value):
    if value is None:
        return "null"
    if isinstance(value, float):
        return f"{value:.17e}"
    return str(value) if isinstance(value, int | Decimal) else "'" + str(value).replace("'", "''") + "'"


@contextmanager
def _run_server(setup, serve, is_ready, files=None):
    """None of the servers runs as root. `files` maps the names of further files to their text."""
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as directory:
        for name, text in {"password": PASSWORD, **(files or {})}.items():
            Path(directory, name).write_text(text)
        if user:
            shutil.chown(directory, user)
        process_options = {"user": user, "cwd": directory, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if setup:
            subprocess.run([part.format(directory) for part in setup], check=True, **process_options)
        with subprocess.Popen([part.format(directory) for part in serve], **process_options) as process:
            try:
                while True:
                    try:
                        is_ready()
                        break
                    except Exception:
                        if process.poll() is not None:
                            raise
                        time.sleep(0.1)
                yield
            finally:
                process.send_signal(2 if "postgres" in serve[0] else 15)


@contextmanager
def postgres(directory, *settings):
    dbapi, port = import_driver("adbc_driver_postgresql.dbapi"), find_free_port()
    address = f"postgresql://miner:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/postgres"
    setup = [
        find_program("initdb"),
        "-D",
        "{}/data",
        "-U",
        "miner",
        "--pwfile={}/password",
        "-A",
        "md5",
        "-E",
        "UTF8",
        "-N",
    ]
    serve = [find_program("postgres"), "-D", "{}/data", "-h", "127.0.0.1", "-p", str(port), "-k", "{}", "-F", *settings]
    serve += ["-c", f"timezone={SERVER_TIMEZONES['postgres']}"]
    with _run_server(
        [*setup, "--locale-provider=icu", "--icu-locale=en", "--locale=C"],
        serve,
        lambda: dbapi.connect(address).close(),
    ):
        yield Server("postgres", address, lambda: dbapi.connect(address))


@contextmanager
def start_pgbouncer(directory):
    """Start PostgreSQL behind a pool of one connection in transaction mode. `open` bypasses the pool."""
    program, port = find_program("pgbouncer"), find_free_port()
    dbapi = import_driver("adbc_driver_postgresql.dbapi")
    with postgres(directory) as server:
        server_port = urlsplit(server.address).port
        address = server.address.replace(f":{server_port}/", f":{port}/")
        configuration = (
            f"[databases]\npostgres = host=127.0.0.1 port={server_port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = md5\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 1\n"
            "query_wait_timeout = 20\n"
        )
        files = {"pgbouncer.ini": configuration, "users": f'"miner" "{PASSWORD}"\n'}
        with _run_server(None, [program, "pgbouncer.ini"], lambda: dbapi.connect(address).close(), files):
            yield replace(server, address=address)


@contextmanager
def start_mysql(directory):
    pymysql, port = import_driver("pymysql"), find_free_port()
    common = ["--no-defaults", "--datadir={}/data", "--innodb-log-file-size=8M"]
    setup = [find_program("mariadb-install-db"), *common, "--auth-root-authentication-method=normal", "--skip-test-db"]
    serve = [find_program("mariadbd"), *common, "--bind-address=127.0.0.1", f"--port={port}", "--socket={}/socket"]
    serve += [f"--default-time-zone={SERVER_TIMEZONES['mysql']}", "--skip-ssl"]

    def open_connection(**settings):
        mode = "ANSI_QUOTES,NO_BACKSLASH_ESCAPES"
        return pymysql.connect(host="127.0.0.1", port=port, user="root", sql_mode=mode, **settings)

    with _run_server(setup, serve, lambda: open_connection().close()):
        Server("mysql", "", open_connection).execute(
            "create database shop character set utf8mb4",
            f"grant all on shop.* to miner@localhost identified by '{PASSWORD}'",
        )
        yield Server(
            "mysql", f"mysql://miner:{PASSWORD}@127.0.0.1:{port}/shop", lambda: open_connection(database="shop")
        )


@contextmanager
def start_sqlite(directory):
    yield Server("sqlite", str(directory / "shop.sqlite"), lambda: sqlite3.connect(directory / "shop.sqlite"))


@contextmanager
def start_duckdb(directory):
    yield Server("duckdb", str(directory / "shop.duckdb"), lambda: duckdb.connect(directory / "shop.duckdb"))


@dataclass
class SparkServer:
    """`address` is the session. `url` reaches the same cluster over Spark Connect."""

    address: object
    url: str
    directory: Path
    kind: str = "spark"
    stored: set = field(default_factory=set)

    def execute(self, *statements):
        return [self.address.sql(statement).collect() for statement in statements][-1]

    def store(self, name, rows):
        """As a temporary view of two files, so that both executors read some."""
        self.stored.add(name)
        directory, half = Path(tempfile.mkdtemp(dir=self.directory)), rows.num_rows // 2
        pq.write_table(rows.slice(0, half), directory / "a.parquet")
        pq.write_table(rows.slice(half), directory / "b.parquet")
        schema = import_driver("pyspark.sql.pandas.types").from_arrow_schema(rows.schema, prefer_timestamp_ntz=True)
        self.address.read.schema(schema).parquet(str(directory)).createOrReplaceTempView(name)


@contextmanager
def spark(directory, master="local-cluster[2,1,1024]", **extra):
    """By default two executors, each a process of its own."""
    pyspark, port = import_driver("pyspark"), find_free_port()
    import_driver("grpc"), find_program("java")
    # The workers write beneath SPARK_HOME, so they get a directory of links.
    home = directory / "home"
    home.mkdir()
    for part in ("bin", "jars", "python"):
        (home / part).symlink_to(Path(pyspark.__file__).with_name(part))
    (home / "RELEASE").touch()
    environment = {
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(directory),
        "SPARK_SCALA_VERSION": "2.13",
        "PYSPARK_PYTHON": sys.executable,
    }
    # Short-lived JVMs start much faster without their optimizing compiler.
    jvm_options = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": jvm_options,
        "spark.executor.extraJavaOptions": jvm_options,
        "spark.executorEnv.PYTHONPATH": str(Path(__file__).parents[2]),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.master.rest.enabled": "false",
        "spark.log.level": "OFF",
        "spark.locality.wait": "0",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.session.timeZone": SERVER_TIMEZONES["spark"],
        "spark.sql.catalogImplementation": "in-memory",
        "spark.sql.warehouse.dir": str(directory / "warehouse"),
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
        "spark.connect.authenticate.token": TOKEN,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        session = (
            import_driver("pyspark.sql").SparkSession.builder.master(master).config(map=settings | extra).getOrCreate()
        )
    gateway = session.sparkContext._gateway
    try:
        # Only to `localhost` does the client send a token without TLS.
        yield SparkServer(session, f"sc://localhost:{port}/;token={TOKEN}", directory)
    finally:
        session.stop()
        gateway.shutdown()
        gateway.proc.stdin.close()
        gateway.proc.wait(60)


STARTERS = {
    "duckdb": start_duckdb,
    "sqlite": start_sqlite,
    "postgres": postgres,
    "pgbouncer": start_pgbouncer,
    "mysql": start_mysql,
    "spark": spark,
}
