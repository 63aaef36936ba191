"""The examples that need public data, in their quick mode on small files of the same formats."""

import json
import re
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile

image = pytest.importorskip("matplotlib.image")
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        options = ["--quick", "--output", tmp_path, *arguments]
        monkeypatch.setattr("sys.argv", [name, *map(str, options)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert image.imread(tmp_path / f"{name}.png").std() > 0
        return capsys.readouterr().out

    return run


def test_shakespeare_scores_a_text_and_writes_with_its_characters(example, tmp_path):
    (tmp_path / "text").write_text("To be, or not.\n" * 150)
    report, sample = example("shakespeare", tmp_path / "text").split("\n\n", 1)
    score, *changes = report.splitlines()
    assert re.fullmatch(r"validation loss \d\.\d+ nats a character, perplexity [\d.]+", score)
    assert [abs(float(line.split()[-1])) < 0.01 for line in changes] == [True, True]
    assert len(sample) == 501 and set(sample) <= set("To be, or not.\n")


def test_chorales_scores_each_split_and_continues_a_piece(example, tmp_path):
    chorale = [[60, 64, 67], [], [21, 108], [62, 65]] * 3
    splits = dict.fromkeys(["train", "valid", "test"], (chorale, chorale[:7]))
    (tmp_path / "data").write_text(json.dumps(splits))
    valid, test = re.findall(r"NLL: ([\d.]+)", example("chorales", tmp_path / "data", "--test"))
    piece = json.loads((tmp_path / "chorale.json").read_text())
    assert valid == test and len(piece) == 12 and piece[:4] == chorale[:4]


def test_spoken_digits_reads_a_folder_and_its_archive_alike(example, tmp_path):
    (folder := tmp_path / "recordings").mkdir()
    for digit, take in np.ndindex(3, 9):
        tone = 3000 * np.sin(np.arange(1500 + 50 * take) * (digit + 1) / 4)
        wavfile.write(folder / f"{digit}_tone_{take}.wav", 8000, tone.astype(np.int16))
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(folder, "recordings")
    report = example("spoken_digits", folder, "--test")
    assert re.search(r"test digit error, beam: [\d.]+% \(\d+ of 75\)", report)
    assert report == example("spoken_digits", tmp_path / "all.tar.gz", "--test")
