"""`lf.load` on files of layers."""

from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np

import lstmfast as lf

from .containers import mutate as mutate
from .trials import exercise, may_refuse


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
