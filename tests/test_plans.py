"""Plans of the primitives give what NumPy gives, whatever gets fused on the way."""

import itertools
import os

import numpy as np
import pytest
import scipy.special
from support import engine

import lstmfast as lf
from lstmfast import _runtime
from lstmfast.graph import moves
from lstmfast.graph.lowering import moving
from lstmfast.graph.lowering.schedule import Target
from lstmfast.graph.plans import plan
from lstmfast.graph.primitives import apply, product, recur, reduce
from lstmfast.graph.reference import FUNCTIONS, evaluate
from lstmfast.graph.values import placeholder, weight

EXAMPLES = int(os.environ.get("LSTMFAST_EXAMPLES", 60))


def planned(build, arrays, backend="packed"):
    inputs = {f"x{k}": placeholder(f"x{k}", x.shape, x.dtype) for k, x in enumerate(arrays)}
    outputs = {f"y{k}": y for k, y in enumerate(build(*inputs.values()))}
    signature = plan(inputs, outputs, Target(arrays[0].dtype, _runtime.current_isa(), backend))
    return signature, dict(zip(inputs, arrays, strict=True))


def run(build, *arrays, backend="packed"):
    signature, named = planned(build, arrays, backend)
    return signature.call(named)


def jobs_of(build, *shapes):
    signature, _ = planned(build, [np.zeros(shape, "f") for shape in shapes])
    return [job.description for job in signature.plan.jobs]


class RandomGraph:
    """The same seed builds the same graph on values, and computes it on arrays."""

    def __init__(self, seed, inputs):
        self.rng, self.pool, self.count = (
            np.random.default_rng(seed),
            list(inputs),
            itertools.count(),
        )
        self.dtype = inputs[0].dtype
        steps = [self.unary, self.binary, self.binary, self.reshape, self.transpose, self.slice]
        steps += [self.windows, self.take, self.concat, self.pad, self.product, self.product]
        steps += [self.convolve, self.convolve, self.reduce, self.expand]
        for _ in range(self.rng.integers(2, 14)):
            x = self.pool[-1] if self.rng.random() < 0.8 else self.choose(self.pool)
            y = self.choose(steps)(x if x.ndim else moves.reshape(x, [1]))
            if 0 < y.size < 60_000 and y.ndim < 7:
                self.pool.append(y)
        self.outputs = [self.pool[-1], self.choose(self.pool)][: self.rng.integers(1, 3)]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def constant(self, shape, scale=1):
        array = np.asarray(self.rng.normal(size=shape) * scale, self.dtype)
        return weight(f"w{next(self.count)}", array) if self.rng.random() < 0.7 else array

    def like(self, x):
        """Something that broadcasts to it."""
        kind = self.rng.integers(3)
        if kind == 0:
            return self.choose([y for y in [*self.pool, x] if y.shape == x.shape])
        if kind == 1:
            return reduce("max", x, [self.axis(x)], keepdims=True)
        return self.constant([self.choose([1, size]) for size in x.shape[self.axis(x) :]])

    def unary(self, x):
        return apply(self.choose(["tanh", "sigmoid", "abs", "erf"]), x)

    def binary(self, x):
        y = apply(self.choose(["add", "add", "subtract", "maximum", "leaky"]), x, self.like(x))
        return apply("multiply", y, apply("sigmoid", y)) if self.rng.random() < 0.2 else y

    def reshape(self, x):
        sizes, rest = [], x.size
        for _ in range(self.rng.integers(4)):
            sizes.append(self.choose([n for n in range(1, 100) if rest % n == 0]))
            rest //= sizes[-1]
        return moves.reshape(x, [*sizes, rest])

    def transpose(self, x):
        return moves.transpose(x, self.rng.permutation(x.ndim))

    def slice(self, x):
        start = int(self.rng.integers(x.shape[axis := self.axis(x)]))
        return moves.sliced(x, {axis: slice(start, None, self.choose([1, 1, 2, -1, -3]))})

    def windows(self, x, axis=None):
        axis = self.axis(x) if axis is None else axis
        size, dilation = self.choose([1, 2, 3, 5]), self.choose([1, 1, 2])
        if (size - 1) * dilation >= x.shape[axis]:
            size = 1
        return moves.windows(x, axis, size, self.choose([1, 1, 2]), dilation)

    def take(self, x):
        count = x.shape[axis := self.axis(x)]
        return moves.take(
            x, self.rng.integers(-count, count, self.choose([(), (7,), (2, 3)])), axis
        )

    def concat(self, x):
        parts = [self.unary(x), moves.expand(self.like(x), x.shape)]
        return moves.concat(parts[:: self.choose([1, -1])], self.axis(x))

    def pad(self, x):
        return moves.pad(x, [self.choose([(0, 0), (0, 0), (1, 1), (2, 0)]) for _ in x.shape], 0.5)

    def expand(self, x):
        return moves.expand(moves.reshape(x, (*x.shape, 1)), (*x.shape, 3))

    def product(self, x):
        x = (
            x
            if x.ndim > 1 and self.rng.random() < 0.4
            else moves.reshape(x, (*x.shape[:-1], 1, -1))
        )
        columns, depth = self.choose([1, 3, 8, 16, 21, 64]), x.shape[-1]
        if x.size * columns > 60_000 * depth or x.shape[-2] * depth * columns > 200_000:
            return x
        right = self.constant((*x.shape[-2:], columns), depth**-0.5)
        if self.rng.random() < 0.2:
            right = apply("multiply", right, apply("tanh", reduce("max", x, range(x.ndim))))
        return product(x, right)

    def convolve(self, x):
        if not 3 <= x.ndim <= 4 or x.shape[1] > 64:
            return x
        groups = self.choose([n for n in (1, 1, 2, x.shape[1]) if x.shape[1] % n == 0])
        spatial = range(2, x.ndim)
        x = moves.pad(x, [(0, 0), (0, 0), *[self.choose([(0, 0), (1, 1)]) for _ in spatial]])
        for axis in spatial:
            x = self.windows(x, axis)
        x = moves.move_axis(x, 1, first := len(spatial) + 1)
        x = moves.reshape(x, (*x.shape[:first], groups, -1, *x.shape[first + 1 :]))
        columns = self.choose([1, 5, 16])
        y = product(x, self.constant((*x.shape[first:], columns), 0.2))
        y = apply("add", y, self.constant((groups, columns)))
        return moves.move_axis(moves.reshape(y, (*y.shape[:-2], -1)), -1, 1)

    def reduce(self, x):
        axes = {self.axis(x), self.axis(x)}
        y = reduce(kind := self.choose(["sum", "max"]), x, axes, self.rng.random() < 0.5)
        return apply("multiply", y, y.size / x.size) if kind == "sum" else y


