"""The estimators' examples run on the public data."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
TREEBANK = [f"ud_english_ewt/en_ewt-ud-{split}.conllu.gz" for split in ("dev", "test")]


@pytest.mark.parametrize(
    ("script", "paths", "figure", "low", "high"),
    [
        ("classify_series", ["JapaneseVowels"], r"accuracy +([\d.]+)", 0.8, 1),
        ("regress_series", ["Covid3Month"], r"LSTMRegressor: RMSE ([\d.]+)", 0, 0.06),
        ("remaining_life", ["cmapss"], r"test engines: RMSE ([\d.]+)", 0, 25),
        ("classify_sentences", ["sentence_polarity"], r"accuracy ([\d.]+)", 0.5, 1),
        ("tag_words", TREEBANK, r"LSTMTagger: accuracy ([\d.]+)", 0.4, 1),
    ],
)
def test_the_quick_mode_learns(script, paths, figure, low, high, monkeypatch, capsys):
    if "LSTMFAST_DATA" not in os.environ:
        pytest.skip("LSTMFAST_DATA does not name the folder that holds data/")
    paths = [str(Path(os.environ["LSTMFAST_DATA"], "data", path)) for path in paths]
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script, *paths, "--quick"])
    runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    assert low < float(re.search(figure, capsys.readouterr().out)[1]) <= high
