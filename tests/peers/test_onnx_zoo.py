"""Published files run whole, against ONNX Runtime. models/zoo.json says how each is called."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.io.wavfile
import scipy.signal
from onnx_models import runtime_session
from support import assert_close, generator

import lstmfast as lf
from lstmfast.onnx import InferenceSession

MODELS = Path(os.environ.get("LSTMFAST_DATA", ""), "models")
if not (MODELS / "zoo.json").exists():
    pytest.skip("LSTMFAST_DATA is not set", allow_module_level=True)
pytestmark = pytest.mark.peer

ZOO = json.loads((MODELS / "zoo.json").read_text())
CALLS, CLIP_FRAMES = 100, (1, 7, 30)


@functools.cache
def sound(name):
    rate, samples = scipy.io.wavfile.read(MODELS / "audio" / f"{name}.wav")
    assert rate == 16000 and samples.dtype == np.int16
    return samples.astype("f") / 32768


def frames(name, size, hop):
    return np.lib.stride_tricks.sliding_window_view(sound(name), size)[::hop][:CALLS]


def spectra(size, hop):
    return np.fft.rfft(frames("noisy", size, hop) * scipy.signal.get_window("hann", size) ** 0.5)


# Each call's input, for the models that take sound or its plain spectrum.
FROM_SOUND = {
    "silero": lambda: frames("speech", 576, 512),
    "silero_unrolled": lambda: frames("speech", 576, 512),
    "dtln_1": lambda: np.abs(np.fft.rfft(frames("noisy", 512, 128))),
    "dtln_2": lambda: frames("noisy", 512, 128),
    "gtcrn": lambda: spectra(512, 256).astype(np.complex64).view("f"),
    "g2p_decoder": lambda: generator().integers(74, size=CALLS),
}


def calls_of(name):
    """The inputs that are not state, for each call."""
    entry, rng = ZOO[name], generator(name)
    shapes = {k: s for k, s in entry["inputs"].items() if k not in entry.get("state", {}).values()}
    if "state" in entry:
        ((key, shape),) = shapes.items()
        xs = FROM_SOUND[name]() if name in FROM_SOUND else rng.normal(size=(CALLS, *shape))
        xs = xs.astype("f") if xs.dtype.kind == "f" else xs
        return [{key: x} for x in xs.reshape(CALLS, *shape)]
    if name == "pyannote":
        return [{"input_values": sound("speech")[None, None, 8000:end]} for end in (10000, 21001)]
    if name == "nsnet2":
        powers = np.log10(np.abs(spectra(320, 160)) ** 2 + 1e-12).astype("f")
        return [{"input": powers[None, -count:]} for count in CLIP_FRAMES]
    return [
        {
            key: rng.normal(size=[count if n in (160, 1000) else n for n in shape]).astype("f")
            for key, shape in shapes.items()
        }
        for count in CLIP_FRAMES
    ]


def run_all(session, name):
    """Each call's outputs by name, with the state fed back."""
    entry, names = ZOO[name], [output.name for output in session.get_outputs()]
    pairs = entry.get("state", {})
    rest = {key: np.zeros(entry["inputs"][key], "f") for key in pairs.values()}
    rest |= {key: np.array(value) for key, value in entry.get("constants", {}).items()}
    for feeds in calls_of(name):
        outputs = dict(zip(names, session.run(None, feeds | rest), strict=True))
        rest |= {before: outputs[after] for after, before in pairs.items()}
        yield outputs


@functools.cache
def expected_of(name):
    return list(run_all(runtime_session(MODELS / ZOO[name]["file"]), name))


def assert_calls_match(found, name):
    """Calls of one shape are compared as a whole, so a quiet frame is held to the loud ones."""
    expected = [{key: own[key] for key in found[0]} for own in expected_of(name)]
    if "state" in ZOO[name]:
        found, expected = (
            {key: np.stack([own[key] for own in calls]) for key in found[0]}
            for calls in (found, expected)
        )
    assert_close(found, expected, 1e-4, name)


@pytest.mark.parametrize("name", ZOO)
def test_a_graph_gives_onnx_runtimes_outputs(name, each_isa, backend):
    entry = ZOO[name]
    options = {"state": entry.get("state", {}), "constants": entry.get("constants")}
    graph = lf.from_onnx(MODELS / entry["file"], backend=backend, **options)
    step = graph.stream().step if graph.states else lambda x: graph(x)[0]
    outputs = map(step, calls_of(name))
    named = [y if isinstance(y, dict) else dict.fromkeys(graph.outputs, y) for y in outputs]
    assert_calls_match(named, name)


