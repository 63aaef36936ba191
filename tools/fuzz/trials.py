"""What must hold of a file that is refused, and of a model that is read."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import lstmfast as lf
from lstmfast.layers.resampling import AlongTime

# A model without weights may rightly claim frames that are too large to try.
LARGEST_STEP = 1 << 16
LONGEST_MESSAGE = 4000


class Refused(Exception):
    """The file was refused as it should be."""


@contextlib.contextmanager
def may_refuse(naming: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        if not re.search(naming, str(error)):
            raise
        assert len(str(error)) < LONGEST_MESSAGE, f"a message of {len(str(error))} characters"
        cause: BaseException | None = error
        while cause := cause.__cause__ or cause.__context__:
            assert not isinstance(cause, MemoryError), f"behind the refusal: {cause}"
        raise Refused from error


def input_for(model: lf.Layer, leading: tuple[int, ...] = (2, 2)) -> np.ndarray:
    if model.takes_tokens:
        return np.zeros(leading, int)
    step = model.input_shape or (model.input_size or 4,)
    return np.random.default_rng(0).uniform(-1, 1, (*leading, *step))


def inputs_for_graph(graph: lf.Graph) -> dict[str, np.ndarray]:
    rng, inputs = np.random.default_rng(0), {}
    for name, declared in graph.inputs.items():
        if math.prod(shape := declared.sized(6)) > LARGEST_STEP or len(shape) > 32:
            raise Refused
        low = -1 if declared.dtype.kind == "f" else 1
        inputs[name] = np.asarray(rng.uniform(low, low + 2, shape), declared.dtype)
    return inputs


def exercise_graph(graph: lf.Graph, scratch: Path) -> None:
    """Its sizes are checked when it meets its inputs, so a call may refuse too."""
    x = inputs_for_graph(graph)
    lf.save(graph, scratch)
    loaded = lf.load(scratch)
    with may_refuse():
        y = graph(x)[0]
    np.testing.assert_equal(loaded(x)[0], y)
    if isinstance(graph, lf.layers.ImportedGraph):
        np.testing.assert_equal(graph.stream().step(x), y)
    elif not graph.quantized:
        outputs, _, backward = graph.forward(x, rng=0)
        assert backward(outputs)[2].keys() == graph.parameters().keys()


def most_steps_made(model: lf.Layer) -> int:
    """By one layer. It may rightly pad or repeat further than can be tried."""
    along_time = [layer for _, layer in model._leaves() if isinstance(layer, AlongTime)]
    counts = [n for layer in along_time for own in layer.config().values() for n in np.ravel(own)]
    return max([int(n) for n in counts if isinstance(n, np.integer)], default=0)


def exercise(model: lf.Layer, scratch: Path) -> None:
    """It predicts, trains, streams or says why not, and survives being saved."""
    assert isinstance(model, lf.Layer), f"got a {type(model).__name__}"
    if isinstance(model, lf.Graph):
        return exercise_graph(model, scratch)
    if max(model.input_size or 0, most_steps_made(model)) > LARGEST_STEP:
        return
    x, options = input_for(model), {"targets": [[0], [0]]} if model.takes_targets else {}
    # A Reshape meets its sizes only in a call.
    with may_refuse(naming="reshape"):
        y = model(x, **options)[0]
    lf.save(model, scratch)
    np.testing.assert_array_equal(lf.load(scratch)(x, **options)[0], y)
    if not model.quantized:
        outputs, _, backward = model.forward(x, rng=0, **options)
        gradients = backward(np.ones_like(outputs))[2] if outputs.dtype.kind == "f" else {}
        assert gradients.keys() == model.parameters().keys()
    if model.takes_targets:
        model.decode(x, max_length=3, beam_width=2)
    try:
        stream = model.stream()
    except ValueError:
        return
    stream.step(x[0, 0])
