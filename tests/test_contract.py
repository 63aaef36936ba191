"""Every layer gives the reference's outputs, states and gradients, however the work is run."""

import itertools

import cases
import numpy as np
import pytest
import reference
from cases import (
    CELLS,
    COMBINATIONS,
    MODELS,
    OTHER_WINDOWS,
    PLAIN_LAYERS,
    SAME_WINDOWS,
    SINGLE_OPTIONS,
    cell,
    label,
)
from support import (
    BACKENDS,
    SERIAL,
    TEAMS,
    TOLERANCE,
    arrays,
    assert_close,
    assert_gradients_match_differences,
    assert_same,
    engine,
    generator,
    outputs_of,
    problem,
)

import lstmfast as lf
from lstmfast import _runtime

KERNELS = list(itertools.product(BACKENDS, _runtime.available_isas()))


def assert_matches_reference(case, teams):
    """Check inference and training on every backend and instruction set, with each of `teams`."""
    expected = case.expected()
    if case.lengths is not None:
        case = case.poisoned()
    for (backend, isa), (threads, split) in itertools.product(KERNELS, teams):
        context = f"{backend}, {isa}, {threads} threads by {split}"
        # Two directions of at most 16 units may have one vector each. LastPool is plain NumPy.
        divisible = len(case.x) > 1 if split == "rows" else case.dy.shape[-1] > 32
        with engine(isa, threads, split, divisible=divisible and case.make.label != "LastPool"):
            layer = case.layer(backend=backend)
            trained, inferred = case.train(layer), case.infer(layer)
        assert_close(trained, expected, TOLERANCE[case.dtype], f"training on {context}")
        assert_close(inferred, outputs_of(expected), TOLERANCE[case.dtype], context)
        assert {array.dtype.name for array in arrays([trained, inferred]).values()} == {case.dtype}


def serial_and_one_team(*labels):
    return [SERIAL, TEAMS[generator(*labels).integers(len(TEAMS))]]


@pytest.mark.parametrize("make", SINGLE_OPTIONS, ids=label)
def test_each_option_matches_the_reference(make, dtype):
    assert_matches_reference(problem(make, 2, 4, dtype=dtype), [SERIAL])


@pytest.mark.parametrize("seed", range(len(COMBINATIONS)))
def test_combined_options_match_the_reference(seed, dtype):
    rng = generator("shape", seed)
    batch, time = rng.choice([1, 2, 3, 5, 7]), rng.choice([1, 2, 3, 5, 7])
    ragged, resets = rng.random(2) < (0.6, 0.4)
    case = problem(COMBINATIONS[seed], batch, time, dtype=dtype, ragged=ragged, resets=resets)
    assert_matches_reference(case, serial_and_one_team(seed, dtype))


@pytest.mark.parametrize("ragged", [False, True], ids=["full", "ragged"])
@pytest.mark.parametrize("make", PLAIN_LAYERS + MODELS, ids=label)
def test_other_layers_and_models_match_the_reference(make, ragged, dtype):
    case = problem(make, 4, 5, dtype=dtype, ragged=ragged, resets=ragged and make in MODELS)
    assert_matches_reference(case, serial_and_one_team(make.label, ragged, dtype))


@pytest.mark.parametrize("ragged", [False, True], ids=["full", "ragged"])
@pytest.mark.parametrize("make", SAME_WINDOWS + OTHER_WINDOWS, ids=label)
def test_windows_of_time_match_the_reference(make, ragged, dtype):
    resets = ragged and make in SAME_WINDOWS and dtype == "float64"
    batch, time = (4, 9) if ragged else (2, 41)
    case = problem(make, batch, time, dtype=dtype, ragged=ragged, resets=resets)
    assert_matches_reference(case, [SERIAL, (3, "rows")] if ragged else [SERIAL])


@pytest.mark.parametrize("name", CELLS)
def test_every_team_matches_the_reference(name, dtype):
    make = cell(name, 5, 37, bidirectional=dtype == "float64")
    assert_matches_reference(problem(make, 7, 3, dtype=dtype, ragged=True), TEAMS)


