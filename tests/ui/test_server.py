"""Checks that the server's process stops cleanly."""

import json
from concurrent.futures import ThreadPoolExecutor
from time import sleep

import pytest

import dmql
from tests.ui.server import ENDLESS_QUERY, UiServer


@pytest.mark.slow
def test_ctrl_c_cancels_running_and_waiting_statements_and_closes_the_workspace(tmp_path):
    server = UiServer(tmp_path, "--workspace", "shop.duckdb")
    server.run_cell("create table t as select 7 as n")
    with ThreadPoolExecutor() as executor:
        bodies = (json.dumps({"cell": cell, "text": ENDLESS_QUERY, "preceding": []}) for cell in "ab")
        for body in bodies:
            executor.submit(server.send_request, "POST", "/api/run_cell", body)
        while not server.call_endpoint("get_notebook")["running_cell"]:
            sleep(0.05)
        assert server.stop() == 0
    assert not (tmp_path / "shop.duckdb.wal").exists()
    with dmql.connect(workspace=tmp_path / "shop.duckdb") as connection:
        assert connection.execute("from t").to_arrow()["n"].to_pylist() == [7]
