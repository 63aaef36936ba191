"""The models of a manifest, and the ways in which they are raced.

A manifest is a JSON object with an entry for each model: its "file", the shapes of its "inputs",
and any "state" and "constants", as `from_onnx` takes them. A model with a state takes a frame at
a time, and any other takes a clip.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.cases.files import FileCase, dtype_of

STREAMS, CLIP_STEPS = 200, 1000
# Each race's kind of model, and how lstmfast runs it.
RACES: dict[str, tuple[str, dict[str, Any]]] = {
    "step": ("frame", {"interface": "step"}),
    "session": ("frame", {"interface": "session"}),
    "int16": ("frame", {"interface": "step", "precision": "int16"}),
    "many": ("frame", {"interface": "step_many"}),
    "many-int16": ("frame", {"interface": "step_many", "precision": "int16"}),
    "clip": ("clip", {"interface": "session"}),
    "streamed-clip": ("streamed clip", {"interface": "step"}),
}


class Manifest(NamedTuple):
    path: Path
    # For the peers' copies of the files.
    folder: Path
    # A clip model is streamed along the axes of this size.
    steps: int = CLIP_STEPS

    @property
    def entries(self) -> dict[str, dict[str, Any]]:
        return json.loads(self.path.read_text())

    def names(self, race: str) -> list[str]:
        """Of the models that can enter the race."""
        kind = RACES[race][0]
        return [
            name
            for name, entry in self.entries.items()
            if ("state" in entry) == (kind == "frame")
            and (kind != "streamed clip" or all(self.steps in s for s in entry["inputs"].values()))
        ]

    def case(self, name: str, race: str, streams: int = STREAMS) -> FileCase:
        import onnx

        entry, (kind, way) = self.entries[name], RACES[race]
        file, shapes = self.path.resolve().parent / entry["file"], entry["inputs"]
        options = {key: entry[key] for key in ("state", "constants") if key in entry}
        if kind == "streamed clip":
            options["time"] = {name: shape.index(self.steps) for name, shape in shapes.items()}
            shapes = {k: [1 if n == self.steps else n for n in own] for k, own in shapes.items()}
            name += " with time="
        rng, inputs = np.random.default_rng(0), {}
        for declared in onnx.load(file).graph.input:
            if declared.name in shapes:
                scale = 0 if declared.name in options.get("state", {}).values() else 0.1
                values = scale * rng.standard_normal(shapes[declared.name])
                inputs[declared.name] = values.astype(dtype_of(declared))
        streams = streams if way["interface"] == "step_many" else 1
        case = FileCase(name, file, self.folder / name, options, streams=streams, **way)
        return case.prepared(inputs)
