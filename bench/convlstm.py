"""Time a ConvLSTM with a convolutional read-out against the same model in PyTorch."""

import argparse
from statistics import geometric_mean

from bench.arena import Arena, Entry, add_timing_arguments
from bench.contestants import OURS, entrants
from bench.frames import FrameCase, FrameShape
from bench.report import describe_machine, microseconds, print_row, times, write_json

SHAPES = [
    "16,10,16,1,8,3",
    "16,10,24,1,16,3",
    "8,10,16,3,32,3,2",
    "2,8,16,8,64,5",
    "2,10,64,1,16,3",
]
TARGETS = {"train": 1.5}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.convlstm", description=__doc__)
    add = parser.add_argument
    shapes = [*map(FrameShape.parse, SHAPES)]
    add("shapes", nargs="*", type=FrameShape.parse, default=shapes, help=FrameShape.__doc__)
    add("--mode", nargs="+", choices=["train", "inference"], default=["train"])
    add("--backend", choices=["auto", "packed", "blas"], default="auto")
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    cases = [FrameCase(s, m, arguments.backend) for m in arguments.mode for s in arguments.shapes]
    names, rows = entrants(["pytorch"], cases), []
    for threads in arguments.threads:
        with Arena(names, threads, arguments.seconds, arguments.repeats) as arena:
            if not rows:
                machine = describe_machine(arena)
            print()
            print_row(f"{threads} thread(s), µs a call", *names, "ratio", width=16)
            for case in cases:
                timings = arena.race({name: Entry(name, case) for name in names})
                ratio = timings["pytorch"].median / timings[OURS].median
                spent = [microseconds(timings[name]) for name in names]
                title = f"{case} ({timings['pytorch'].variant})"
                print_row(title, *spent, times(ratio), width=16)
                rows.append({"case": case, "threads": threads, "timings": timings, "ratio": ratio})
    print()
    print_row("over pytorch", "mean", "least", "target")
    for mode in arguments.mode:
        ratios = [row["ratio"] for row in rows if row["case"].mode == mode]
        print_row(mode, *map(times, [geometric_mean(ratios), min(ratios), TARGETS.get(mode)]))
    write_json(arguments.json, machine=machine, results=rows)


if __name__ == "__main__":
    main()