@pytest.mark.parametrize(
    "name", [name for name in ZOO if name.startswith(("nsnet2", "deepfilter"))]
)
def test_a_graph_for_clips_streams_to_the_clips_outputs(name):
    time = {key: shape.index(1000) for key, shape in ZOO[name]["inputs"].items()}
    stream, clip = lf.from_onnx(MODELS / ZOO[name]["file"], time=time).stream(), calls_of(name)[-1]
    found = []
    for steps in np.split(np.arange(CLIP_FRAMES[-1]), [1, 2, 3, 10, 11]):
        y = stream.run({key: x.take(steps, time[key]) for key, x in clip.items()})
        found.append(y if isinstance(y, dict) else dict.fromkeys(stream.model.outputs, y))
    for key, expected in expected_of(name)[-1].items():
        axis = expected.shape.index(CLIP_FRAMES[-1])
        assert_close(np.concatenate([y[key] for y in found], axis), expected, 1e-4, key)


@pytest.mark.parametrize(
    ("name", "time", "cause"),
    [("pyannote", {"input_values": 2}, "pools"), ("resemblyzer", {"mels": 1}, "final state")],
)
def test_a_graph_that_needs_the_whole_clip_is_refused(name, time, cause):
    with pytest.raises(ValueError, match=f"node '.+' .*{cause}"):
        lf.from_onnx(MODELS / ZOO[name]["file"], time=time)


@pytest.mark.parametrize("name", ZOO)
def test_a_session_gives_onnx_runtimes_outputs_and_states(name):
    assert_calls_match(list(run_all(InferenceSession(MODELS / ZOO[name]["file"]), name)), name)


@pytest.mark.parametrize("name", ZOO)
def test_an_exported_graph_gives_its_sources_outputs_in_onnx_runtime(name):
    graph = lf.from_onnx(MODELS / ZOO[name]["file"], state=ZOO[name].get("state", {}))
    assert_calls_match(list(run_all(runtime_session(lf.to_onnx(graph)), name)), name)


@pytest.mark.parametrize("name", ["silero", "gtcrn"])
def test_a_model_is_fine_tuned_saved_exported_and_run_by_onnx_runtime(name, tmp_path):
    entry = ZOO[name]
    graph = lf.from_onnx(
        MODELS / entry["file"], state=entry["state"], constants=entry.get("constants")
    )
    calls, (key,) = calls_of(name)[20:52], graph.inputs
    # Four clips of eight calls. The detector is to hear no speech, and the filter to pass it all.
    x = np.concatenate([call[key] for call in calls])
    x = x.reshape(4, 8, *x.shape[1:])
    y, loss = (np.zeros((4, 8, 1)), "binary_cross_entropy") if name == "silero" else (x, "mse")
    before = lf.evaluate(graph, x, y, loss=loss)
    weights = graph.parameters()
    lf.fit(graph, x, y, loss=loss, epochs=6, progress=False, seed=0)
    # Silero's Fourier basis, and GTCRN's two banks of ERB filters.
    tables = [own for own, w in weights.items() if "basis" in own or (w == 0).mean() > 0.9]
    assert tables
    assert all(np.array_equal(weights[own], graph.parameters()[own]) for own in tables)
    assert lf.evaluate(graph, x, y, loss=loss) < 0.7 * before

    lf.save(graph, tmp_path / "tuned.safetensors")
    lf.to_onnx(lf.load(tmp_path / "tuned.safetensors"), tmp_path / "tuned.onnx")
    session, stream = runtime_session(str(tmp_path / "tuned.onnx")), graph.stream()
    state = {key: np.zeros(entry["inputs"][key], "f") for key in entry["state"].values()}
    for call in calls:
        y, *after = session.run([*graph.outputs, *entry["state"]], call | state)
        state = dict(zip(state, after, strict=True))
        # ONNX Runtime's sigmoid is off by up to 1e-7, however small the probability.
        allowed = 1e-4 * np.abs(y).max() + 1e-7
        np.testing.assert_allclose(stream.step(call[key]), y, rtol=0, atol=allowed, strict=True)
