"""Golden tests: each script in tests/scripts prints its .out file, which `pytest --rewrite` regenerates."""

from pathlib import Path

import pytest

import dmql

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.dmql"))
EXAMPLES = sorted(Path(__file__).parent.with_name("examples").glob("*.dmql"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_script(script, db, request, tmp_path, monkeypatch):
    """Paragraphs run one by one, so that a script continues after an error."""
    monkeypatch.chdir(tmp_path)
    transcript = []
    for paragraph in script.read_text(encoding="utf-8").strip().split("\n\n"):
        try:
            output = repr(db.execute(paragraph))
        except dmql.Error as error:
            output = f"error: {error}"
        transcript.append("".join(f"> {line}\n" for line in paragraph.splitlines()) + output)
    actual, expected = "\n\n".join(transcript) + "\n", script.with_suffix(".out")
    if request.config.getoption("--rewrite"):
        expected.write_text(actual, encoding="utf-8")
    assert actual == expected.read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_example(script, db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert any(len(result) for result in db.run(script))
