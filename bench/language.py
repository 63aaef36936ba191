"""Time the CTC loss and text generation beside PyTorch."""

import argparse

from bench.arena import Arena, Entry, add_timing_arguments
from bench.contestants import entrants
from bench.language_cases import CtcCase, GenerationCase
from bench.report import describe_machine, microseconds, print_row, times, write_json

WAYS = [{}, *({"temperature": 0.8} | way for way in ({}, {"top_k": 20}, {"top_p": 0.9}))]
MODELS = [(65, 2, 128), (65, 2, 256), (10_000, 1, 256)]
LOSSES = [(1, 100, 29, 20), (8, 80, 11, 5), (32, 400, 29, 100), (16, 200, 1000, 40)]
CASES = {
    "ctc": [CtcCase(*sizes) for sizes in LOSSES],
    "generation": [GenerationCase(*sizes, **way) for sizes in MODELS for way in WAYS],
    "tiny": [CtcCase(2, 9, 4, 3), *(GenerationCase(30, 2, 8, **way, count=3) for way in WAYS)],
}
TARGETS = {CtcCase: 2, GenerationCase: 5}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.language", description=__doc__)
    parser.add_argument("groups", nargs="+", choices=CASES)
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    cases, rows = [case for group in arguments.groups for case in CASES[group]], []
    names = entrants(["pytorch"], cases)
    for threads in arguments.threads:
        with Arena(names, threads, arguments.seconds, arguments.repeats) as arena:
            machine = describe_machine(arena)
            print_row(f"{threads} thread(s), µs a call", *names, "over pytorch", "target")
            for case in cases:
                timings = arena.race({name: Entry(name, case) for name in names})
                ours, theirs = timings.values()
                ratio, spent = theirs.median / ours.median, map(microseconds, (ours, theirs))
                print_row(str(case), *spent, times(ratio), times(TARGETS[type(case)]))
                rows.append({"case": case, "threads": threads, "timings": timings, "ratio": ratio})
    write_json(arguments.json, machine=machine, results=rows)


if __name__ == "__main__":
    main()
