"""Fused steps, and products on the caller's own rows, change no bit of a result."""

import numpy as np
import pytest
from cases import cell
from support import assert_same, engine, generator, outputs_of, problem, taking

import lstmfast as lf
from lstmfast._planner import force


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("bias", [True, False])
def test_fused_steps_give_the_same_bits(name, bias, dtype, each_isa, request):
    """Every count of whole and tight strips, on any vector width."""
    request.addfinalizer(force)
    for hidden in [*range(1, 18), 19, 21, 23, 24, 26, 29, 32, 35, 37, 40, 43]:
        make = cell(name, 3, hidden, bidirectional=True, bias=bias)
        case = problem(make, 4, 9, dtype=dtype, ragged=hidden % 3 > 0)
        layer = case.layer(backend="packed")
        force(fuses=False)
        with taking() as taken:
            apart = case.train(layer)
        assert "fused" not in taken
        force(fuses=True)
        with taking("fused"):
            assert_same(case.train(layer), apart)
        with taking("fused"):
            assert_same(case.infer(layer), outputs_of(apart))


def test_one_small_sequence_is_fused_unless_its_cell_has_more_equations():
    x = generator().standard_normal((700, 2), np.float32)
    with engine(), taking("fused"):
        lf.LSTM(2, 8, backend="packed")(x)
    for options in ({"peephole": "diagonal"}, {"cell_clip": 3.0}, {"forget_gate": "coupled"}):
        with engine(), taking() as taken:
            lf.LSTM(2, 8, backend="packed", **options)(x)
        assert "fused" not in taken


@pytest.mark.parametrize("view", [np.s_[:, :, :5], np.s_[:, ::-2, 2:7], np.s_[::-1, 3:, 1:6]])
def test_rows_that_are_read_in_place_give_the_bits_of_copied_ones(view, dtype):
    x = generator().standard_normal((2, 700, 9)).astype(dtype)[view]
    layer = lf.LSTM(5, 70, bidirectional=True, dtype=dtype, backend="packed")
    with engine(), taking("read in place"):
        assert_same(layer(x[1])[0], layer.forward(x)[0][1])


@pytest.mark.parametrize("outputs", [16, 160, 257, 303])
def test_a_dense_layer_writes_in_place_the_bits_that_it_would_copy(outputs, dtype, each_isa):
    x = generator().standard_normal((3, 250, 600)).astype(dtype)
    layer = lf.Dense(600, outputs, dtype=dtype, backend="packed")
    with engine(), taking() as taken:
        copied = layer(x, lengths=[250, 250, 250 - 1])[0]
    with engine(), taking("read in place", "written in place"):
        assert_same(layer(x)[0][:, :-1], copied[:, :-1])
    assert "written in place" not in taken


def test_single_steps_with_gaps_between_them_are_not_read_in_place():
    x, lengths = generator().standard_normal((5, 1, 3), np.float32), [1, 0, 1, 1, 0]
    layer = lf.LSTM(3, 4, backend="packed")
    assert_same(layer(x, lengths=lengths)[0], layer.forward(x, lengths=lengths)[0])
