"""A case's model in PyTorch, time-major."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from bench.cases.recurrent import Case, make_ends, make_weights, two_biases, weights_of


@contextmanager
def settings(case: Any, onednn: bool) -> Iterator[None]:
    """Around the timed calls of any case that has a mode."""
    torch.backends.mkldnn.enabled = onednn
    with torch.inference_mode(case.mode == "inference"):
        yield


def recurrent_module(case: Case) -> torch.nn.RNNBase:
    _, _, features, hidden, layers = case.shape
    module = getattr(torch.nn, case.cell.upper())(
        features,
        hidden,
        layers,
        bidirectional=case.bidirectional,
        dropout=case.dropout,
        dtype=getattr(torch, case.dtype),
        **({"proj_size": case.projection} if case.projection else {}),
    )
    weights = make_weights(case)
    for suffix in (suffix for layer in range(layers) for suffix in case.suffixes(layer)):
        for name, values in two_biases(weights_of(weights, suffix)).items():
            parameter = getattr(module, name + suffix)
            parameter.data = torch.tensor(values)
            # Except in a GRU, the second bias repeats the first, so it stays frozen at zero.
            parameter.requires_grad = name != "bias_hh" or case.cell == "gru"
    return module.train(case.mode != "inference")


def trainable(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        name.removeprefix("body."): p for name, p in module.named_parameters() if p.requires_grad
    }


def values_of(sequence: Any) -> torch.Tensor:
    return sequence.data if isinstance(sequence, PackedSequence) else sequence


def final_h(case: Case, state: Any) -> torch.Tensor:
    h = state[0] if case.cell == "lstm" else state
    return torch.hstack((h[-2], h[-1])) if case.bidirectional else h[-1]


def _each_step(function: Callable, sequence: Any) -> Any:
    values = function(values_of(sequence))
    return sequence._replace(data=values) if isinstance(sequence, PackedSequence) else values


class Network(torch.nn.Module):
    """Is called as a recurrent module is. `dropout` is after the embedding and before the head."""

    def __init__(self, case: Case, dropout: float = 0.0) -> None:
        super().__init__()
        self.case, self.body = case, recurrent_module(case) if case.shape.layers else None
        self.drop = torch.nn.Dropout(dropout) if dropout else lambda values: values
        for name, values in make_ends(case).items():
            self.register_parameter(name, torch.nn.Parameter(torch.tensor(values)))

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.drop(functional.embedding(tokens, self.embedding_weight))

    def _head(self, values: torch.Tensor) -> torch.Tensor:
        return functional.linear(self.drop(values), self.head_weight, self.head_bias)

    def _pool(self, kind: str, y: torch.Tensor, state: Any) -> torch.Tensor:
        if kind == "max":
            # One is faster forward, and the other backward.
            return y.max(0).values if y.requires_grad else y.amax(0)
        return y.mean(0) if kind == "mean" else final_h(self.case, state)

    def forward(self, y: Any, state: Any = None) -> tuple[Any, Any]:
        if self.case.tokens:
            y = _each_step(self._embed, y)
        if self.case.shape.layers:
            y, state = self.body(y, state)
        if parts := [self._pool(kind, y, state) for kind in self.case.pools]:
            y = (torch.hstack(parts) if parts[1:] else parts[0])[None]
        return _each_step(self._head, y) if self.case.outputs else y, state


class CellLoop(torch.nn.Module):
    """One layer as a loop over its cell, with the layer's names for the parameters."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        kind = getattr(torch.nn, f"{case.cell.upper()}Cell")
        self.cell = kind(case.shape.input, case.shape.hidden)
        for name, parameter in recurrent_module(case).named_parameters():
            self.register_parameter(name, parameter)
            setattr(self.cell, name.removesuffix("_l0"), parameter)

    def forward(self, x: torch.Tensor) -> tuple:
        outputs, state = [], None
        for step in x:
            state = self.cell(step, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(outputs), state


def model_of(case: Case) -> torch.nn.Module:
    if case.by_cell:
        return CellLoop(case)
    return Network(case) if case.is_network else recurrent_module(case)
