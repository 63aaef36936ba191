"""`lf.from_torch` on state dicts, in memory and as safetensors files."""

from collections.abc import Iterator
from pathlib import Path
from random import Random

import safetensors.numpy

import lstmfast as lf

from .mutations import a_few, mutate_arrays, mutate_safetensors
from .trials import exercise, may_refuse

# Each layer with what its weights do not record.
SAMPLES = {
    "lstm": (lf.LSTM(3, 4, 2, proj_size=2, bidirectional=True, seed=0), {}),
    "gru": (lf.GRU(3, 4, 2, dtype="float64", seed=0), {}),
    "rnn": (lf.RNN(3, 3, bias=False, seed=0), {"nonlinearity": "tanh"}),
    "linear": (lf.Dense(3, 2, seed=0), {"kind": "linear"}),
    "embedding": (lf.Embedding(3, 2, seed=0), {"kind": "embedding"}),
}


def write_samples(folder: Path) -> Iterator[Path]:
    for name, (layer, _) in SAMPLES.items():
        arrays = {
            f"part.{key}": array.numpy() for key, array in lf.to_torch_state_dict(layer).items()
        }
        safetensors.numpy.save_file(arrays, path := folder / f"{name}.safetensors")
        yield path


def mutate(sample: Path, path: Path, rng: Random) -> None:
    if rng.random() < 0.3:
        path.write_bytes(mutate_safetensors(sample.read_bytes(), rng))
        return
    arrays = safetensors.numpy.load_file(sample)
    for _ in a_few(rng):
        mutate_arrays(arrays, rng)
    safetensors.numpy.save_file(arrays, path)


def attempt(sample: Path, path: Path, rng: Random) -> None:
    try:
        source = rng.choice([path, safetensors.numpy.load_file(path)])
    except Exception:
        source = path
    with may_refuse():
        model = lf.from_torch(source, prefix="part", batch_first=True, **SAMPLES[sample.stem][1])
    exercise(model, path.with_name("again"))
