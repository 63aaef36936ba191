import re
import runpy
from pathlib import Path

import pytest

DEMO = str(Path(__file__).parents[1] / "examples" / "demo.py")


@pytest.fixture
def demo(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", [DEMO, "--seconds", "0.2", *map(str, arguments)])
        runpy.run_path(DEMO, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_demo_learns_a_text_and_writes_with_its_characters(demo, tmp_path):
    (tmp_path / "text").write_text("naïve 猫 🐈\n" * 250, encoding="utf-8-sig", newline="\r\n")
    report, sample = demo(tmp_path / "text").split(" nats a character:\n\n")
    assert "2,500 characters of 9 kinds" in report
    losses = re.findall(r" (\d\.\d{3}) ", report)
    assert float(losses[-1]) < float(losses[0])
    assert len(sample) == 501 and set(sample) <= set("naïve 猫 🐈\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"short", "at least 2,000 characters, got 5"),
        (b"caf\xe9 " * 999, "UTF-8"),
        (None, "cannot"),
    ],
)
def test_the_demo_says_what_is_wrong_with_a_file(demo, tmp_path, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        demo(tmp_path / "text")
