"""Starts `dmql ui` as a process, and calls it over HTTP."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from dmql.ui.server import STATIC_DIRECTORY

ROOT = Path(__file__).parents[2]
ENDLESS_QUERY = "select count(*) from range(1e15::bigint) where hash(range) = 0"


def require_available(is_available, name):
    if not is_available:
        (pytest.fail if os.environ.get("DMQL_ALL_SOURCES") else pytest.skip)(f"{name} is not available")


class UiServer:
    def __init__(self, directory, *arguments):
        require_available((STATIC_DIRECTORY / "index.html").exists(), "the built page")
        self.directory = directory
        environment = os.environ | {"XDG_STATE_HOME": str(directory.parent / "state"), "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "dmql", "ui", "--no-browser", *arguments]
        self.process = subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True)
        self.url, port, self.token = re.search(
            r"(http://127.0.0.1:(\d+)/#token=(\S+))", self.process.stdout.readline()
        ).groups()
        self.port = int(port)

    def send_request(self, method, path, body=None, **headers):
        """Return the response with its body. A header that is None is omitted."""
        headers = {"authorization": f"Bearer {self.token}"} | headers
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(
                method, path, body, {name: value for name, value in headers.items() if value is not None}
            )
            response = connection.getresponse()
            return response, response.read()

    def call_endpoint(self, endpoint, expected_status=200, **parameters):
        response, body = self.send_request("POST", f"/api/{endpoint}", json.dumps(parameters))
        assert response.status == expected_status, body
        return json.loads(body) if response.headers["content-type"] == "application/json" else body

    def run_cell(self, text, cell="cell", preceding=(), **parameters):
        return self.call_endpoint("run_cell", cell=cell, text=text, preceding=preceding, **parameters)

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.communicate(timeout=60)
        finally:
            self.process.kill()
        return self.process.returncode
