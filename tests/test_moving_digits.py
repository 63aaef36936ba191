import re
import runpy
from pathlib import Path

import numpy as np

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "moving_digits.py")


def test_the_quick_mode_scores_every_model_and_draws(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("sys.argv", [EXAMPLE, "--quick", "--output", str(tmp_path)])
    runpy.run_path(EXAMPLE, run_name="__main__")
    report = capsys.readouterr().out
    assert len(re.findall(r": error \d+\.\d", report)) == 4
    assert re.search(r"motions named: [\d.]+%\ncaptions right: [\d.]+%", report)
    assert (tmp_path / "moving_digits.png").stat().st_size


def test_clips_move_as_their_captions_say_and_splits_share_no_image():
    example = runpy.run_path(EXAMPLE)
    splits = example["read_digits"](None)
    assert len(np.unique(np.vstack(splits), axis=0)) == sum(map(len, splits)) == 1797
    clips = example["make_clips"](splits[0], 50, np.random.default_rng(0))
    for frames, caption in zip(clips.frames, example["WORDS"][clips.captions], strict=True):
        shift = np.array(example["MOTIONS"][caption[2]])
        assert any((np.roll(frames[:-1], n * shift, (1, 2)) == frames[1:]).all() for n in (1, 2))
