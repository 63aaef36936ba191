"""`lf.load` on files of layers."""

from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np

import lstmfast as lf
from lstmfast import ops

from .containers import mutate as mutate
from .trials import exercise, may_refuse


def step(x: lf.Symbol, h: lf.Symbol, c: lf.Symbol) -> tuple[lf.Symbol, ...]:
    gate, new = ops.split(lf.Dense(7, 8)(ops.concatenate([x, h])), 2)
    c = ops.sigmoid(gate) * c + lf.LayerNorm(4)(new) * lf.Parameter(np.ones(4))
    return ops.softmax(ops.reshape(c, (2, 2)))[:, [1, 0], 0] @ np.eye(2, 4), c


def branching() -> lf.Graph:
    x, size, ids = lf.Input((None, 3)), lf.Input(2), lf.Input((None,), dtype="int64")
    memory, state = lf.LSTM(3, 4)(x[:, 1:] - x[:, :-1], return_state=True)
    h = lf.LSTM(4, 4)(ops.concatenate([lf.Embedding(5, 2)(ids), size]), state=state)
    h = ops.attention(h @ lf.Parameter(np.eye(4)), memory) * ops.softmax(h, 1)
    tiles = ops.transpose(ops.reshape(h[:, -2:], (2, 2)), (0, 1, 3, 2))
    return lf.Graph([x, size, ids], [ops.mean(tiles, -1) ** 2, h[:, -1, [0, 2]] + np.ones(2)])


def models() -> dict[str, lf.Layer]:
    frame, chain = (4, 4, 2), lf.Sequential
    lstm = {"proj_size": 2, "peephole": "full", "layer_norm": True, "cell_clip": 2.0}
    built = {
        "lstm": lf.LSTM(3, 4, 2, dropout=0.1, gate_activation=("hard_sigmoid", 0.2), **lstm),
        "gru": lf.GRU(3, 4, bidirectional=True, reset_after=False, dtype="float64", gate_clip=1.0),
        "language": chain(lf.Embedding(5, 3), lf.RNN(3, 3), lf.TiedDense(3, 5), lf.Softmax()),
        "tagger": chain(
            lf.Masking(tokens=True), lf.WordDropoutEmbedding(5, 3, [0.1] * 5),
            lf.LSTM(3, 2, bidirectional=True), lf.Merge(2, "sum"), lf.Flip(), lf.CRF(2),
        ),
        "classifier": chain(
            lf.Masking(-1.0), lf.GRU(3, 4), lf.Dropout(0.1), lf.JoinedPool(4, ("max", "attention")),
            chain(lf.Dense(8, 2), lf.Activation(("leaky_relu", 0.1))),
        ),
        "last": chain(lf.Dense(3, 3), lf.LSTM(3, 3, reverse=True), lf.LastPool()),
        "frames": chain(
            lf.ConvLSTM(frame, 2, peephole="diagonal"), lf.Conv2D(frame, 2, kernel_size=(1, 3)),
            lf.SpatialPool(frame, "max", size=2), lf.Flatten((2, 2, 2)), lf.AttentionPool(8),
        ),
        "windows": chain(
            lf.Conv1D(3, 4, 2, padding="causal"), lf.BatchNorm(4), lf.Upsample1D(3), lf.Pad1D(1, 2),
            lf.Conv1D(4, 4, 3, stride=2, groups=4, padding="same"), lf.MaxPool1D(2), lf.Crop1D(1),
            lf.Reshape((-1, 2)), lf.LayerNorm(2), lf.MeanPool(), lf.Repeat(3),
        ),
        "cell": lf.CustomRNN(step, 3, 4, bidirectional=True, zoneout=0.1),
        "branching": branching(),
        "seq2seq": lf.Seq2Seq(chain(lf.Embedding(5, 3), lf.GRU(3, 4)), lf.LSTM(3, 4), 4),
    }  # fmt: skip
    rng = np.random.default_rng(0)
    for model in built.values():
        model.load_parameters(
            {k: rng.uniform(-1, 1, v.shape) for k, v in model.parameters().items()}
        )
    # Smaller matrices would stay in floats.
    wide = chain(lf.Embedding(5, 16, seed=0), lf.GRU(16, 64, seed=0), lf.Dense(64, 130, seed=0))
    return built | {precision: lf.quantize(wide, precision) for precision in ("int8", "int16")}


def write_samples(folder: Path) -> Iterator[Path]:
    for name, model in models().items():
        lf.save(model, path := folder / f"{name}.safetensors")
        yield path


def attempt(sample: Path, path: Path, rng: Random) -> None:
    with may_refuse(naming="cannot load"):
        model = lf.load(path, rng.choice([None, None, "blas"]))
    exercise(model, path.with_name("again"))
