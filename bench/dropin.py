"""Time torch.nn's LSTM and GRU with `accelerate` and without, beside lstmfast's own layers."""

import argparse
from statistics import geometric_mean

from bench.arena import Arena, Entry
from bench.cases import Case
from bench.contestants import DROP_IN, OURS
from bench.race import add_case_arguments, list_cases
from bench.report import describe_machine, microseconds, print_row, times, write_json

TARGETS = {"train lstm": 2, "train gru": 4, "ragged lstm": 4, "ragged gru": 4}


def group_of(case: Case) -> str:
    work = "ragged" if case.ragged else "one step" if case.is_step else case.mode
    return f"{work} {case.cell}" + f" {case.dtype}" * (case.dtype != "float32")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.dropin", description=__doc__)
    add_case_arguments(parser)
    parser.set_defaults(mode=["inference", "train", "ragged"], backend=["auto"], precision=None)
    arguments = parser.parse_args()
    cases = list_cases(arguments)
    names = [OURS, DROP_IN, "pytorch"]
    rows, groups = [], {}
    for threads in arguments.threads:
        with Arena(names, threads, arguments.seconds, arguments.repeats) as arena:
            if not rows:
                machine = describe_machine(arena)
            print()
            print_row(
                f"{threads} thread(s), µs a call", *names, "over pytorch", "over lstmfast", width=16
            )
            for case in cases:
                timings = arena.race({name: Entry(name, case) for name in names})
                ratio, share = (
                    timings[name].median / timings[DROP_IN].median for name in ("pytorch", OURS)
                )
                spent = [microseconds(timings[name]) for name in names]
                print_row(str(case), *spent, times(ratio), times(share), width=16)
                groups.setdefault(group_of(case), []).append(ratio)
                rows.append({"case": case, "threads": threads, "timings": timings, "ratio": ratio})
    print()
    print_row("over pytorch", "cases", "mean", "least", "target")
    for name, ratios in groups.items():
        mean, target = geometric_mean(ratios), TARGETS.get(name)
        print_row(name, len(ratios), times(mean), times(min(ratios)), times(target))
    write_json(arguments.json, machine=machine, results=rows)


if __name__ == "__main__":
    main()
