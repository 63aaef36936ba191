"""Mutating lstmfast's own files, mostly with the checksum made right again."""

import json
from pathlib import Path
from random import Random

import safetensors

from lstmfast.storage import read_file, write_file

from .mutations import a_few, mutate_arrays, mutate_json, mutate_safetensors


def mutate(sample: Path, path: Path, rng: Random) -> None:
    if rng.random() < 0.1:
        path.write_bytes(mutate_safetensors(sample.read_bytes(), rng))
        return
    with safetensors.safe_open(sample, "numpy") as file:
        kind = json.loads(file.metadata()["lstmfast"])["kind"]
    description, arrays = read_file(sample, kind)
    donor = read_file(rng.choice(sorted(sample.parent.glob(f"*{sample.suffix}"))), kind)[0]
    for _ in a_few(rng):
        if rng.random() < 0.7:
            description = mutate_json(description, rng, donor)
        else:
            mutate_arrays(arrays, rng)
    write_file(path, kind, description, arrays)
