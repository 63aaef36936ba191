"""One frame through the recurrent layers of published models, beside ONNX Runtime."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

import lstmfast as lf
from bench.arena import Arena, Entry, add_timing_arguments
from bench.cases import Case, Shape
from bench.contestants import OURS, PEERS, entrants
from bench.report import describe_machine, microseconds, print_row, times, write_json

KERAS = {"activation": "tanh", "recurrent_activation": "sigmoid"}
# Each stack's file, and its levels' names in there.
STACKS = {
    "Silero VAD": ("silero_vad/silero_vad_16k_sequence.onnx", ["/recurrent/LSTM"]),
    "DTLN, first core": ("dtln/model_1.onnx", ["lstm_4", "lstm_5"]),
    "DTLN, second core": ("dtln/model.h5", ["lstm_2", "lstm_3"]),
    "textgenrnn": ("textgenrnn/textgenrnn_weights.hdf5", ["rnn_1", "rnn_2"]),
}


def imported_case(path: Path, names: list[str], weights_file: Path) -> Case:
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.pretrained", description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["ort"])
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    if "LSTMFAST_DATA" not in os.environ:
        parser.error("LSTMFAST_DATA must name the folder that holds models/")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            title: imported_case(
                Path(os.environ["LSTMFAST_DATA"], "models", file), names, Path(folder, f"{k}.npz")
            )
            for k, (title, (file, names)) in enumerate(STACKS.items())
        }
        names = entrants(arguments.peers, cases.values())
        for threads in arguments.threads:
            with Arena(names, threads, arguments.seconds, arguments.repeats) as arena:
                machine = describe_machine(arena)
                print_row(f"{threads} thread(s), µs a frame", *names, "over fastest")
                for title, case in cases.items():
                    timings = arena.race({name: Entry(name, case) for name in names})
                    ratio = min(timings[name].median for name in names[1:]) / timings[OURS].median
                    cells = map(microseconds, timings.values())
                    print_row(f"{title} {case.shape}", *cells, times(ratio))
                    rows.append(
                        {"model": title, "threads": threads, "timings": timings, "ratio": ratio}
                    )
    write_json(arguments.json, machine=machine, results=rows)


if __name__ == "__main__":
    main()
