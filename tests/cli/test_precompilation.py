import pytest

from dmql.cli import precompilation
from dmql.cli.precompilation import precompile_kernels


@pytest.fixture
def processes(tmp_path, monkeypatch):
    started, start_process = [], precompilation.start_background_process

    def record_process(*arguments):
        started.append(start_process(*arguments))
        return started[-1]

    monkeypatch.setattr(precompilation, "start_background_process", record_process)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("DMQL_WAIT_FOR_COMPILER")
    return started


def test_the_process_ends_with_the_session(processes, tmp_path):
    with precompile_kernels():
        assert processes[0].poll() is None
    assert processes[0].poll() is not None
    assert list(tmp_path.glob("dmql/*")) == []


def test_no_process_starts_if_the_environment_forbids_it(processes, monkeypatch):
    monkeypatch.setenv("DMQL_WAIT_FOR_COMPILER", "1")
    with precompile_kernels():
        assert processes == []


@pytest.mark.slow
def test_only_the_first_complete_session_compiles(processes):
    with precompile_kernels():
        assert processes[0].wait(timeout=1200) == 0
    with precompile_kernels():
        assert len(processes) == 1
