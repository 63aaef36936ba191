"""Stream a manifest's causal clip models a frame at a time, beside ONNX Runtime on one frame.

ONNX Runtime gets the file with its shapes fixed at one frame. It carries no state, so it gives a
clip's first frame each time, and does a little less work than a stream.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from bench.cases.published import PublishedCase
from bench.contestants import OURS, entrants
from bench.harness.arena import Arena, Entry, add_timing_arguments
from bench.harness.report import describe_machine, microseconds, print_row, times, write_json


def as_frame_model(entry: dict, folder: Path, steps: int) -> dict:
    """Its time axes are those that have so many steps."""
    shapes = entry["inputs"]
    return {
        "file": str(folder / entry["file"]),
        "time": {name: shape.index(steps) for name, shape in shapes.items()},
        "inputs": {name: [1 if n == steps else n for n in own] for name, own in shapes.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench frames-of-clips", description=__doc__)
    parser.add_argument("manifest", type=Path, help="as for `bench published`")
    parser.add_argument("models", nargs="+", help="entries of the manifest")
    parser.add_argument("--steps", type=int, default=1000, help="of their clips (%(default)s)")
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    clips, home = json.loads(arguments.manifest.read_text()), arguments.manifest.resolve().parent
    entries = {k: as_frame_model(clips[k], home, arguments.steps) for k in arguments.models}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        (manifest := Path(folder, "frames.json")).write_text(json.dumps(entries))
        cases = [PublishedCase(manifest, name, Path(folder, f"{name}.onnx")) for name in entries]
        for case in cases:
            case.write_folded()
        for threads in arguments.threads:
            contestants = entrants(["ort"], cases)
            with Arena(contestants, threads, arguments.seconds, arguments.repeats) as arena:
                machine = describe_machine(arena)
                print_row(f"µs a frame, {threads} thread(s)", "ort", "stream", "gain")
                for case in cases:
                    ours = Entry(OURS, replace(case, interface="stream"))
                    timings = arena.race({"ort": Entry("ort", case), "stream": ours})
                    gain = times(timings["ort"].median / timings["stream"].median)
                    print_row(case.name, *map(microseconds, timings.values()), gain)
                    rows.append({"model": case.name, "threads": threads, "timings": timings})
    write_json(arguments.json, machine=machine, rows=rows)
