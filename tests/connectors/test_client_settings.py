"""URLs and option files as the native clients read them, and no state left on a pooled connection."""

import re
from urllib.parse import quote

import pytest

import dmql
from dmql.connectors.connection_url import open_server
from dmql.connectors.mysql_options import build_connection_arguments, read_option_file
from tests.connectors.servers import find_free_port, import_driver
from tests.support import capture_error, to_rows


def count_kinds(address):
    with dmql.connect(address) as db:
        return len(db.execute("from kinds"))


@pytest.mark.parametrize("server", ["pgbouncer"], indirect=True)
def test_a_pooled_connection_is_released_unchanged(server, remote):
    """The pool has one server connection, so the other client gets the one that dmql used."""

    def fetch_settings():
        dbapi = import_driver("adbc_driver_postgresql.dbapi")
        with dbapi.connect(server.address) as connection, connection.cursor() as cursor:
            cursor.execute("create temporary table written (a integer) on commit drop")
            cursor.execute(
                "select name, setting from pg_settings where source = 'session' and name <> 'application_name'"
            )
            return cursor.fetchall()

    assert len(remote.execute("select kind, count(*) from kinds group by 1")) == 3
    assert fetch_settings() == []
    server.execute("create view failing as select 1 / (count(*) - 4) as x from kinds")
    assert "division by zero" in capture_error(remote, "from failing").message
    assert fetch_settings() == []


@pytest.mark.parametrize("server", ["postgres", "pgbouncer"], indirect=True)
def test_each_statement_is_a_read_only_snapshot(server, remote):
    settings = "current_setting('transaction_read_only') as a, current_setting('transaction_isolation') as b"
    server.execute(f"create view transaction_settings as select {settings}")
    for _ in range(2):
        assert to_rows(remote.execute("from transaction_settings")) == [("on", "repeatable read")]


@pytest.mark.parametrize("server", ["postgres", "mysql"], indirect=True)
def test_hosts_are_tried_in_order(server):
    assert count_kinds(server.address.replace("@127", f"@127.0.0.1:{find_free_port()},127")) == 4


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
def test_a_plus_sign_in_an_option_is_not_a_space(server):
    server.execute("create view client_name as select current_setting('application_name') as name")
    with dmql.connect(f"{server.address}?application_name=a+b%20c") as db:
        assert to_rows(db.execute("from client_name")) == [("a+b c",)]


@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_mysql_url_options(server):
    for options in ("charset=utf8mb4", "charset=latin1&ssl-mode=DISABLED", "ssl_mode=preferred&connect-timeout=5"):
        assert count_kinds(f"{server.address}?{options}") == 4
    for options, message in {"ssl-mode=VERIFY_CA": "requires `ssl-ca`", "ssl-mode=on": "ON", "sll=1": "sll"}.items():
        with pytest.raises(dmql.Error, match=message):
            count_kinds(f"{server.address}?{options}")


@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_required_tls_never_falls_back_to_plaintext(server):
    with pytest.raises(dmql.Error, match="SSL"):
        count_kinds(f"{server.address}?ssl-mode=REQUIRED")


@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_option_files_and_a_non_ascii_password(server, tmp_path, monkeypatch):
    server.execute("grant select on shop.* to euro@localhost identified by 'pa€s#1'")
    assert count_kinds(re.sub(r"miner:.*@", f"euro:{quote('pa€s#1')}@", server.address)) == 4
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "included").mkdir()
    (tmp_path / "included/a.cnf").write_text('[client]\npassword = "pa€s#1" # current\n')
    (tmp_path / ".my.cnf").write_text(
        f"[client]\nuser=old\nuser=euro\npassword=old\nsocket={tmp_path}/none\n[client]\ncompress\n"
        f"!includedir {tmp_path}/included\n[mysqld]\nuser=mysql\n"
    )
    assert count_kinds(re.sub(r"miner:.*@", "", server.address)) == 4


def test_an_option_file_may_include_itself(tmp_path):
    path = tmp_path / "my.cnf"
    path.write_text(f"!include {path}\n[Client]\n; user=a\nloose-ssl-ca = a\\sb\\c # comment\n")
    assert dict(read_option_file(path)) == {"ssl_ca": "a b\\c"}


def test_hosts_and_tls_modes_are_parsed(tmp_path, monkeypatch):
    import_driver("pymysql")
    monkeypatch.setenv("HOME", str(tmp_path))
    url = open_server("mysql://me@[::1]:1,127.0.0.1:2/shop?ssl-mode=VERIFY_CA&ssl-ca=a+b.pem").url
    first, second = build_connection_arguments(url)
    assert [(first["host"], first["port"]), (second["host"], second["port"])] == [("::1", 1), ("127.0.0.1", 2)]
    assert first["ssl"] == {"ca": "a+b.pem", "verify_mode": True, "check_hostname": False}


@pytest.mark.parametrize("server", ["sqlite", "duckdb"], indirect=True)
def test_file_urls(server, monkeypatch):
    directory, _, name = server.address.rpartition("/")
    monkeypatch.chdir(directory)
    assert count_kinds(f"{server.kind}:///{name}") == count_kinds(f"{server.kind}:///{server.address}") == 4
