"""The examples on a recording, with the published models and WAV files of many kinds."""

import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx_models import runtime_session
from scipy.signal import get_window, resample_poly

MODELS = Path(os.environ.get("LSTMFAST_DATA", ""), "models")
if not (MODELS / "audio").exists():
    pytest.skip("LSTMFAST_DATA is not set", allow_module_level=True)
soundfile = pytest.importorskip("soundfile")
pytestmark = pytest.mark.peer

EXAMPLES = Path(__file__).parents[2] / "examples"
SILERO, GTCRN = MODELS / "silero_vad/silero_vad.onnx", MODELS / "gtcrn/gtcrn.onnx"
SPEECH = soundfile.read(MODELS / "audio/speech.wav", 8 * 16000, dtype="float32")[0]
NOISY = soundfile.read(MODELS / "audio/noisy.wav", 2 * 16000, dtype="float32")[0]


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    def run(name, model, samples, rate=16000, encoding="FLOAT", *more):
        soundfile.write(tmp_path / "in.wav", samples, rate, encoding)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr("sys.argv", [*map(str, [name, model, tmp_path / "in.wav", *more])])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("rate", "encoding", "gains"),
    [
        (16000, "PCM_16", [1]),
        (44100, "PCM_24", [0, 1]),
        (8000, "ULAW", [1, -1]),
        (16000, "FLOAT", [32768]),
    ],
)
def test_speech_is_found_in_any_kind_of_file(example, rate, encoding, gains):
    samples = resample_poly(SPEECH, rate, 16000)[:, None].clip(-1, 1) * gains
    printed = example("speech_segments", SILERO, samples, rate, encoding)
    found = np.float32(re.findall(r"([\d.]+) s to +([\d.]+) s", printed))
    np.testing.assert_allclose(found, [[0.03, 2.02], [2.69, 4.67], [4.99, 6.85]], atol=0.15)


def test_silence_has_no_speech_and_an_empty_file_is_refused(example):
    assert example("speech_segments", SILERO, np.zeros(10)) == "0.0 s of speech in 0.0 s\n"
    with pytest.raises(SystemExit, match="must have samples"):
        example("speech_segments", SILERO, np.zeros(0))


def suppressed_by_onnx_runtime(samples):
    session, window = runtime_session(str(GTCRN)), np.sqrt(get_window("hann", 512))
    caches = {x.name: np.zeros(x.shape, "f") for x in session.get_inputs()[1:]}
    padded = np.pad(samples, (256, 512))
    clean = np.zeros(len(padded))
    for start in range(0, len(samples) + 256, 256):
        spectrum = np.fft.rfft(padded[start : start + 512] * window).astype(np.complex64)
        y, *after = session.run(None, {"mix": spectrum.view("f").reshape(1, 257, 1, 2), **caches})
        caches = dict(zip(caches, after, strict=True))
        clean[start : start + 512] += np.fft.irfft(y.ravel().view(np.complex64)) * window
    return clean[256 : 256 + len(samples)]


@pytest.mark.parametrize(("rate", "channels", "decibels"), [(16000, 1, 50), (48000, 2, 20)])
def test_noise_is_suppressed_as_by_onnx_runtime(example, tmp_path, rate, channels, decibels):
    noisy = resample_poly(NOISY, rate, 16000)[:, None].repeat(channels, 1)
    example("suppress_noise", GTCRN, noisy, rate, "FLOAT", tmp_path / "out.wav")
    clean, found_rate = soundfile.read(tmp_path / "out.wav", always_2d=True)
    assert (clean.shape, found_rate) == (noisy.shape, rate)
    expected = resample_poly(suppressed_by_onnx_runtime(NOISY), rate, 16000)[:, None]
    assert np.std(clean - expected) < np.std(expected) * 10 ** (-decibels / 20)


def test_the_recording_is_not_written_over(example, tmp_path):
    with pytest.raises(SystemExit, match="the recording itself"):
        example("suppress_noise", GTCRN, NOISY, 16000, "FLOAT", tmp_path / "in.wav")


def test_the_result_is_not_named_as_another_format(example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        example("suppress_noise", GTCRN, NOISY, 16000, "FLOAT", tmp_path / "out.mp3")
    assert "is a WAV file" in capsys.readouterr().err and not (tmp_path / "out.mp3").exists()
