"""What the layer tests share: seeded problems, one way to run them, and one way to compare."""

import contextlib
import dataclasses
import itertools
import sysconfig
import threading
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
from reference import map_state

import lstmfast as lf
from lstmfast import _runtime

TOLERANCE = {"float32": 2e-5, "float64": 1e-11}
DTYPES = tuple(TOLERANCE)
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
BACKENDS = ("packed", "blas")
SERIAL = (1, None)
TEAMS = tuple(itertools.product((2, 3, 4), ("rows", "units")))
NEVER, ON_A_STALL = -1, 0

needs_openmp = pytest.mark.skipif(not _runtime.HAS_OPENMP, reason="this build is serial")
_open_records = []


@contextlib.contextmanager
def taking(*expected):
    """Expect calls to take these of `_runtime.PATHS`. At the end the set has all they took."""

    def collect():
        paths = _runtime.pop_paths()
        for record in _open_records:
            record.update(paths)

    collect()
    _open_records.append(taken := set())
    try:
        yield taken
    finally:
        collect()
        _open_records.pop()
    assert taken >= set(expected), f"expected the paths {expected}, got {taken}"


@contextlib.contextmanager
def engine(isa=None, threads=1, split=None, *, disbands=NEVER, divisible=True, one_caller=True):
    """Build and run layers on one instruction set, with work split over threads however small.

    The split must really run, unless the work may be too small to be `divisible`. With
    `one_caller`, every call that asks for a team must get it.
    """
    before = lf.get_config()["isa"], lf.get_num_threads()
    try:
        _runtime.use_isa(isa or before[0])
        lf.set_num_threads(threads)
        _runtime.force_split(split)
        _runtime.force_disbanding(disbands if split else ON_A_STALL)
        with taking() as taken:
            yield
        if split and lf.get_num_threads() > 1:
            shared = {"slices"} if split == "units" else {"lanes", "ranges"}
            assert taken & shared or not divisible, f"nothing was split by {split}: {taken}"
            assert "team refused" not in taken or not one_caller, "a call ran without its team"
    finally:
        _runtime.use_isa(before[0])
        lf.set_num_threads(before[1])
        _runtime.force_split(None)
        _runtime.force_disbanding(ON_A_STALL)


@contextlib.contextmanager
def refusing(cause, megabytes=10, error=ValueError):
    """Expect this error, before much is allocated."""
    tracemalloc.start()
    try:
        with pytest.raises(error, match=cause) as caught:
            yield caught
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()


def in_threads(count, work):
    """Start together, and pass on any error."""
    gate = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda index: (gate.wait(), work(index))[1], range(count)))


def generator(*labels):
    """A generator whose seed depends only on `labels`, so that a case is the same in every run."""
    return np.random.default_rng(zlib.crc32(repr(labels).encode()))


def random_weights(shapes, rng, dtype):
    """Weights with no zero or unit value behind which a wrong term could hide."""

    def draw(name, shape):
        if "gain" in name:
            # With gains near 1 a normalised cell is chaotic: even in exact arithmetic, rounding
            # its weights to float32 moves the gradients by more than the tolerance.
            return rng.uniform(0.2, 0.5, shape)
        if "running_var" in name:
            return rng.uniform(0.5, 2, shape)
        return rng.uniform(-1, 1, shape) * (shape[1] ** -0.5 if len(shape) == 2 else 0.5)

    return {name: draw(name, shape).astype(dtype) for name, shape in shapes.items()}


@dataclasses.dataclass
class Problem:
    """A model's weights, its inputs, and gradients on its output and its final state."""

    make: object  # make(lstmfast or reference, **options) -> layer
    dtype: str
    weights: dict
    x: np.ndarray
    state: object
    dy: np.ndarray
    dstate: object
    lengths: object = None
    resets: object = None
    output_steps: object = int  # from an input's length

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def layer(self, **options):
        layer = self.make(lf, dtype=self.dtype, **options)
        layer.load_parameters(self.weights)
        return layer

    def reference(self):
        layer = self.make(reference)
        layer.load_parameters(self.weights)
        return layer

    def infer(self, layer):
        y, state = layer(self.x, self.state, self.lengths, resets=self.resets)
        return {"y": y, "state": state}

    def train(self, layer, **options):
        y, state, backward = layer.forward(
            self.x, self.state, self.lengths, resets=self.resets, **options
        )
        dx, dstate, grads = backward(self.dy, self.dstate)
        return {"y": y, "state": state, "dx": dx, "dstate": dstate, "grads": grads}

    def expected(self, **options):
        return self.train(self.reference(), **options)

    def padding(self):
        return np.arange(self.x.shape[1]) >= np.asarray(self.lengths)[:, None]

    def poisoned(self):
        """The same problem with values in the padding that spoil whatever reads them."""
        x, dy = self.x.copy(), self.dy.copy()
        x[self.padding()] = np.nan if x.ndim == 3 else -(10**9)
        if dy.ndim == 3:
            for row, length in zip(dy, self.lengths, strict=True):
                row[self.output_steps(length) :] = np.nan
        resets = None if self.resets is None else self.resets | self.padding()
        return self.but(x=x, dy=dy, resets=resets)


