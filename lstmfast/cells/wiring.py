"""How each cell is wired: which products feed which of the equations in include/cells."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._program import Program
from .._wiring import ADDS_TO_GRADIENT, ADDS_TO_OUT
from ..checks import Arrays, Shapes
from .activations import Curve
from .frames import Grid
from .levels import Integers

# For each name in a trace: the field, the gate within it, and its width.
Traced: TypeAlias = dict[str, tuple[int, int, int]]
# A larger table of sums is slower to read from than the product is to take.
MAX_TABLE_BYTES = 4 << 20


class Wiring(NamedTuple):
    """A step's states: as they enter it, and as it leaves them. `h_seen` is h₋ after dropout."""

    program: Program
    before: list[int]
    after: list[int]
    h_seen: int


@dataclasses.dataclass(frozen=True)
class Cell:
    hidden_size: int
    bias: bool
    # With a grid, sizes count channels and each matrix is a kernel.
    grid: Grid | None = dataclasses.field(default=None, kw_only=True)
    # For each state, the rate at which a unit skips a step's update. Empty if none ever does.
    zoneout: tuple[float, ...] = dataclasses.field(default=(), kw_only=True)

    @property
    def kind(self) -> str:
        return type(self).__name__.removesuffix("Cell").lower()

    @property
    def gates(self) -> str:
        """A letter for each block of rows in the weights."""
        raise NotImplementedError

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return (self.hidden_size,)

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("h", "c")[: len(self.state_sizes)]

    @property
    def steps_read_input(self) -> bool:
        """Whether more than the hoisted products read the input."""
        return False

    def folds(self, tokens: int, dtype: np.dtype[Any]) -> bool:
        """Whether to look the input's product up, in a table with a row for each token."""
        return tokens * len(self.gates) * self.hidden_size * dtype.itemsize <= MAX_TABLE_BYTES

    @property
    def biases_input(self) -> bool:
        """Whether the bias goes with the input's product."""
        return self.bias

    def shapes(self, input_size: int) -> Shapes:
        rows = len(self.gates) * self.hidden_size
        shapes: Shapes = {"weight_ih": (rows, input_size), "weight_hh": (rows, self.state_sizes[0])}
        return shapes | ({"bias": (rows,)} if self.bias else {})

    def parameter_shapes(self, input_size: int) -> Shapes:
        """`shapes`, with a kernel's height and width after those of each matrix."""
        kernel = self.grid.kernel if self.grid else ()
        return {k: s + kernel if len(s) == 2 else s for k, s in self.shapes(input_size).items()}

    def wire_input(self, p: Program) -> list[int]:
        """Declare the products of the input, and return the fields that they fill."""
        return [self.input_sums(p, len(self.gates))]

    def wire_step(self, w: Wiring, inputs: list[int]) -> Traced:
        raise NotImplementedError

    def trace_from(self, saved: Arrays) -> Arrays:
        """The values of the traced fields, from what the kernels saved in them."""
        return saved

    def input_sums(self, p: Program, gates: int, first_gate: int = 0, kept: bool = True) -> int:
        sums = p.sums(self.hidden_size, gates, kept)
        # A table of sums has the bias in it.
        biased = self.bias and not p.tokens
        bias = p.vector("bias", self.hidden_size, gates, first_gate) if biased else 0
        p.product(p.input, "weight_ih", sums, bias, first_gate)
        return sums


@dataclasses.dataclass(frozen=True)
class RnnCell(Cell):
    activation: Curve

    @property
    def gates(self) -> str:
        return "h"

    def wire_input(self, p: Program) -> list[int]:
        return [self.input_sums(p, 1, kept=self.activation.curve == "sigmoid")]

    def wire_step(self, w: Wiring, inputs: list[int]) -> Traced:
        p, (sums,) = w.program, inputs
        p.phase(self.hidden_size)
        p.product(w.h_seen, "weight_hh", sums, sums)
        p.equation("activation", sums, w.after[0], activation=self.activation)
        return {}


