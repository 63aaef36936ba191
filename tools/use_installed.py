"""Checks an installed lstmfast. Run it with `python -I`.

The first argument says how it was installed: "wheel" (OpenMP bundled), "source" or "serial" (no
OpenMP). It needs nothing but lstmfast's own dependencies. With "extras" as a second argument, it
needs the extras onnx and forecast, and also runs an ONNX model and forecasts.
"""

import importlib.metadata
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

import lstmfast as lf

CHECKOUT = Path(__file__).resolve().parents[1]
INSTALLED = Path(lf.__file__).resolve().parent
RUNTIME_FOLDERS = [INSTALLED.with_name("lstmfast.libs"), INSTALLED / ".dylibs"]


def check_files(bundled: bool) -> None:
    """Every module, stub, extension and file of weights is there, and nothing else is."""
    assert INSTALLED.is_relative_to(Path(sys.prefix).resolve()), INSTALLED
    distribution = importlib.metadata.distribution("lstmfast")
    assert distribution.version == lf.__version__
    sources = CHECKOUT / "lstmfast"
    expected = {sources / "py.typed", *sources.rglob("*.py"), *sources.rglob("*.pyi")}
    expected |= set(sources.rglob("*.safetensors"))
    expected |= {sources / f"{path.stem}.so" for path in CHECKOUT.glob("pyx/lstmfast/*.pyx")}
    found, runtimes, licenses = set(), [], []
    for path in distribution.files or []:
        if path.parts[0].endswith(".dist-info"):
            licenses += [path.read_text("utf-8")] if "licenses" in path.parts else []
        elif INSTALLED.parent / path.parent in RUNTIME_FOLDERS:
            runtimes.append(path.name)
        elif path.suffix != ".pyc":
            found.add(CHECKOUT / path.with_name(path.name.partition(".")[0] + path.suffix))
    assert found == expected, f"missing: {expected - found}; stray: {found - expected}"
    assert len(runtimes) == bundled, runtimes
    assert any("MIT License" in text for text in licenses)
    if bundled:
        titles = ("GCC RUNTIME LIBRARY EXCEPTION", "Apache License v2.0 with LLVM Exceptions")
        assert any(title in text for title in titles for text in licenses)


def check_runtime(bundled: bool) -> None:
    (runtime,) = [pool for pool in threadpool_info() if pool["user_api"] == "openmp"]
    assert (Path(runtime["filepath"]).resolve().parent in RUNTIME_FOLDERS) == bundled, runtime


def check_that_threads_share_the_work() -> None:
    """A busy machine is left without a team for a while, so this may take some calls."""
    lf.set_num_threads(2)
    model, x = lf.LSTM(64, 256, backend="packed"), np.ones((64, 200, 64), np.float32)
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        everyone, caller = time.process_time(), time.thread_time()
        model(x)
        everyone, caller = time.process_time() - everyone, time.thread_time() - caller
        if 0.3 < caller / everyone < 0.7:
            return
    raise AssertionError("the calling thread did all the work")


def check_against_the_reference() -> None:
    """The tests' other modules need pytest, which a bare environment lacks."""
    sys.path.append(str(CHECKOUT / "tests"))
    import reference

    x, lengths = np.random.default_rng(0).normal(size=(3, 6, 5)), np.array([6, 2, 4])

    def output_and_gradient(model: lf.LSTM) -> np.ndarray:
        y, _, backward = model.forward(x, None, lengths)
        return np.concatenate([y, backward(y)[0]], axis=2)

    expected = reference.LSTM(5, 19, bidirectional=True)
    for backend in ("packed", "blas"):
        layer = lf.LSTM(5, 19, bidirectional=True, dtype="float64", backend=backend, seed=0)
        expected.load_parameters(layer.parameters())
        np.testing.assert_allclose(
            output_and_gradient(layer), output_and_gradient(expected), atol=1e-11
        )


