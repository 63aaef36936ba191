"""A program that the time loop would get wrong is refused, and any other has right gradients."""

import numpy as np
import pytest
from support import engine, generator

import lstmfast as lf
from lstmfast._program import Program
from lstmfast._weights import PACKED
from lstmfast.cells.activations import Curve
from lstmfast.graph import steps
from lstmfast.graph.batches import Batch
from lstmfast.graph.lowering.schedule import Target
from lstmfast.graph.sections import Section
from lstmfast.graph.values import Rows, placeholder
from lstmfast.graph.weights import Matrices, Owner

UNITS = 11


def begin():
    """An RNN up to its first phase: the program, the input's sums, h₋ and h."""
    p = Program(np.dtype("float64"), lf.get_config()["isa"], UNITS)
    sums = p.sums(UNITS)
    p.product(p.input, "w", sums)
    return p, sums, *p.state(UNITS)


def rnn_step(p, sums, before, after):
    p.phase(UNITS)
    p.product(before, "u", sums, sums)
    p.equation("activation", sums, after)


def equation_reads_the_input(p, sums, before, after):
    p.phase(UNITS)
    p.equation("activation", p.input, squashed := p.value(UNITS, kept=True))
    p.phase(UNITS)
    p.product(squashed, "v", sums, sums)
    rnn_step(p, sums, before, after)


def equation_before_the_first_phase(p, sums, before, after):
    p.equation("activation", sums, squashed := p.value(UNITS, kept=True))
    rnn_step(p, squashed, before, after)


def product_of_the_input_in_a_phase(p, sums, before, after):
    rnn_step(p, sums, before, after)
    p.product(p.input, "v", sums, sums)


def product_of_a_state_before_the_first_phase(p, sums, before, after):
    p.product(before, "v", sums, sums)
    rnn_step(p, sums, before, after)


def product_starts_from_another_field(p, sums, before, after):
    p.phase(UNITS)
    p.product(before, "u", total := p.sums(UNITS), sums)
    p.equation("activation", total, after)


def product_overwrites_sums(p, sums, before, after):
    p.phase(UNITS)
    p.product(before, "u", sums)
    p.equation("activation", sums, after)


def product_reads_its_own_phase(p, sums, before, after):
    p.phase(UNITS)
    p.product(before, "u", middle := p.value(UNITS))
    p.product(middle, "v", sums, sums)
    p.equation("activation", sums, after)


def product_reads_sums(p, sums, before, after):
    p.phase(UNITS)
    p.product(sums, "u", after)


def one_matrix_in_two_products(p, sums, before, after):
    rnn_step(p, sums, before, after)
    p.product(before, "u", sums, sums)


def two_equations_overwrite_one_gradient(p, sums, before, after):
    rnn_step(p, sums, before, after)
    p.equation("activation", sums, p.value(UNITS, kept=True))


def value_for_backward_is_not_kept(p, sums, before, after):
    rnn_step(p, sums, before, after)
    p.equation("activation", after, p.value(UNITS))


def mask_that_needs_a_gradient(p, sums, before, after):
    p.phase(UNITS)
    p.equation("activation", sums, factors := p.value(UNITS, kept=True))
    p.equation("mask", before, factors, after)


def phase_of_another_width(p, sums, before, after):
    p.phase(1)
    p.equation("activation", sums, after)


def norm_on_parts_of_rows(p, sums, before, after):
    p.phase(UNITS)
    p.equation("layer_norm", before, after, p.vector("gain", UNITS))


def half_of_an_lstm(p, sums, before, after):
    p.phase(UNITS)
    p.equation("activation", sums, squashed := p.value(UNITS, kept=True))
    p.phase(UNITS)
    p.product(squashed, "u", gates := p.sums(UNITS, 4, kept=True))
    p.equation("lstm_cell", gates, before, after)