@dataclasses.dataclass(frozen=True)
class GruCell(Cell):
    gate: Curve
    activation: Curve
    reset_after: bool

    @property
    def gates(self) -> str:
        return "rzn"

    def shapes(self, input_size: int) -> Shapes:
        has_bias_hn = self.bias and self.reset_after
        return super().shapes(input_size) | (
            {"bias_hn": (self.hidden_size,)} if has_bias_hn else {}
        )

    def wire_input(self, p: Program) -> list[int]:
        if self.reset_after:
            return [self.input_sums(p, 3)]
        return [self.input_sums(p, 2), self.input_sums(p, 1, first_gate=2)]

    def wire_step(self, w: Wiring, inputs: list[int]) -> Traced:
        p, units, gates = w.program, self.hidden_size, inputs[0]
        p.phase(units)
        if self.reset_after:
            recurrent = p.sums(units, 3)
            p.product(w.h_seen, "weight_hh", recurrent)
            p.equation("gru_gates", gates, recurrent, gate=self.gate)
            rest = [p.note(units), recurrent, p.vector("bias_hn", units) if self.bias else 0]
            candidate = (gates, 2, units)
        else:
            reset_h = p.value(units)
            p.product(w.h_seen, "weight_hh", gates, gates)
            p.equation("gru_gates", gates, gate=self.gate)
            p.equation("gru_reset", gates, w.h_seen, reset_h, gate=self.gate)
            p.phase(units)
            p.product(reset_h, "weight_hh", inputs[1], inputs[1], first_gate=2)
            rest, candidate = [inputs[1]], (inputs[1], 0, units)
        p.equation(
            "gru_output", gates, w.before[0], w.after[0], *rest,
            gate=self.gate, activation=self.activation,
        )  # fmt: skip
        return {"r": (gates, 0, units), "z": (gates, 1, units), "n": candidate}

    def trace_from(self, saved: Arrays) -> Arrays:
        gates = {name: self.gate.value(saved[name]) for name in "rz"}
        return saved | gates | {"n": self.activation.value(saved["n"])}


@dataclasses.dataclass(frozen=True)
class LstmCell(Cell):
    gate: Curve
    activation: Curve
    output_activation: Curve
    proj_size: int
    forget_gate: bool | str
    peephole: str | None
    peephole_gates: str
    layer_norm: bool | str
    cell_clip: float | None

    @property
    def gates(self) -> str:
        return "ifgo" if self.forget_gate is True else "igo"

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    @property
    def biases_input(self) -> bool:
        return self.bias and self.layer_norm is not True

    @property
    def peeping(self) -> list[str]:
        return [gate for gate in self.gates if self.peephole and gate in self.peephole_gates]

    def shapes(self, input_size: int) -> Shapes:
        units, shapes = self.hidden_size, super().shapes(input_size)
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, units)
        for gate in self.peeping:
            shapes[f"peephole_{gate}"] = (units, units) if self.peephole == "full" else (units,)
        if self.layer_norm is True:
            shapes["gain_ih"] = (len(self.gates) * units,)
        if self.layer_norm:
            shapes["gain_hh"] = (len(self.gates) * units,)
        if self.layer_norm is True:
            shapes |= dict.fromkeys(["gain_c", "bias_c"][: 1 + self.bias], (units,))
        return shapes

    def wire_input(self, p: Program) -> list[int]:
        if self.layer_norm is not True:
            return super().wire_input(p)
        raw = p.sums(self.hidden_size, len(self.gates), kept=True)
        p.product(p.input, "weight_ih", raw)
        return [p.sums(self.hidden_size, len(self.gates), kept=True), raw]

    def wire_step(self, w: Wiring, inputs: list[int]) -> Traced:
        p, units, gates = w.program, self.hidden_size, inputs[0]
        c_before, (h, c) = w.before[1], w.after
        p.phase(units)
        if self.layer_norm:
            raw = p.sums(units, len(self.gates), kept=True)
            p.product(w.h_seen, "weight_hh", raw)
            p.phase(units)
            if self.layer_norm is True:
                self._normalise(p, inputs[1], gates, len(self.gates), "gain_ih", "bias", 0)
            self._normalise(p, raw, gates, len(self.gates), "gain_hh", None, ADDS_TO_OUT)
        else:
            p.product(w.h_seen, "weight_hh", gates, gates)
        self._peep(p, gates, c_before, "if")
        p.equation(
            "lstm_cell", gates, c_before, c, variant=self.forget_gate == "coupled",
            gate=self.gate, activation=self.activation, limit=self.cell_clip or math.inf,
        )  # fmt: skip

        c_seen = c
        if self.layer_norm is True or (self.peephole == "full" and "o" in self.peeping):
            p.phase(units)
        if self.layer_norm is True:
            c_seen = p.value(units, kept=True)
            self._normalise(p, c, c_seen, 1, "gain_c", "bias_c", ADDS_TO_GRADIENT)
        self._peep(p, gates, c, "o")
        output = p.value(units) if self.proj_size else h
        p.equation(
            "lstm_output", gates, c_seen, output, gate=self.gate, activation=self.output_activation
        )
        if self.proj_size:
            p.phase(self.proj_size)
            p.product(output, "weight_hr", h)
        return {name: (gates, index, units) for index, name in enumerate(self.gates)}

    def trace_from(self, saved: Arrays) -> Arrays:
        if self.forget_gate is True:
            forget = self.gate.value(saved["f"])
        elif self.forget_gate == "coupled":
            forget = self.gate.complement(saved["i"])
        else:
            forget = np.ones_like(saved["i"])
        i, o = self.gate.value(saved["i"]), self.gate.value(saved["o"])
        g = self.activation.value(saved["g"])
        return {"i": i, "f": forget, "g": g, "o": o, "c": saved["c"], "h": saved["h"]}

    def _normalise(
        self, p: Program, x: int, out: int, gates: int, gain: str, bias: str | None, variant: int
    ) -> None:
        names = [gain, bias] if bias and self.bias else [gain]
        vectors = [p.vector(name, self.hidden_size, gates) for name in names]
        p.equation("layer_norm", x, out, *vectors, variant=variant, whole_rows=True)

    def _peep(self, p: Program, gates: int, c: int, which: str) -> None:
        for gate in (gate for gate in self.peeping if gate in which):
            if self.peephole == "full":
                operands = [p.value(self.hidden_size)]
                p.product(c, f"peephole_{gate}", operands[0])
            else:
                operands = [c, p.vector(f"peephole_{gate}", self.hidden_size)]
            p.equation("peephole", gates, *operands, variant=self.gates.index(gate))


