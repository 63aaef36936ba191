"""What holds for any options, shapes, strides and threads together. The examples are fixed.

For a longer search, set LSTMFAST_EXAMPLES to the number for each test, which also varies them.
"""

import itertools
import os

import cases
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import map_state
from support import (
    BACKENDS,
    DTYPES,
    SERIAL,
    TOLERANCE,
    arrays,
    assert_close,
    assert_same,
    engine,
    generator,
    outputs_of,
    problem,
)

import lstmfast as lf
from lstmfast import _runtime

pytestmark = pytest.mark.usefixtures("integers_at_any_size")

SEARCH = int(os.environ.get("LSTMFAST_EXAMPLES", "0"))
examples = settings(
    max_examples=SEARCH or 200,
    derandomize=not SEARCH,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), offset=1)
    moved[...] = array
    return moved


def spaced(array, axis):
    """Every other entry along an axis, with values between them that spoil whatever reads them."""
    wide = np.stack([array, np.full_like(array, np.nan if array.dtype.kind == "f" else 99)], -1)
    return np.moveaxis(np.moveaxis(wide, -1, axis + 1).copy(), axis + 1, -1)[..., 0]


def in_records(array):
    """Rows that are contiguous, but an odd number of bytes apart."""
    records = np.zeros(array.shape[:-1], [("row", array.dtype, array.shape[-1:]), ("gap", "u1")])
    records["row"] = array
    return records["row"]


LAYOUTS = {
    "plain": lambda a, axis: a.copy(),
    "negative": lambda a, axis: np.flip(np.flip(a, axis).copy(), axis),
    "swapped axes": lambda a, axis: a.swapaxes(0, axis).copy().swapaxes(0, axis),
    "fortran": lambda a, axis: np.array(a, order="F"),
    "spaced": spaced,
    "unaligned": lambda a, axis: unaligned(a),
    "records": lambda a, axis: in_records(a),
    "big-endian": lambda a, axis: a.astype(a.dtype.newbyteorder()),
}


def laid_out(data, array):
    """The same values, elsewhere in memory and read-only."""
    if array is None:
        return None
    name, axis = data.draw(st.sampled_from(list(LAYOUTS))), data.draw(st.integers(0, 4))
    moved = LAYOUTS[name](np.asarray(array), axis % np.ndim(array))
    moved.setflags(write=False)
    return moved


def repeating(data, array):
    """Perhaps with a stride of zero, and so with other values."""
    axis = data.draw(st.sampled_from([None, *range(array.ndim)]))
    return array if axis is None else np.broadcast_to(array.take([0], axis), array.shape)


@st.composite
def cells(draw, causal=False):
    name = draw(st.sampled_from(list(cases.CELLS)))
    # A norm over very few values is nearly constant, so its gradient is mostly rounding.
    least = 5 if "layer_norm" in cases.CELLS[name][1] else 1
    ways = [{}] if causal else [{}, {"reverse": True}, {"bidirectional": True}]
    return cases.cell(
        name,
        draw(st.integers(min(least, 2), 15) | st.integers(16, 35)),
        draw(st.integers(least, 15) | st.integers(16, 70)),
        draw(st.integers(1, 2)),
        bias=draw(st.booleans()),
        return_sequences=causal or draw(st.booleans()),
        **draw(st.sampled_from(ways)),
    )


@st.composite
def problems(draw, makers, dtypes=DTYPES, ragged=True):
    batch, time = draw(st.integers(1, 9)), draw(st.integers(1, 7))
    case = problem(draw(makers), batch, time, dtype=draw(st.sampled_from(dtypes)))
    if ragged and draw(st.booleans()):
        case.lengths = np.array([draw(st.integers(0, time)) for _ in range(batch)])
    return case


MODELS = cells() | st.sampled_from(cases.COMBINATIONS + cases.MODELS + cases.PLAIN_LAYERS)
CAUSAL = cells(causal=True) | st.sampled_from(cases.MODELS[:2])
ISAS = st.sampled_from(_runtime.available_isas())
TEAMS = st.just(SERIAL) | st.tuples(st.integers(2, 5), st.sampled_from(["rows", "units", None]))
backends = st.sampled_from(BACKENDS)


def packed(case, data):
    """The layer on the backend that promises equal bits, perhaps in integers."""
    layer = case.layer(backend="packed")
    has_products = any("weight_hh" in name for name in case.weights)
    precision = data.draw(st.sampled_from([None, "int16", "int8"] if has_products else [None]))
    return lf.quantize(layer, precision) if precision else layer


def cuts(data, time):
    """Windows that cover the steps, some of them empty."""
    inner = sorted(data.draw(st.lists(st.integers(0, time), max_size=3)))
    return [slice(*ends) for ends in itertools.pairwise([0, *inner, time])]


@examples
@given(problems(MODELS, ["float64"]), backends, ISAS, TEAMS, st.data())
def test_any_layout_on_any_team_matches_the_reference(case, backend, isa, team, data):
    case = case.but(x=repeating(data, case.x), dy=repeating(data, case.dy))
    expected = case.expected()
    moved = case.but(
        **{
            name: value if 0 in value.strides else laid_out(data, value)
            for name, value in (("x", case.x), ("dy", case.dy))
        },
        lengths=laid_out(data, case.lengths),
        state=map_state(lambda part: laid_out(data, part), case.state),
        dstate=map_state(lambda part: laid_out(data, part), case.dstate),
        weights={name: laid_out(data, weight) for name, weight in case.weights.items()},
    )
    with engine(isa, *team, divisible=False):
        layer = moved.layer(backend=backend)
        checkpoint = data.draw(st.sampled_from([False, True, 1, 3]))
        trained, inferred = moved.train(layer, checkpoint=checkpoint), moved.infer(layer)
    # Repeated values can make a gradient cancel, so errors count against the largest of all.
    for found, wanted in ((trained, expected), (inferred, outputs_of(expected))):
        found, wanted = arrays(found), arrays(wanted)
        largest = max(np.abs(array).max() for array in wanted.values())
        assert found.keys() == wanted.keys()
        for path, array in wanted.items():
            np.testing.assert_allclose(found[path], array, 0, 1e-10 * largest, err_msg=path)