def random_case(seed, dtype):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 1, 2, 3, 8, 16, 17, 33, 70, 300], rng.integers(1, 5))
    while shape.prod() > 20_000:
        shape = shape[1:]
    return (lambda *xs: RandomGraph(seed, xs).outputs), [
        rng.normal(size=shape).astype(dtype) for _ in range(2)
    ]


def assert_matches(outputs, build, arrays, seed):
    for y, wanted in zip(outputs, map(evaluate, build(*arrays)), strict=True):
        bound = (2e-5 if y.dtype == np.float32 else 1e-12) * (1 + np.abs(wanted).max())
        np.testing.assert_allclose(y, wanted, 0, bound, err_msg=f"seed {seed}", strict=True)


@pytest.mark.parametrize("addressed", [0, moving.MAX_ADDRESSED])
def test_random_graphs_match_numpy(each_isa, backend, dtype, addressed, monkeypatch):
    monkeypatch.setattr(moving, "MAX_ADDRESSED", addressed)
    start = sum(map(ord, _runtime.current_isa() + backend + dtype)) * EXAMPLES
    for seed in range(start, start + EXAMPLES):
        build, arrays = random_case(seed, dtype)
        assert_matches(run(build, *arrays, backend=backend), build, arrays, seed)


@pytest.mark.parametrize("streams", [1, 3, 70])
def test_each_stream_of_a_call_gets_its_own_result(backend, streams):
    for seed in range(EXAMPLES // 2):
        build, arrays = random_case(seed, "float32")
        signature, named = planned(build, arrays, backend)
        scales = np.linspace(1, -1, streams, dtype="f")
        stacked = {name: np.multiply.outer(scales, x) for name, x in named.items()}
        found = signature.step(stacked, np.zeros((streams, 0), "f"))
        outputs = list(found.values()) if isinstance(found, dict) else [found]
        for row in {0, streams - 1}:
            assert_matches(
                [y[row] for y in outputs], build, [x * scales[row] for x in arrays], seed
            )


@pytest.mark.skipif(not _runtime.HAS_OPENMP, reason="a serial build")
def test_threads_that_share_jobs_give_the_same_bits():
    cases = [planned(*random_case(seed, "float32")) for seed in range(EXAMPLES)]
    with engine(threads=1):
        alone = [y for signature, named in cases for y in signature.call(named)]
    with engine(threads=3, split="rows"):
        shared = [y for signature, named in cases for y in signature.call(named)]
    for y, wanted in zip(shared, alone, strict=True):
        np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_function_is_right_over_its_whole_range(each_isa, dtype, function):
    sizes = np.r_[0, 0.5, 1, 1.5, 2, 2.5, 3, 88, 1e9, np.inf, np.geomspace(1e-6, 60, 37)]
    numbers = np.r_[sizes, -sizes, np.nan].astype(dtype)
    arity = {"where": 3, "multiply_add": 3, "leaky": 2}.get(function)
    arity = arity or getattr(FUNCTIONS[function], "nin", 1)
    arrays = [grid.copy() for grid in np.meshgrid(*[numbers] * min(arity, 2))]
    arrays += [np.full_like(arrays[0], 0.3)] * (arity - len(arrays))
    reference = {"sigmoid": scipy.special.expit, "erf": scipy.special.erf}
    with np.errstate(all="ignore"):
        wanted = reference.get(function, FUNCTIONS[function])(*[x.astype("d") for x in arrays])
        wanted = wanted.astype(dtype)
    (y,) = run(lambda *xs: [apply(function, *xs)], *arrays)
    # A power's exponent magnifies the rounding of its logarithm.
    tolerance = np.finfo(dtype).eps * (1000 if function == "power" else 10)
    floor = tolerance if function == "multiply_add" else 10 * np.finfo(dtype).tiny
    np.testing.assert_allclose(y, wanted, tolerance, floor)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_maximum_keeps_nan_and_a_long_sum_stays_accurate(each_isa, axis):
    x = np.full((300_001, 3), 0.1, "f")
    x[777, 1] = np.nan
    x = np.ascontiguousarray(x.T if axis else x)
    total, largest = run(lambda x: [reduce(kind, x, [axis]) for kind in ("sum", "max")], x)
    np.testing.assert_allclose(total, [30_000.1, np.nan, 30_000.1], 2e-6)
    np.testing.assert_array_equal(largest, np.float32([0.1, np.nan, 0.1]))


@pytest.mark.parametrize("lengths", [None, [3, 0, 7, 5]])
def test_a_cell_along_fixed_axes_is_the_layer(backend, lengths):
    layer = lf.LSTM(5, 11, bidirectional=True, seed=0)
    ways = [
        {name: layer.parameters()[name + suffix] for name in layer._cell.shapes(5)}
        for suffix in ("_l0", "_l0_reverse")
    ]
    rng = np.random.default_rng(0)
    x, h, c = (rng.normal(size=shape).astype("f") for shape in [(5, 7, 4), *[(2, 4, 11)] * 2])

    def build(x, h, c, *lengths):
        y, states = recur(
            layer._cell, moves.transpose(x, [2, 1, 0]), ways, [False, True], [h, c], *lengths
        )
        return [y, *states]

    given = [] if lengths is None else [np.int32(lengths)]
    y, state = layer(x.transpose(2, 1, 0), (h, c), lengths)
    for found, wanted in zip(
        run(build, x, h, c, *given, backend=backend), [y, *state], strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    with pytest.raises(ValueError, match="length must be from 0 to 7, got 8"):
        run(build, x, h, c, np.int32([1, 8, 1, 1]))


def test_indices_that_come_with_the_call_are_checked():
    table = np.arange(12, dtype="f").reshape(4, 3)

    def look_up(indices):
        return run(lambda table, ids: [moves.take(table, ids, 0)], table, np.array(indices))[0]

    np.testing.assert_array_equal(look_up([[3, -4], [-1, 1]]), table[[[3, 0], [3, 1]]])
    with pytest.raises(ValueError, match="input 'x1' must be from -4 to 3, got 4"):
        look_up([0, 4])
    with pytest.raises(ValueError, match=r"'x1' must hold integers below 16777216"):
        look_up([2**40])


def test_maps_on_both_sides_share_the_job_of_a_product():
    def build(x):
        y = product(apply("abs", x), np.ones((1, 8, 20), "f"))
        y = apply("add", y, np.arange(20, dtype="f"))
        return [moves.transpose(apply("multiply", y, apply("sigmoid", y)), [2, 1, 0])]

    assert jobs_of(build, (50, 1, 8)) == [
        "map abs → product 50 × 8 × 20 + bias → map sigmoid, multiply"
    ]


def test_a_chain_of_moves_is_one_copy():
    def build(x, y):
        shuffled = moves.transpose(moves.reshape(moves.concat([x, y], 0), (2, 4, 33)), [1, 0, 2])
        return [moves.take(moves.reshape(shuffled, (8, 33)), np.array([5, 0, 6]), 0)]

    assert jobs_of(build, (4, 33), (4, 33)) == ["move [3, 33] in 3 runs and 0 single elements"]


def test_two_products_in_a_row_are_one_where_that_is_less_work():
    rng = np.random.default_rng(0)
    first, second = (rng.normal(size=shape).astype("f") for shape in [(2, 3, 32), (1, 2, 32, 48)])

    def build(x):
        return [product(moves.reshape(product(x, first), (9, 1, 2, 32)), second)]

    x = rng.normal(size=(9, 2, 3)).astype("f")
    assert jobs_of(build, x.shape) == ["product 9 × 6 × 48"]
    assert_matches(run(build, x), build, [x], None)


def test_a_narrow_product_runs_across_its_rows(backend):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=shape).astype("f") for shape in [(4, 500), (1, 4, 7, 2)])

    def build(x):
        patches = moves.move_axis(moves.windows(x, 1, 7), 1, 0)
        return [product(moves.reshape(patches, (494, 1, 4, 7)), kernel)]

    assert "along rows" in jobs_of(build, x.shape)[0]
    assert_matches(run(build, x, backend=backend), build, [x], None)


