"""Published models after `quantize`, on whole recordings. `pytest -s` prints the figures."""

import functools

import numpy as np
import pytest
import scipy.signal
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_close, assert_same
from test_onnx_zoo import MODELS, ZOO, calls_of, sound

import lstmfast as lf

pytestmark = pytest.mark.peer
FRAME_MODELS = [name for name in ZOO if "state" in ZOO[name]]


@functools.cache
def model(name, precision=None):
    if precision:
        return lf.quantize(model(name), precision)
    entry = ZOO[name]
    options = {"state": entry.get("state", {}), "constants": entry.get("constants")}
    return lf.from_onnx(MODELS / entry["file"], **options)


def run(name, precision, frames):
    graph = model(name, precision)
    (key,) = graph.inputs
    return graph.stream().run(frames.astype("f").reshape(-1, *ZOO[name]["inputs"][key]))


def overlapped(frames, hop):
    total = np.zeros(len(frames) * hop + frames.shape[1])
    for index, frame in enumerate(frames):
        total[index * hop :][: len(frame)] += frame
    return total


def dtln(precision):
    spectra = np.fft.rfft(sliding_window_view(sound("noisy"), 512)[::128])
    masks = run("dtln_1", precision, np.abs(spectra)).reshape(spectra.shape)
    return overlapped(run("dtln_2", precision, np.fft.irfft(spectra * masks)).reshape(-1, 512), 128)


def gtcrn(precision):
    window = scipy.signal.get_window("hann", 512) ** 0.5
    spectra = np.fft.rfft(sliding_window_view(sound("noisy"), 512)[::256] * window)
    clean = run("gtcrn", precision, spectra.astype(np.complex64).view("f")).reshape(-1, 514)
    return overlapped(np.fft.irfft(clean.view(np.complex64)) * window, 256)


@pytest.mark.parametrize(("precision", "limit"), [("int16", 0.005), ("int8", 0.08)])
@pytest.mark.parametrize("recording", ["speech", "noisy"])
@pytest.mark.parametrize("name", ["silero", "silero_unrolled"])
def test_sileros_probability_hardly_moves(name, recording, precision, limit):
    frames = sliding_window_view(np.pad(sound(recording), (64, 0)), 576)[::512]
    moved = np.abs(run(name, precision, frames) - run(name, None, frames)).max()
    print(f"{name}, {recording}, {precision}: {moved:.4f}")
    assert moved < limit
    precisions = model(name, precision).precisions
    assert precision in precisions.values()
    assert {own for key, own in precisions.items() if "stft" in key} == {"int16"}


@pytest.mark.parametrize(("precision", "decibels"), [("int16", 50), ("int8", 25)])
@pytest.mark.parametrize("suppress", [dtln, gtcrn])
def test_a_suppressors_sound_stays_close(suppress, precision, decibels):
    exact = suppress(None)
    error = np.linalg.norm(suppress(precision) - exact) / np.linalg.norm(exact)
    print(f"{suppress.__name__}, {precision}: {error:.1e}")
    assert error < 10 ** (-decibels / 20)


@pytest.mark.parametrize("name", ["silero", "dtln_1", "deepfilternet_erb"])
def test_a_quantized_file_shrinks_and_comes_back_exactly(name, tmp_path):
    small, x = model(name, "int8"), calls_of(name)[1]
    lf.save(model(name), tmp_path / "float")
    lf.save(small, tmp_path / "small")
    assert (tmp_path / "small").stat().st_size < 0.4 * (tmp_path / "float").stat().st_size
    again = lf.load(tmp_path / "small")
    assert (again.quantized, again.precisions) == ("int8", small.precisions)
    assert_same(again(x), small(x))


@pytest.mark.parametrize("precision", [None, "int16"])
@pytest.mark.parametrize("name", FRAME_MODELS)
def test_streams_that_step_together_get_their_own_answers(name, precision):
    graph = model(name, precision)
    X = np.stack([x for call in calls_of(name) for x in call.values()])
    streams = [graph.stream() for _ in range(50)]
    found = [lf.step_many(streams, X[step : step + 50]) for step in range(8)]
    alone = graph.stream().run(X[37:45])
    if isinstance(alone, dict):
        assert_close({key: np.stack([y[key][37] for y in found]) for key in alone}, alone, 1e-5)
    else:
        assert_close(np.stack(found)[:, 37], alone, 1e-5)