def problem(make, batch=3, time=5, *, dtype="float64", ragged=False, resets=False, seed=0):
    """A seeded `Problem` for the model that `make` describes."""
    rng = generator(seed, batch, time)
    model = make(reference)
    first = model.layers[0] if isinstance(model, reference.Sequential) else model

    def normal(shape):
        return rng.standard_normal(shape).astype(dtype)

    if isinstance(first, reference.Embedding):
        x = rng.integers(first.shape[0], size=(batch, time))
    elif isinstance(first, reference.Dense):
        x = normal((batch, time, first.shape[1]))
    else:
        x = normal((batch, time, getattr(first, "input_size", 6)))
    weights = random_weights(model.shapes(), rng, dtype)
    model.load_parameters(weights)
    pooled = model(np.zeros((1, 1, *x.shape[2:])))[0].ndim == 2
    dy = normal(
        (batch, *([] if pooled else [model.output_steps(time)]), model.output_size(x.shape[-1]))
    )
    state, dstate = (
        map_state(lambda a: normal(a.shape) / 2, model.zero_state(batch)) for _ in range(2)
    )
    made = Problem(make, dtype, weights, x, state, dy, dstate, output_steps=model.output_steps)
    if ragged:
        made.lengths = rng.permutation(
            [max(time - 1, 1), time, 0, *rng.integers(0, time + 1, batch)][:batch]
        )
    if resets:
        made.resets = rng.random((batch, time)) < 0.25
    return made


def arrays(nested, path=""):
    """Every array in nested dicts, lists and tuples, by its path."""
    if nested is None:
        return {}
    if isinstance(nested, dict | list | tuple):
        items = nested.items() if isinstance(nested, dict) else enumerate(nested)
        return {k: v for key, item in items for k, v in arrays(item, f"{path}/{key}").items()}
    return {path: np.asarray(nested)}


def assert_close(actual, expected, tolerance=TOLERANCE["float64"], context=""):
    """Each array is within `tolerance` of its counterpart, relative to that one's largest value."""
    actual, expected = arrays(actual), arrays(expected)
    assert actual.keys() == expected.keys(), context
    faults = []
    for path, wanted in expected.items():
        assert actual[path].shape == wanted.shape, f"{path} {context}"
        error = np.abs(actual[path] - wanted).max(initial=0)
        largest = np.abs(wanted).max(initial=0)
        if not error <= tolerance * largest:
            faults.append(f"{path} is off by {error:.2e} in {largest:.2e}")
    assert not faults, f"{context}: {'; '.join(faults)}"


def assert_same(actual, expected, context=""):
    assert_close(actual, expected, 0, context)


def outputs_of(result):
    return {"y": result["y"], "state": result["state"]}


def assert_gradients_match_differences(case, layer, **options):
    """Central differences along a random direction for each of x, the states and the weights.

    The loss is the one whose gradients are `dy` and `dstate`.
    """
    result = case.train(layer, **options)
    gradients = arrays({"x": result["dx"], "state": result["dstate"], "weights": result["grads"]})
    seeds = arrays([case.dy, case.dstate])
    rng, step = generator("differences"), 1e-6

    def loss_after(path, change):
        moved = case.but(
            x=case.x.copy(),
            state=map_state(np.copy, case.state),
            weights={name: weight.copy() for name, weight in case.weights.items()},
        )
        arrays({"x": moved.x, "state": moved.state, "weights": moved.weights})[path] += change
        layer.load_parameters(moved.weights)
        made = layer.forward(moved.x, moved.state, moved.lengths, resets=moved.resets, **options)
        return sum(np.vdot(value, seeds[key]) for key, value in arrays(made[:2]).items())

    assert gradients
    for path, gradient in gradients.items():
        direction = rng.standard_normal(gradient.shape)
        slope = (
            (loss_after(path, step * direction) - loss_after(path, -step * direction)) / step / 2
        )
        error = abs(slope - np.vdot(gradient, direction))
        assert error <= 1e-6 * np.linalg.norm(gradient) + 1e-7, path