def test_a_large_value_is_stored_inside_its_padding():
    def build(x):
        y = apply("tanh", x)
        return [reduce("sum", y, [0]), reduce("max", moves.pad(y, [(0, 0), (1, 0)], 2), [0])]

    x = np.random.default_rng(0).normal(size=(300, 300)).astype("f")
    assert "map copy [300, 300]" not in jobs_of(build, x.shape)
    assert_matches(run(build, x), build, [x], None)


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_a_deep_and_narrow_product_runs_along_its_depth(each_isa, columns):
    rng = np.random.default_rng(0)
    x, right = (rng.normal(size=shape).astype("f") for shape in [(7, 1, 601), (1, 601, columns)])

    def build(x):
        return [apply("add", product(x, right), np.arange(columns, dtype="f"))]

    assert jobs_of(build, x.shape) == [f"product 7 × 601 × {columns} + bias along depth"]
    assert_matches(run(build, x), build, [x], None)


@pytest.mark.parametrize("kind", [lf.LSTM, lf.GRU])
def test_a_cell_looks_up_the_sums_of_a_small_embedding(backend, kind):
    embedding, layer = lf.Embedding(9, 5, seed=0), kind(5, 11, bidirectional=True, seed=0)
    layer.load_parameters({name: w + 0.1 for name, w in layer.parameters().items()})
    ways = [
        {name: layer.parameters()[name + suffix] for name in layer._cell.shapes(5)}
        for suffix in ("_l0", "_l0_reverse")
    ]

    def build(h, ids):
        x = moves.transpose(moves.take(embedding.parameters()["weight"], ids, 0), [1, 0, 2])
        return [recur(layer._cell, x, ways, [False, True], [h] * len(layer._cell.state_sizes))[0]]

    ids = np.random.default_rng(0).integers(-9, 9, (6, 2))
    signature, named = planned(build, [np.zeros((2, 2, 11), "f"), ids], backend)
    assert "looking up 9 tokens" in str(signature.plan)
    wanted = layer(embedding(ids.T % 9)[0])[0]
    np.testing.assert_allclose(signature.call(named)[0], wanted, atol=1e-6)
    with pytest.raises(ValueError, match="from -9 to 8, got 9"):
        signature.call(named | {"x1": np.full_like(ids, 9)})
