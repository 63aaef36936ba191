"""One frame through the recurrent layers of published models."""

from pathlib import Path

import numpy as np

import lstmfast as lf
from bench.cases.recurrent import Case, Shape

KERAS = {"activation": "tanh", "recurrent_activation": "sigmoid"}
# Each stack's file, and its levels' names in there.
STACKS = {
    "Silero VAD": ("silero_vad/silero_vad_16k_sequence.onnx", ["/recurrent/LSTM"]),
    "DTLN, first core": ("dtln/model_1.onnx", ["lstm_4", "lstm_5"]),
    "DTLN, second core": ("dtln/model.h5", ["lstm_2", "lstm_3"]),
    "textgenrnn": ("textgenrnn/textgenrnn_weights.hdf5", ["rnn_1", "rnn_2"]),
}


def _imported_case(path: Path, names: list[str], weights_file: Path) -> Case:
    levels = [
        lf.from_onnx(path, name) if path.suffix == ".onnx" else lf.from_keras(path, name, **KERAS)
        for name in names
    ]
    weights = {
        name.replace("_l0", f"_l{index}"): array
        for index, level in enumerate(levels)
        for name, array in level.parameters().items()
    }
    np.savez(weights_file, **weights)
    shape = Shape(1, 1, levels[0].input_size, levels[0].hidden_size, len(levels))
    return Case(shape, weights_file=str(weights_file))


def pretrained_cases(models: Path, folder: Path) -> list[Case]:
    """Their weights go into `folder`."""
    return [
        _imported_case(models / file, names, folder / f"{title}.npz")
        for title, (file, names) in STACKS.items()
    ]
