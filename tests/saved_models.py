"""Models that cover every layer and option. Run as a script, this writes tests/saved/format_N.

Run it once for each new format version, and never change the files of an old one. The expected
outputs come from the reference, so they owe nothing to the code that they check.
"""

import json
from pathlib import Path

import numpy as np
import reference
from support import generator, random_weights

import lstmfast as lf
from lstmfast.storage.container import FORMAT_VERSION

FOLDER = Path(__file__).parent / "saved"


def tokens(m, **options):
    return m.Sequential(
        m.Embedding(7, 3),
        m.LSTM(3, 4, 2, proj_size=2, peephole="diagonal", layer_norm=True, **options),
        m.GRU(2, 3, bidirectional=True),
        m.LastPool(),
        m.Sequential(m.Activation(("leaky_relu", 0.1)), m.Dense(6, 2)),
    )


def features(m, **options):
    own = {"forget_gate": "coupled", "peephole": "full", "peephole_gates": "io", "cell_clip": 0.4}
    return m.Sequential(
        m.LSTM(3, 3, gate_activation=("hard_sigmoid", 0.25), gate_clip=0.8, **own, **options),
        m.RNN(3, 4, nonlinearity="softsign", bias=False, reverse=True),
        m.MeanPool(),
    )


def doubles(m, **options):
    return m.Sequential(
        m.GRU(3, 4, reset_after=False, dtype="float64", **options),
        m.Dense(4, 2, bias=False, dtype="float64"),
        m.MaxPool(),
    )


def int16(m, **options):
    """Wide enough to be quantized, and for int8 to mix seven blocks."""
    return m.Sequential(m.Dense(3, 100), m.RNN(100, 128, **options), m.MeanPool())


def int8(m, **options):
    return int16(m, **options)


def write_current_format():
    folder, expected = FOLDER / f"format_{FORMAT_VERSION}", {}
    for make in (tokens, features, doubles, int16, int8):
        rng, check = generator(make.__name__), make(reference)
        layers = make(lf, recurrent_dropout=0.25)
        model = lf.Sequential(*layers, lf.Dropout(0.1, variational=True))
        weights = random_weights(check.shapes(), rng, model.dtype)
        model.load_parameters(weights)
        check.load_parameters(weights)
        x = rng.integers(7, size=(2, 4)) if make is tokens else rng.integers(-8, 8, (2, 4, 3)) / 4
        name = f"{make.__name__}.safetensors"
        lf.save(
            lf.quantize(model, make.__name__) if make in (int16, int8) else model, folder / name
        )
        expected[name] = {"x": x.tolist(), "y": np.asarray(check(x)[0]).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_current_format()
