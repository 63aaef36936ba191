"""What `python -m lstmfast check` reports on an ONNX file."""

from __future__ import annotations

import difflib
import importlib
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..checks import Array, Arrays
from ..conversion import quote
from ..graph.tracing import Declared, read_input
from .function import OnnxFunction
from .session import InferenceSession, SessionOptions

# For the last free axis of an input, in the order in which they are tried.
LENGTHS = (100, 576, 16000, 1)
# Of each output's largest value.
TOLERANCE = 1e-4
TIMING_SECONDS = 0.3


def check(path: str, shapes: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    """Print the report. False if the outputs differ, and a ValueError if the file does not run."""
    session = InferenceSession(path, SessionOptions(intra_op_num_threads=1))
    function = session._function
    for title, declared in (("inputs", function.inputs), ("outputs", function.outputs)):
        print(f"{title}:", *[f"  {name}: {own}" for name, own in declared.items()], sep="\n")
    if unknown := [name for name in (*shapes, *values) if name not in function.inputs]:
        raise ValueError(f"it has no input {quote(unknown)}")
    errors = []
    for feed in _feeds(function, shapes, values):
        try:
            outputs = dict(zip(function.outputs, session.run(None, feed), strict=True))
            break
        except ValueError as error:
            errors.append(error)
    else:
        raise ValueError(f"{errors[0]}. To try other inputs, pass --shape or --value")
    tried = [f"{n} = {x.tolist() if n in function.fixed else x.shape}" for n, x in feed.items()]
    print(f"{path} runs, with {', '.join(tried)}")
    if pairs := _likely_state(feed, outputs):
        print(f"likely state: state={pairs}")
    ours = f"lstmfast {_microseconds(session, feed):,.1f} µs"
    try:
        runtime = importlib.import_module("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        peer = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        expected = peer.run(list(outputs), feed)
    # ONNX Runtime's errors share no narrower class.
    except Exception as error:
        print(f"a call on one thread: {ours}\nnot compared with ONNX Runtime: {error!s:.300}")
        return True
    difference = max(map(_difference, outputs.values(), expected))
    print(f"difference from ONNX Runtime: {difference:.1e} of an output's largest value")
    print(f"a call on one thread: {ours}, ONNX Runtime {_microseconds(peer, feed):,.1f} µs")
    # A file in float16 is computed in float32 here, and rounded at each node there.
    return difference <= TOLERANCE * (100 if any(y.dtype == "e" for y in expected) else 1)


def _feeds(
    function: OnnxFunction, shapes: Mapping[str, Any], values: Mapping[str, Any]
) -> Iterator[Arrays]:
    rng = np.random.default_rng(0)
    # An input that decides a branch is likely compared with the constant that it should be.
    guesses = {
        name: function.constants[other].flat[0]
        for node in function.nodes[::-1]
        if node.operator == "Equal"
        for name, other in itertools.permutations(node.inputs)
        if name in function.fixed and other in function.constants
    }
    for length in LENGTHS:
        feed = {}
        for name, shape in _shapes(function.inputs, length).items():
            own, shape = function.inputs[name], tuple(np.atleast_1d(shapes.get(name, shape)))
            if name in values or own.dtype.kind != "f":
                array = np.asarray(values.get(name, guesses.get(name, 1)))
                array = array if array.ndim else np.full(shape, array)
            else:
                array = rng.normal(0, 0.3, shape)
            feed[name] = read_input(name, array, own)
        yield feed


def _shapes(inputs: Mapping[str, Declared], length: int) -> dict[str, tuple[int, ...]]:
    """The first input's last free axis has this length, unless it is the batch. Others have 1."""
    shapes = {name: list(own.shape or ()) for name, own in inputs.items()}
    for first in itertools.islice(shapes.values(), 1):
        if free := [axis for axis, size in enumerate(first) if axis and not isinstance(size, int)]:
            time_axis = first[free[-1]] = first[free[-1]] or "time"
            return {
                name: inputs[name]._replace(shape=tuple(shape)).sized(1, {time_axis: length})
                for name, shape in shapes.items()
            }
    return {name: own.sized() for name, own in inputs.items()}


def _likely_state(inputs: Arrays, outputs: Arrays) -> dict[str, str]:
    """Outputs shaped like an input, the most alike in name first. The first of each is data."""
    candidates = [
        (-difflib.SequenceMatcher(None, after, before).ratio(), after, before)
        for after, y in list(outputs.items())[1:]
        for before, x in list(inputs.items())[1:]
        if (x.shape, x.dtype) == (y.shape, y.dtype)
    ]
    pairs: dict[str, str] = {}
    for _, after, before in sorted(candidates, key=lambda candidate: candidate[0]):
        if after not in pairs and before not in pairs.values():
            pairs[after] = before
    return {name: pairs[name] for name in outputs if name in pairs}


@np.errstate(all="ignore")
def _difference(found: Array, expected: Array) -> float:
    if found.shape != expected.shape:
        return np.inf
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    gap = np.nan_to_num(np.abs(found - expected), nan=np.inf).max(initial=0, where=~is_same)
    return float(gap and gap / np.abs(expected).max(initial=0, where=np.isfinite(expected)))


def _microseconds(session: Any, feed: Arrays) -> float:
    """The median of some calls."""
    times: list[float] = []
    deadline = time.perf_counter() + TIMING_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return float(np.median(times)) * 1e6
