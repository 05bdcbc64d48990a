import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import dmql

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Otherwise what a test runs would depend on the state of the kernel cache.
os.environ["DMQL_WAIT_FOR_COMPILER"] = "1"
# A run in the background inherits an ignored SIGINT, and the tests of Ctrl-C would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--rewrite", action="store_true", help="rewrite the expected output of tests/scripts")


@pytest.hookimpl(tryfirst=True)  # pytest-xdist and `-m` read the markers in this same hook.
def pytest_collection_modifyitems(items):
    """Run all tests of a database server on one xdist worker, so that the server starts once."""
    for item in items:
        server_kind = item.callspec.params.get("server") if hasattr(item, "callspec") else None
        if server_kind in ("postgres", "pgbouncer", "mysql", "spark"):
            item.add_marker(pytest.mark.xdist_group(server_kind))
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def db():
    with dmql.connect() as connection:
        yield connection


@pytest.fixture
def demo():
    with dmql.connect("demo") as connection:
        yield connection


@pytest.fixture(scope="session")
def real_data():
    """The directory of public data files, which are not part of the project."""
    directory = os.environ.get("DMQL_REAL_DATA")
    if not directory:
        pytest.skip("DMQL_REAL_DATA is not set")
    return Path(directory).resolve()