@examples
@given(problems(MODELS), ISAS, TEAMS, st.data())
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_team(case, isa, team, data):
    rows = data.draw(st.lists(st.integers(0, len(case.x) - 1), min_size=1, max_size=12))

    def chosen(state):
        return map_state(lambda part: part[:, rows], state)

    with engine(isa):
        layer = packed(case, data)
        whole = case.infer(layer)
    case = case if case.lengths is None else case.poisoned()
    with engine(isa, *team, divisible=False):
        lengths = None if case.lengths is None else case.lengths[rows]
        found = layer(laid_out(data, case.x[rows]), chosen(case.state), lengths)
    assert_same(found, (whole["y"][rows], chosen(whole["state"])))


@examples
@given(problems(CAUSAL), ISAS, TEAMS, st.data())
def test_chunks_have_the_bits_of_the_whole(case, isa, team, data):
    with engine(isa, *team, divisible=False):
        layer, state, pieces = packed(case, data), case.state, []
        for window in cuts(data, case.x.shape[1]):
            lengths = case.lengths
            if lengths is not None:
                lengths = lengths.clip(window.start, window.stop) - window.start
            y, state = layer(case.x[:, window], state, lengths)
            pieces.append(y)
        assert_same({"y": np.concatenate(pieces, 1), "state": state}, case.infer(layer))


@examples
@given(problems(CAUSAL, ragged=False), ISAS, TEAMS, st.data())
def test_streams_have_the_bits_of_the_whole_however_they_are_fed(case, isa, team, data):
    def own(state, row):
        return map_state(lambda part: part[:, row], state)

    with engine(isa, *team, divisible=False):
        layer, rows, pieces = packed(case, data), range(len(case.x)), []
        streams, whole = [layer.stream(own(case.state, row)) for row in rows], case.infer(layer)
        for window in cuts(data, case.x.shape[1]):
            x, way = laid_out(data, case.x[:, window]), data.draw(st.integers(0, 2))
            if way == 0 or not x.shape[1]:
                pieces.append(np.stack([streams[row].run(x[row]) for row in rows]))
            elif way == 1:
                pieces.append([[streams[row].step(step) for step in x[row]] for row in rows])
            else:
                pieces.append(np.stack([lf.step_many(streams, v) for v in x.swapaxes(0, 1)], 1))
    assert_same(np.concatenate(pieces, 1), whole["y"])
    assert_same([s.state for s in streams], [own(whole["state"], row) for row in rows])


@examples
@given(problems(cells(), ["float64"]), backends, TEAMS, TEAMS, st.data())
def test_dropout_depends_on_its_seed_and_not_on_how_the_work_is_run(
    case, backend, one, other, data
):
    options = {"recurrent_dropout": 0.3, "variational": data.draw(st.booleans())}
    options["dropout"] = 0.4 * (case.layer().num_layers > 1)
    with engine(None, *one, divisible=False):
        expected = case.train(case.layer(backend="packed", **options), rng=5)
    with engine(data.draw(ISAS), *other, divisible=False):
        layer = case.layer(backend=backend, **options)
        found = case.train(layer, rng=5, checkpoint=data.draw(st.integers(1, 4)))
    assert_close(found, expected, 1e3 * TOLERANCE["float64"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "model.safetensors"


@examples
@given(case=problems(MODELS), data=st.data())
def test_a_loaded_model_has_the_same_bits(case, data, path):
    layer = packed(case, data)
    lf.save(layer, path)
    loaded = lf.load(path)
    assert repr(loaded) == repr(layer)
    assert_same(loaded.parameters(), layer.parameters())
    assert_same(case.infer(loaded), case.infer(layer))


@examples
@given(st.sampled_from(DTYPES), ISAS, TEAMS, st.data())
def test_sequence_losses_and_searches_do_not_depend_on_layout_or_team(dtype, isa, team, data):
    batch, time, classes = (data.draw(st.integers(*ends)) for ends in ((1, 5), (4, 9), (2, 19)))
    rng = generator(batch, time, classes)
    logits = repeating(data, rng.standard_normal((batch, time, classes)).astype(dtype))
    labels, lengths = rng.integers(1, classes, (batch, time)), rng.integers(4, time + 1, batch)
    crf = lf.CRF(classes)

    def results(logits, labels, lengths):
        return [
            lf.losses.cross_entropy(logits, labels, lengths)[:2],
            lf.losses.ctc(logits, labels[:, :2], lengths)[:2],
            lf.ctc.beam_search(logits, lengths, beam_width=3),
            crf.loss(logits, labels, lengths),
            crf.decode(logits, lengths),
        ]

    with engine(isa):
        expected = results(logits.copy(), labels, lengths)
    with engine(isa, *team, divisible=False):
        logits = logits if 0 in logits.strides else laid_out(data, logits)
        assert_same(results(logits, laid_out(data, labels), laid_out(data, lengths)), expected)
