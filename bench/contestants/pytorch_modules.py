"""Modules with a `forward` of their own, written as users write them, with the batch first."""

import io
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from bench.cases.modules import ModuleCase
from bench.cases.recurrent import Arrays
from bench.contestants import Variant, numbered
from bench.contestants.pytorch_models import settings

CLASSES, KERNEL, TOKENS = 10, 5, 5000


class LastState(nn.Module):
    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, units, 2, batch_first=True)
        self.head = nn.Linear(units, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[1][0][-1])


class Attention(nn.Module):
    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, units, batch_first=True, bidirectional=True)
        self.score, self.head = nn.Linear(2 * units, 1), nn.Linear(2 * units, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.lstm(x)[0]
        return self.head((self.score(y.tanh()).softmax(1) * y).sum(1))


class ConvolutionFirst(LastState):
    def __init__(self, features: int, units: int) -> None:
        super().__init__(features, units)
        self.features = nn.Sequential(
            nn.Conv1d(features, features, KERNEL),
            nn.BatchNorm1d(features),
            nn.ReLU(),
            nn.MaxPool1d(2),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(self.features(x.transpose(1, 2)).transpose(1, 2))


class Residual(nn.Module):
    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.first = nn.Linear(features, units)
        self.layers = nn.ModuleList([nn.GRU(units, units, batch_first=True) for _ in range(3)])
        self.norm = nn.LayerNorm(units)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for layer in self.layers:
            x = self.norm(x + layer(x)[0])
        return x


class CellLoop(nn.Module):
    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.cell, self.head = nn.LSTMCell(features, units), nn.Linear(units, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state, outputs = None, []
        for step in x.unbind(1):
            state = self.cell(step, state)
            outputs.append(state[0])
        return self.head(torch.stack(outputs, 1))


class Packed(LastState):
    def __init__(self, features: int, units: int) -> None:
        super().__init__(features, units)
        self.embedding = nn.Embedding(TOKENS, features)

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        x = nn.utils.rnn.pack_padded_sequence(self.embedding(ids), lengths, True, False)
        return self.head(self.lstm(x)[1][0][-1])


class Branching(nn.Module):
    """Two inputs, a residual connection and two heads."""

    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(features, units, KERNEL, padding=KERNEL // 2)
        self.embedding = nn.Embedding(TOKENS, features)
        self.first = nn.LSTM(units + features, units, batch_first=True)
        self.second, self.norm = nn.LSTM(units, units, batch_first=True), nn.LayerNorm(units)
        self.tags, self.label = nn.Linear(units, CLASSES), nn.Linear(units, CLASSES)

    def forward(self, x: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        filtered = self.conv(x.transpose(1, 2)).transpose(1, 2).relu()
        h = self.first(torch.cat([filtered, self.embedding(ids)], -1))[0]
        h = self.norm(h + self.second(h)[0])
        return self.tags(h), self.label(h.mean(1))


def module_of(case: ModuleCase) -> nn.Module:
    """With the same weights in every process. An imported graph trains in evaluation mode."""
    torch.manual_seed(0)
    return globals()[case.name](case.input, case.hidden).eval()


def inputs_of(case: ModuleCase) -> dict[str, torch.Tensor]:
    """By the names of the arguments of `forward`."""
    torch.manual_seed(1)
    shape = case.batch, case.time
    x, ids = torch.randn(*shape, case.input), torch.randint(TOKENS, shape)
    if case.name == "Packed":
        lengths = torch.linspace(case.time, case.time // 4, case.batch).long()
        return {"ids": ids, "lengths": lengths[torch.randperm(case.batch)]}
    return {"x": x, "ids": ids} if case.name == "Branching" else {"x": x}


def gradient_of(y: Any) -> np.ndarray:
    return np.random.default_rng(2).standard_normal(tuple(y.shape), np.float32)


def _listed(output: Any) -> list[torch.Tensor]:
    return [*output] if isinstance(output, tuple) else [output]


def exported(case: ModuleCase) -> tuple[bytes, Arrays]:
    """The file that PyTorch writes for these sizes, and its inputs."""
    inputs, file = inputs_of(case), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        arguments = (*inputs.values(),)
        torch.onnx.export(module_of(case), arguments, file, input_names=[*inputs], dynamo=False)
    return file.getvalue(), {name: x.numpy() for name, x in inputs.items()}


def module_case_variants(case: ModuleCase, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    module, inputs = module_of(case), inputs_of(case)
    variant = Variant(partial(module, *inputs.values()), lambda y: numbered(_listed(y)))
    if case.mode == "train":
        forward, leaves = variant.call, [inputs["x"].requires_grad_(), *module.parameters()]
        dy = [torch.tensor(gradient_of(y)) for y in _listed(forward())]

        def call() -> list[torch.Tensor]:
            outputs = _listed(forward())
            return [*outputs, torch.autograd.grad(outputs, leaves, dy)[0]]

        # The importers name the weights differently. The input's gradient depends on them all.
        variant = Variant(call, lambda found: numbered(own.detach() for own in found))
    ways = {"module": True, "module without oneDNN": False}
    return {k: variant._replace(context=partial(settings, case, on)) for k, on in ways.items()}
