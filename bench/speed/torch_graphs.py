"""Time modules with a forward of their own, in PyTorch and after `from_torch`, on one thread.

A time is the least processor time of one call, over rounds in which the two take turns.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import torch
from torch import nn

import lstmfast as lf

FEATURES, CLASSES = 32, 10
# Batch, steps and units.
SHAPES = [(1, 50, 64), (32, 100, 128)]


class LastState(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(FEATURES, units, 2, batch_first=True)
        self.head = nn.Linear(units, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[1][0][-1])


class Attention(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(FEATURES, units, batch_first=True, bidirectional=True)
        self.score, self.head = nn.Linear(2 * units, 1), nn.Linear(2 * units, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.lstm(x)[0]
        return self.head((self.score(y.tanh()).softmax(1) * y).sum(1))


class ConvolutionFirst(LastState):
    def __init__(self, units: int) -> None:
        super().__init__(units)
        self.features = nn.Sequential(
            nn.Conv1d(FEATURES, FEATURES, 5), nn.BatchNorm1d(FEATURES), nn.ReLU(), nn.MaxPool1d(2)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(self.features(x.transpose(1, 2)).transpose(1, 2))


class Residual(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.first = nn.Linear(FEATURES, units)
        self.layers = nn.ModuleList([nn.GRU(units, units, batch_first=True) for _ in range(3)])
        self.norm = nn.LayerNorm(units)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for layer in self.layers:
            x = self.norm(x + layer(x)[0])
        return x


class CellLoop(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.cell, self.head = nn.LSTMCell(FEATURES, units), nn.Linear(units, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state, outputs = None, []
        for step in x.unbind(1):
            state = self.cell(step, state)
            outputs.append(state[0])
        return self.head(torch.stack(outputs, 1))


class Packed(LastState):
    def __init__(self, units: int) -> None:
        super().__init__(units)
        self.embedding = nn.Embedding(5000, FEATURES)

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        x = nn.utils.rnn.pack_padded_sequence(self.embedding(ids), lengths, True, False)
        return self.head(self.lstm(x)[1][0][-1])


def arguments_for(module: nn.Module, batch: int, steps: int) -> tuple[torch.Tensor, ...]:
    if not isinstance(module, Packed):
        return (torch.randn(batch, steps, FEATURES),)
    lengths = torch.linspace(steps, steps // 4, batch).long()
    return torch.randint(5000, (batch, steps)), lengths[torch.randperm(batch)]


def seconds(call: Callable[[], object], count: int) -> float:
    start = time.process_time()
    for _ in range(count):
        call()
    return (time.process_time() - start) / count


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench torch-graphs", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, ratios = parser.parse_args().rounds, []
    torch.set_num_threads(1)
    lf.set_num_threads(1)
    torch.manual_seed(0)
    print("module, batch × steps × units: PyTorch's time, ours, and their ratio")
    for kind in (LastState, Attention, ConvolutionFirst, Residual, CellLoop, Packed):
        for batch, steps, units in SHAPES:
            module = kind(units).eval()
            graph = lf.from_torch(module, example=arguments_for(module, 2, 12))
            tensors = arguments_for(module, batch, steps)
            arrays = {name: x.numpy() for name, x in zip(graph.inputs, tensors, strict=True)}
            calls = partial(module, *tensors), partial(graph, arrays)
            with torch.inference_mode():
                times = [[seconds(call, 1 + 32 // batch) for call in calls] for _ in range(rounds)]
            theirs, ours = (1e6 * min(own) for own in zip(*times, strict=True))
            ratios.append(theirs / ours)
            title = f"{kind.__name__}, {batch} × {steps} × {units}"
            print(f"{title:34}{theirs:9.0f} µs{ours:9.0f} µs{ratios[-1]:7.2f}", flush=True)
    print(f"geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
