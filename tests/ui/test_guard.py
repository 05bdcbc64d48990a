"""Checks each guard of the server: the address, Host, Origin, the token, the headers and the directory."""

import json
import re
from pathlib import Path

import pytest

from dmql.cli.main import main
from dmql.ui.endpoints import Endpoints

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ui_guard")]
API_PATHS = [f"/api/{name}" for name in (*vars(Endpoints), "upload_file", "unknown") if not name.startswith("_")]


def test_the_server_listens_only_on_the_loopback_address(server):
    rows = [
        line.split()
        for name in ("tcp", "tcp6")
        if (table := Path("/proc/net", name)).exists()
        for line in table.read_text().splitlines()
    ]
    listening = [row[1] for row in rows if row[1].endswith(f":{server.port:04X}") and row[3] == "0A"]
    assert listening == [f"0100007F:{server.port:04X}"]


@pytest.mark.parametrize("authorization", [None, "", "Bearer ", "Bearer wrong", "Bearer é"])
def test_every_route_needs_the_token(server, authorization):
    requests = [(method, path) for path in API_PATHS for method in ("GET", "POST", "OPTIONS")]
    requests += [("POST", "/"), ("GET", "/assets/../../app.py"), ("GET", f"/api/get_catalog?token={server.token}")]
    statuses = {server.send_request(*request, authorization=authorization)[0].status for request in requests}
    assert statuses == {401}


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "site.test"},
        {"host": "127.0.0.1"},
        {"origin": "http://site.test"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
    ],
)
def test_another_host_or_origin_is_refused_even_with_the_token(server, headers):
    assert server.send_request("GET", "/", **headers)[0].status == 403
    assert {server.send_request("POST", path, **headers)[0].status for path in API_PATHS} == {403}


def test_static_files_need_no_token_and_do_not_reveal_it(server):
    response, page = server.send_request("GET", "/", authorization=None)
    assert response.status == 200 and server.token.encode() not in page
    for path in re.findall(r'"(/assets/[^"]+)"', page.decode()):
        assert server.send_request("GET", path, authorization=None)[0].status == 200


def test_each_page_has_a_strict_policy_with_a_new_nonce(server):
    nonces = set()
    for _ in range(2):
        response, page = server.send_request("GET", "/")
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'; script-src 'self';" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe-eval" not in policy and "access-control-allow-origin" not in response.headers
        nonces.add(nonce := re.search(r"'nonce-([^']+)'", policy)[1])
        assert f'nonce="{nonce}"'.encode() in page
    assert len(nonces) == 2


def test_open_and_save_stay_in_the_starting_directory(server):
    outside = server.directory.parent / "outside.dmql"
    outside.write_text("select 'private';\n")
    (server.directory / "link.dmql").symlink_to(outside)
    (server.directory / "parent").symlink_to(server.directory.parent)
    revision = server.call_endpoint("get_notebook")["notebook"]["revision"]
    for path in ("../outside.dmql", str(outside), "link.dmql", "parent/outside.dmql", "a\0.dmql"):
        assert "is outside" in server.call_endpoint("open_notebook", 400, path=path)["message"]
        assert (
            "is outside"
            in server.call_endpoint("save_notebook", 400, path=path, revision=revision, overwrite=True)["message"]
        )
    assert "not a script" in server.call_endpoint("save_notebook", 400, path=".bashrc", revision=revision)["message"]
    assert outside.read_text() == "select 'private';\n"


def test_an_upload_stays_in_the_directory_and_replaces_no_file(server):
    def upload_file(name, content):
        response, body = server.send_request("POST", f"/api/upload_file?name={name}", content)
        return response.status, json.loads(body).get("name")

    assert {upload_file(name, b"x") for name in ("..%2Fup.csv", "%2Ftmp%2Fup.csv", ".profile", "", "a%00")} == {
        (400, None)
    }
    names = [upload_file("rows.csv", content)[1] for content in (b"a\n1\n", b"a\n2\n", b"a\n1\n")]
    assert names == ["rows.csv", "rows_2.csv", "rows.csv"]
    assert (server.directory / "rows.csv").read_bytes() == b"a\n1\n"


def test_opening_a_script_runs_nothing(server):
    (server.directory / "write.dmql").write_text("export sales to 'written.csv';\n")
    assert server.call_endpoint("open_notebook", path="write.dmql")["cells"][0]["text"].startswith("export")
    assert server.call_endpoint("check_syntax", text="export sales to 'written.csv'") is None
    assert server.call_endpoint("get_notebook")["runs"] == {} and not (server.directory / "written.csv").exists()


def test_a_malformed_request_gets_a_message(server):
    assert "cell" in server.call_endpoint("run_cell", 400, cell=1)["message"]
    assert server.send_request("POST", "/api/run_cell", b"{")[0].status == 400


def test_an_installation_without_the_page_says_what_to_do(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("dmql.ui.server.STATIC_DIRECTORY", tmp_path)
    assert main(["ui", "--no-browser"]) == 1
    assert "install Node.js" in capsys.readouterr().err


def test_a_port_in_use_is_reported(server, capsys):
    assert main(["ui", "--no-browser", "--port", str(server.port)]) == 1
    assert "choose another `--port`" in capsys.readouterr().err