def check_training_and_saving() -> None:
    x = np.random.default_rng(0).normal(size=(640, 20, 4))
    y = x[:, :, :1].cumsum(axis=1) / 10
    model = lf.Sequential(lf.LSTM(4, 32, seed=0), lf.Dense(32, 1, seed=0))
    optimizer = lf.Adam(model, lr=0.01)
    lf.fit(model, x[:512], y[:512], optimizer=optimizer, epochs=10, seed=0, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        lf.save(model, f"{folder}/model.safetensors")
        loaded = lf.load(f"{folder}/model.safetensors")
    predicted = loaded(x[512:])[0]
    assert np.mean((predicted - y[512:]) ** 2) < 0.05 * y.var()
    np.testing.assert_allclose(predicted, model(x[512:])[0], atol=1e-6)
    np.testing.assert_allclose(loaded.stream().step(x[512, 0]), predicted[0, 0], atol=1e-5)


def small_onnx_model() -> bytes:
    """A convolution and an LSTM, with Silero VAD's inputs and outputs but for its rate."""
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        detector (float[1, 576] input, float[2, 1, 128] state)
            => (float[1, 1] output, float[2, 1, 128] stateN) {
            shape = Constant<value = int64[3] {1, 1, 576}>()
            sound = Reshape(input, shape)
            features = Conv<strides = [64]>(sound, filters)
            steps = Transpose<perm = [2, 0, 1]>(features)
            h, c = Split<axis = 0>(state)
            y, hn, cn = LSTM<hidden_size = 128>(steps, W, R, "", "", h, c)
            stateN = Concat<axis = 0>(hn, cn)
            mean = ReduceMean<axes = [2], keepdims = 0>(hn)
            output = Sigmoid(mean)
        }
    """)
    rng = np.random.default_rng(0)
    for name, shape in {"filters": (8, 1, 64), "W": (1, 512, 8), "R": (1, 512, 128)}.items():
        weights = rng.uniform(-0.1, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model.SerializeToString()


def check_an_onnx_model() -> None:
    """Silero VAD if LSTMFAST_DATA has it, against the onnx package's own evaluator."""
    from onnx.reference import ReferenceEvaluator

    if data := os.environ.get("LSTMFAST_DATA"):
        file = Path(data, "models/silero_vad/silero_vad.onnx").read_bytes()
        name, constants = "Silero VAD", {"sr": np.array(16000)}
    else:
        name, file, constants = "a small ONNX model", small_onnx_model(), {}
    reference, session = ReferenceEvaluator(file), lf.onnx.InferenceSession(file)
    stream = lf.from_onnx(file, state={"stateN": "state"}, constants=constants).stream()
    state = np.zeros((2, 1, 128), np.float32)
    for frame in np.random.default_rng(0).uniform(-0.5, 0.5, (3, 1, 576)).astype(np.float32):
        inputs = {"input": frame, "state": state, **constants}
        speech, state = reference.run(None, inputs)
        np.testing.assert_allclose(session.run(None, inputs)[0], speech, atol=1e-4)
        np.testing.assert_allclose(stream.step(frame), speech, atol=1e-4)
        np.testing.assert_allclose(stream.state, state, atol=1e-4)
    print(f"ran {name}")


def check_forecasting() -> None:
    """With the packaged network, as nothing trains. It must beat a repeat of the last season."""
    from lstmfast.estimators import LSTMForecaster

    t = np.arange(156)
    truth = 20 + 0.1 * t + 3 * np.sin(t * np.pi / 6)
    history = (truth + np.random.default_rng(0).normal(0, 0.3, len(t)))[:-12]
    forecaster = LSTMForecaster(horizon=12, fine_tune=False).fit(history)
    error = np.abs(forecaster.predict() - truth[-12:]).mean()
    assert error < 0.4 * np.abs(history[-12:] - truth[-12:]).mean(), error
    print(f"forecast with a mean error of {error:.2f}")


def main(kind: str, *options: str) -> None:
    bundled = kind == "wheel"
    check_files(bundled)
    if kind != "serial":
        check_runtime(bundled)
        check_that_threads_share_the_work()
    else:
        lf.set_num_threads(4)
        assert (lf.get_config()["openmp"], lf.get_num_threads()) == (False, 1)
    check_against_the_reference()
    check_training_and_saving()
    if "extras" in options:
        check_an_onnx_model()
        check_forecasting()
    lf.show_config()


if __name__ == "__main__":
    main(*sys.argv[1:])
