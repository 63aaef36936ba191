"""Each primitive's gradient agrees with finite differences, and stays finite where it should."""

import numpy as np
import pytest
from test_plans import EXAMPLES, RandomGraph, random_case

from lstmfast import _runtime
from lstmfast.graph import activations, moves, reductions
from lstmfast.graph.batches import Batch
from lstmfast.graph.derivatives import MAPS
from lstmfast.graph.lowering.schedule import Target
from lstmfast.graph.primitives import COMPARISONS, apply, product, scatter
from lstmfast.graph.reference import FUNCTIONS, evaluate
from lstmfast.graph.sections import Section, distinct
from lstmfast.graph.values import placeholder


def differentiated(build, arrays, seeds, backend="packed"):
    """The gradient for each array, from those of the outputs."""
    inputs = [placeholder(f"x{k}", x.shape, x.dtype) for k, x in enumerate(arrays)]
    outputs = [distinct(y) for y in build(*inputs)]
    section = Section(inputs, outputs, Target(arrays[0].dtype, _runtime.current_isa(), backend))
    values = {x: np.array(a, arrays[0].dtype)[None] for x, a in zip(inputs, arrays, strict=True)}
    backward = section.forward(values, Batch(1, 1))
    given = {y: dy[None] for y, dy in zip(outputs, seeds, strict=True)}
    found = backward(given, frozenset(inputs), {})
    return [found[x][0] if x in found else np.zeros(x.shape) for x in inputs]


def assert_agrees_with_differences(build, arrays, seed=0, backend="packed"):
    rng = np.random.default_rng(seed)
    seeds = [np.asarray(rng.normal(size=y.shape)) for y in build(*arrays)]
    for index, gradient in enumerate(differentiated(build, arrays, seeds, backend)):
        if arrays[index].dtype.kind != "f":
            continue
        direction = rng.normal(size=gradient.shape)

        def loss(step, index=index, direction=direction):
            moved = [
                np.asarray(x + step * direction) if k == index else x for k, x in enumerate(arrays)
            ]
            return sum(np.sum(evaluate(y) * dy) for y, dy in zip(build(*moved), seeds, strict=True))

        slope = (loss(1e-7) - loss(-1e-7)) / 2e-7
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-5, abs=1e-5), seed


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.normal(size=shape)) for shape in shapes]


def test_every_function_of_floats_has_a_rule():
    assert {*MAPS, *COMPARISONS} == set(FUNCTIONS)


@pytest.mark.parametrize("function", [name for name in MAPS if name != "where"])
def test_maps_broadcast_their_gradients_back(function):
    arrays = normal((3, 1, 5), (4, 1), (5,))[: len(MAPS[function])]
    if function in ("power", "sqrt", "log", "log1p"):
        arrays[0] = abs(arrays[0])
    assert_agrees_with_differences(lambda *xs: [apply("add", apply(function, *xs), xs[0])], arrays)


@pytest.mark.parametrize("backend", ["packed", "blas"])
def test_random_graphs_agree_with_finite_differences(backend):
    for seed in range(backend == "blas", EXAMPLES, 2):
        arrays = random_case(seed, "d")[1]

        def build(*xs, seed=seed):
            # An output that no input reaches would not be a value of the plan.
            total = reductions.mean(xs[0], range(xs[0].ndim))
            return [apply("add", y, total) for y in RandomGraph(seed, xs).outputs]

        assert_agrees_with_differences(build, arrays, seed, backend)


@pytest.mark.parametrize("columns", [1, 7])
@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("rows", [(), (5,), (2, 9)])
def test_both_sides_of_a_product_get_gradients(rows, groups, columns):
    arrays = normal((*rows, groups, 4, 3), (groups, 4, 3, columns))
    assert_agrees_with_differences(lambda *xs: [product(*xs)], arrays)


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 1, 1), (8, 3, 1), (2, 5, 1), (3, 2, 3)]
)
def test_windows_sum_where_they_overlap(size, stride, dilation):
    arrays = normal((2, 21, 3))
    assert_agrees_with_differences(lambda x: [moves.windows(x, 1, size, stride, dilation)], arrays)


@pytest.mark.parametrize("axis", [0, 1])
def test_indices_that_come_with_the_call_sum_their_repeats(axis):
    arrays = [*normal((5, 6, 3)), np.array([[0, -1, 4], [4, 4, -5]])]
    assert_agrees_with_differences(lambda x, places: [moves.take(x, places, axis)], arrays)
    arrays[0] = np.take(*arrays, axis)
    assert_agrees_with_differences(lambda x, places: [scatter(x, places, axis, 6)], arrays)


@pytest.mark.parametrize(
    ("function", "x", "slopes"),
    [
        (activations.relu, [-1, 0, 1], [0, 0, 1]),
        (activations.elu, [-1000, 0, 1000], [0, 1, 1]),
        (activations.softplus, [-1000, 0, 1000], [0, 0.5, 1]),
        (activations.gelu, [-1000, 0, 1000], [0, 0.5, 1]),
        (lambda x: apply("abs", x), [-1, 0, 1], [-1, 0, 1]),
        (lambda x: apply("sqrt", x), [0, 4], [np.inf, 0.25]),
        (lambda x: apply("power", x, 0), [0, 4], [0, 0]),
        (lambda x: apply("power", x, 1.5), [0, 4], [0, 3]),
        (lambda x: apply("power", np.zeros((), "f"), x), [0, 4], [0, 0]),
        (lambda x: apply("sqrt", reductions.sum_of_squares(x, [0])), [0, 0], [0, 0]),
        (
            lambda x: apply("where", apply("less", 0, x), apply("log", x), 0),
            [-1, 0, 2],
            [0, 0, 0.5],
        ),
        (lambda x: reductions.softmax(x, [0]), [-np.inf, 1000, 1000], [0, 0, 0]),
        (lambda x: reductions.log_sum_exp(x, [0]), [-np.inf, 1000, 1000], [0, 0.5, 0.5]),
        (lambda x: reductions.standardize(x, [0], 1e-5)[0], [3, 3], [0, 0]),
    ],
)
def test_corners_and_extremes_have_the_usual_slopes(function, x, slopes):
    x = np.array(x, "f")
    seed = np.ones(function(x).shape, "f")
    np.testing.assert_allclose(
        differentiated(lambda x: [function(x)], [x], [seed])[0], slopes, 1e-6, 1e-7
    )