FAULTS = {
    equation_reads_the_input: "an equation reads the input",
    equation_before_the_first_phase: "comes before the first phase",
    product_of_the_input_in_a_phase: "the input's products, and no others",
    product_of_a_state_before_the_first_phase: "the input's products, and no others",
    product_starts_from_another_field: "must be a vector",
    product_overwrites_sums: "overwrites field",
    product_reads_its_own_phase: "needs a later phase",
    product_reads_sums: "must be a value, not sums",
    one_matrix_in_two_products: "used twice",
    two_equations_overwrite_one_gradient: "overwrites the gradient",
    value_for_backward_is_not_kept: "kept=True",
    mask_that_needs_a_gradient: "gives no gradient",
    phase_of_another_width: "in a phase of 1",
    norm_on_parts_of_rows: "whole_rows=True",
    half_of_an_lstm: "must go through one of",
}


@pytest.mark.parametrize("wire", FAULTS)
def test_a_wiring_with_wrong_gradients_is_refused(wire):
    p, sums, before, after = begin()
    wire(p, sums, before, after)
    with pytest.raises(ValueError, match=FAULTS[wire]):
        p.finish(after)


def random_program(rng):
    """A few products and equations, each on fields picked among those so far."""
    p, sums, before, after = begin()
    fields, count = [p.input, before, sums], rng.integers(1, 5)
    for number in range(count):
        if rng.random() < 0.8:
            p.phase(UNITS)
        source = fields[-1] if rng.random() < 0.5 else int(rng.choice(fields))
        target = [p.sums, p.value][rng.integers(2)](UNITS, kept=rng.random() < 0.9)
        if rng.random() < 0.2:
            target = int(rng.choice(fields))
        if number == count - 1:
            target = after
        name = rng.choice(["product", "activation", "layer_norm"])
        if name == "product":
            p.product(source, f"u{number}", target, target if target in fields else 0)
        elif name == "layer_norm":
            gain, variant = p.vector(f"gain{number}", UNITS), rng.integers(4)
            p.equation("layer_norm", source, target, gain, variant=variant, whole_rows=True)
        else:
            p.equation(str(name), source, target)
        fields.append(target)
    return p.finish(after)


def assert_right_gradients(program, rng):
    values = {
        name: rng.uniform(-0.5, 0.5, (units, depth) if depth > 1 else units)
        for name, _, _, units, depth in program.parameters
    }
    x, dy = rng.standard_normal((2, 2, 3, UNITS))
    weights = Matrices(Owner(0, ""), program, PACKED, values)
    values |= {"x": x, "h": rng.standard_normal((2, UNITS))}
    inputs = [placeholder("x", (UNITS,), x.dtype, Rows.STEP), placeholder("h", (UNITS,), x.dtype)]
    y = steps.recur("random", inputs[0], program, weights, (False,), inputs[1:], (UNITS,)).output
    section = Section(inputs, [y], Target(x.dtype, lf.get_config()["isa"], "packed"))

    def run(x, h, **arrays):
        own = {inputs[0]: x, inputs[1]: h, weights: weights.pack(arrays, None)}
        return section.forward(own, Batch(2, 3)), np.vdot(own[y], dy)

    found = {}
    gradients = run(**values)[0]({y: dy}, frozenset([*inputs, weights]), found)
    found |= {value.kind: gradient for value, gradient in gradients.items()}
    for name, value in values.items():
        step = 1e-6 * rng.standard_normal(value.shape)
        up, down = (run(**values | {name: value + way * step})[1] for way in (1, -1))
        assert np.vdot(found[name], step) == pytest.approx((up - down) / 2, rel=1e-5, abs=1e-12)


def test_random_wirings_are_refused_or_match_finite_differences():
    rng, accepted = generator("wirings"), 0
    while accepted < 100:
        try:
            program = random_program(rng)
        except ValueError:
            continue
        accepted += 1
        with engine():
            assert_right_gradients(program, rng)


def test_equations_that_share_gates_must_agree_on_their_curve():
    p = Program(np.dtype("float64"), lf.get_config()["isa"], UNITS)
    gates = p.sums(UNITS, 4, kept=True)
    p.product(p.input, "w", gates)
    (_, h), (c_before, c) = p.state(UNITS), p.state(UNITS)
    p.phase(UNITS)
    p.equation("lstm_cell", gates, c_before, c, gate=Curve("softsign"))
    p.equation("lstm_output", gates, c, h)
    with pytest.raises(ValueError, match="differ in their `gate`"):
        p.finish(h)
