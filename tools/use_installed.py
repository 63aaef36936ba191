"""Checks an installed lstmfast, with nothing but its own dependencies. Run it with `python -I`.

The argument says how it was installed: "wheel" (OpenMP bundled), "source" or "serial" (no OpenMP).
"""

import importlib.metadata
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
    """Every module, stub and extension of the sources is there, and nothing else is."""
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


def main(kind: str) -> None:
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
    lf.show_config()


if __name__ == "__main__":
    main(*sys.argv[1:])