@pytest.mark.parametrize("seed", range(4 * len(CELLS)))
def test_random_shapes_match_the_reference(seed, dtype):
    name, rng = list(CELLS)[seed % len(CELLS)], generator("sizes", seed)
    batch, time = rng.choice([1, 1, 2, 3, 4, 5, 6, 11, 13]), rng.choice([1, 2, 3, 7])
    sizes = [1, 1, 2, 3, 7, 8, 13, 16, 23, 31, 32, 33, 47, 64]
    input_size, hidden_size = map(int, rng.choice(sizes, 2))
    if "layer_norm" in CELLS[name][1]:
        # A norm over so few values is nearly constant, so its gradient is mostly rounding.
        input_size, hidden_size = max(input_size, 2), max(hidden_size, 5)
    if "proj_size" in CELLS[name][1]:
        hidden_size = max(hidden_size, 2)
    case = problem(cell(name, input_size, hidden_size), batch, time, dtype=dtype, seed=seed)
    assert_matches_reference(case, serial_and_one_team(seed, dtype))


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_the_smallest_layer_matches_the_reference(kind, dtype):
    case = problem(cases.recurrent(kind, 1, 1), 1, 1, dtype=dtype)
    assert_matches_reference(case, [SERIAL, (4, "rows"), (4, "units")])


# (batch, time, input, hidden): each passes a size at which the engine cuts its work into blocks.
LARGE = {
    "wide-batch": (131, 2, 3, 9),
    "many-rows": (19, 37, 5, 11),
    "long": (1, 641, 3, 19),
    "hidden-67": (9, 3, 71, 67),
    "hidden-263": (5, 3, 269, 263),
}
LARGE_CELLS = ["lstm", "lstm-everything", "gru", "gru-reset-before", "rnn"]


@pytest.mark.parametrize("name", LARGE_CELLS)
@pytest.mark.parametrize("shape", LARGE)
def test_shapes_beyond_the_blocking_match_the_reference(shape, name, dtype):
    batch, time, *sizes = LARGE[shape]
    case = problem(cell(name, *sizes, reverse=dtype == "float64"), batch, time, dtype=dtype)
    if batch > 1 and name.startswith("gru"):
        case.lengths = time - np.arange(batch) % 2
    assert_matches_reference(case, serial_and_one_team(shape, name, dtype))


@pytest.mark.parametrize("sizes", [(67, 263), (263, 5)])
def test_a_large_dense_layer_matches_the_reference(sizes, dtype):
    case = problem(cases.model(cases.part("Dense", *sizes)), 19, 37, dtype=dtype)
    assert_matches_reference(case, [SERIAL, (3, "rows"), (2, "units")])


@pytest.mark.parametrize(
    "make", [*map(cell, CELLS), *COMBINATIONS[:20], *PLAIN_LAYERS, *MODELS], ids=label
)
def test_gradients_match_finite_differences(make, backend):
    case = problem(make, 3, 4, ragged=True)
    assert_gradients_match_differences(case, case.layer(backend=backend))


@pytest.mark.parametrize("split", ["rows", "units"])
@pytest.mark.parametrize("name", ["lstm", "lstm-everything", "gru-reset-before"])
def test_a_team_gives_the_same_bits_every_time(name, split, backend):
    case = problem(cell(name, 9, 41), 13, 5, dtype="float32", ragged=True)
    with engine(threads=3, split=split):
        layer = case.layer(backend=backend)
        first = case.train(layer)
        for _ in range(3):
            assert_same(case.train(layer), first)


def test_parameters_have_the_documented_names_and_shapes():
    for make in SINGLE_OPTIONS + COMBINATIONS + PLAIN_LAYERS + MODELS + OTHER_WINDOWS:
        shapes = {name: weight.shape for name, weight in make(lf).parameters().items()}
        assert shapes == make(reference).shapes(), make.label
