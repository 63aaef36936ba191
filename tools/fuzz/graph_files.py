"""`lf.load` on files of graphs."""

from collections.abc import Iterator
from pathlib import Path

import lstmfast as lf

from .containers import mutate as mutate
from .model_files import attempt as attempt
from .onnx_files import write_graphs


def write_samples(folder: Path) -> Iterator[Path]:
    for source in write_graphs(folder):
        lf.save(lf.from_onnx(source), path := source.with_suffix(".safetensors"))
        yield path
