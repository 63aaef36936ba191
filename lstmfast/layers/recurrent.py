"""LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from .._program import MAX_WIDTH
from ..cells.activations import ActivationSpec
from ..cells.wiring import GruCell, LstmCell, RnnCell
from ..checks import (
    check_choice,
    check_count,
    check_flag,
    check_number,
)
from .base import Seed
from .stacks import Options, Recurrent


class LSTM(Recurrent):
    """Long short-term memory. The state is (h, c); see `Recurrent` for the shared options.

    proj_size: multiplies h by a (proj_size, hidden) matrix.
    forget_gate: False keeps the whole cell state, and "coupled" uses f = 1 − i.
    forget_bias: the first bias of f.
    peephole: "diagonal" or "full" lets the `peephole_gates` see the cell state.
    layer_norm: True normalises the input's sums, the recurrent sums and c; "recurrent" only the
        recurrent sums.
    cell_clip: clamps c to ± this.
    gate_activation, activation, output_activation: of i, f and o; of g; of c (by default g's).

    >>> import numpy as np
    >>> y, (h, c) = LSTM(3, 8, num_layers=2)(np.zeros((4, 10, 3)))
    >>> y.shape, h.shape
    ((4, 10, 8), (2, 4, 8))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        proj_size: int = 0,
        forget_gate: bool | str = True,
        forget_bias: float = 1.0,
        peephole: str | None = None,
        peephole_gates: str = "ifo",
        layer_norm: bool | str = False,
        cell_clip: float | None = None,
        gate_activation: ActivationSpec = "sigmoid",
        activation: ActivationSpec = "tanh",
        output_activation: ActivationSpec | None = None,
        seed: Seed = None,
        parameters: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, **options)
        own: dict[str, Any] = {
            "proj_size": check_count("proj_size", proj_size, 0, MAX_WIDTH),
            "forget_gate": check_choice("forget_gate", forget_gate, (True, False, "coupled")),
            "peephole": check_choice("peephole", peephole, (None, "diagonal", "full")),
            "peephole_gates": peephole_gates,
            "layer_norm": check_choice("layer_norm", layer_norm, (False, True, "recurrent")),
            "cell_clip": None
            if cell_clip is None
            else check_number("cell_clip", cell_clip, above=0),
        }
        if not (
            isinstance(peephole_gates, str) and peephole_gates and set(peephole_gates) <= set("ifo")
        ):
            raise ValueError(f'peephole_gates must be letters from "ifo", got {peephole_gates!r}')
        gate, candidate = (
            self._curve("gate_activation", gate_activation),
            self._curve("activation", activation),
        )
        output = self._curve("output_activation", output_activation or activation, clipped=False)
        cell = LstmCell(self.hidden_size, self._config["bias"], gate, candidate, output, **own)
        if peephole and not cell.peeping:
            raise ValueError(
                f"peephole_gates must name a gate that the cell has, got {peephole_gates!r}"
            )
        self._config.update(own, forget_bias=check_number("forget_bias", forget_bias))
        if output_activation is None:
            self._config["output_activation"] = None
        self._start_cell(cell, seed, parameters, self._config["forget_bias"])


class GRU(Recurrent):
    """Gated recurrent unit. The state is h; see `Recurrent` for the shared options.

    reset_after: True applies r after the recurrent product, as PyTorch and Keras do; False before
        it, as Cho et al. (2014) do.
    gate_activation, activation: of r and z; and of n.

    >>> import numpy as np
    >>> y, h = GRU(3, 8, bidirectional=True)(np.zeros((4, 10, 3)))
    >>> y.shape, h.shape
    ((4, 10, 16), (2, 4, 8))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        reset_after: bool = True,
        gate_activation: ActivationSpec = "sigmoid",
        activation: ActivationSpec = "tanh",
        seed: Seed = None,
        parameters: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, **options)
        self._config["reset_after"] = check_flag("reset_after", reset_after)
        cell = GruCell(
            self.hidden_size,
            self._config["bias"],
            self._curve("gate_activation", gate_activation),
            self._curve("activation", activation),
            self._config["reset_after"],
        )
        self._start_cell(cell, seed, parameters)


class RNN(Recurrent):
    """The plain recurrent network. The state is h; see `Recurrent` for the shared options.

    >>> import numpy as np
    >>> y, h = RNN(3, 8, nonlinearity="relu")(np.zeros((10, 3)))
    >>> y.shape, h.shape
    ((10, 8), (1, 8))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        nonlinearity: ActivationSpec = "tanh",
        seed: Seed = None,
        parameters: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, **options)
        if self._config["init"] == "chrono":
            raise ValueError('init="chrono" sets the biases of gates, and an RNN has none')
        curve = self._curve("nonlinearity", nonlinearity)
        self._start_cell(RnnCell(self.hidden_size, self._config["bias"], curve), seed, parameters)