@functools.lru_cache(maxsize=256)
def compile_cell(
    cell: Cell,
    input_size: int,
    dtype: np.dtype[Any],
    isa: str,
    integers: Integers,
    resets: bool,
    dropout: bool,
    tokens: int = 0,
    trains: bool = False,
) -> tuple[Program, Traced]:
    """The variants for resets, recurrent dropout and training take the same packed weights."""
    p = Program(dtype, isa, input_size, tokens, cell.grid, integers, cell.steps_read_input)
    inputs = cell.wire_input(p)
    sizes = cell.state_sizes
    before, after = map(list, zip(*map(p.state, sizes), strict=True))
    for index, units in enumerate(sizes if resets else ()):
        p.phase(units)
        entering, before[index] = before[index], p.value(units, kept=True)
        p.equation("reset", entering, p.resets(), before[index])
    h_seen = before[0]
    if dropout:
        p.phase(sizes[0])
        h_seen = p.value(sizes[0], kept=True)
        p.equation("mask", before[0], p.dropout_mask(sizes[0]), h_seen)
    zoned = {index: rate for index, rate in enumerate(cell.zoneout) if rate}
    updates = [p.value(sizes[k], kept=True) if k in zoned else own for k, own in enumerate(after)]
    traced = cell.wire_step(Wiring(p, before, updates, h_seen), inputs)
    for index, rate in zoned.items():
        p.phase(sizes[index])
        noise = p.noise(sizes[index], rate) if trains else 0
        p.equation("zoneout", before[index], updates[index], after[index], noise, limit=rate)
    for name, field, units in zip(cell.state_names, after, sizes, strict=True):
        traced[name] = field, 0, units
    return p.finish(after[0]), traced


@functools.lru_cache(maxsize=256)
def compile_dense(
    inputs: int,
    outputs: int,
    bias: bool,
    dtype: np.dtype[Any],
    isa: str,
    grid: Grid | None,
    folds: bool,
    integers: Integers,
) -> Program:
    p = Program(dtype, isa, inputs, 0, grid, integers)
    y = p.sums(outputs)
    p.product(p.input, "weight", y, p.vector("bias", outputs) if bias else 0, folds=folds)
    return p.finish(y)
