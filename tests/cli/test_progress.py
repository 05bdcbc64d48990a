import io
import time

from dmql.cli import console
from dmql.common.thread_pool import ThreadPool


class FakeTty(io.StringIO):
    def isatty(self):
        return True


def test_the_innermost_activity_is_reported_until_it_ends():
    pool = ThreadPool(1)
    with pool.track_progress("searching", total=8) as counter:
        counter[0] += 2
        with pool.track_progress("listing", unit="rules") as listed:
            listed[0] = 1500
            assert str(pool.progress) == "listing: 1,500 rules"
        assert str(pool.progress) == "searching: 25%"
    assert pool.progress is None


def test_the_progress_line_is_drawn_only_on_a_tty_and_then_cleared(monkeypatch):
    monkeypatch.setattr(console, "_INITIAL_DELAY_SECONDS", 0)
    terminal, file = FakeTty(), io.StringIO()
    with (
        console.ProgressLine(file).track_progress(lambda: "searching: 25%"),
        console.ProgressLine(terminal).track_progress(lambda: "searching: 25%"),
    ):
        deadline = time.monotonic() + 30
        while not terminal.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert terminal.getvalue().startswith("\rsearching: 25%, ")
    assert terminal.getvalue().split("\r")[-2].isspace()
    assert file.getvalue() == ""
