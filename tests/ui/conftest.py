import pytest

from tests.ui.server import UiServer


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ui") / "start"
    directory.mkdir()
    server = UiServer(directory, "--demo")
    yield server
    assert server.stop() == 0
