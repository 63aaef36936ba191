"""Race every feature through every interface on fresh shapes, and sort by the gap to the peers."""

import argparse
import tempfile
from itertools import compress
from math import inf
from pathlib import Path

import numpy as np

from bench.cases.groups import GROUPS, Draw
from bench.cases.regimes import seed_for
from bench.contestants import FLOAT_PEERS, OURS
from bench.harness.arena import add_timing_arguments
from bench.harness.report import microseconds, print_markdown, times, write_json
from bench.harness.results import Heat, Result, fail_on, print_heats, race_heats

SIZES = ("small", "large")


def heats_of(group: str, arguments: argparse.Namespace, folder: Path) -> list[Heat]:
    """A group's shapes do not depend on what else is chosen."""
    draws = [
        Draw(seed_for(arguments.seed, group, s), s == "large", folder) for s in arguments.sizes
    ]
    cases = [case for draw in draws for case in GROUPS[group](draw)]
    # Those who use the drop-in mean to stay in PyTorch.
    peers = [name for name in arguments.peers if group != "drop-in" or name == "pytorch"]
    if arguments.each:
        return [Heat(group, cases, peers)]
    rng = np.random.default_rng(seed_for(arguments.seed, group))
    dealt = rng.permutation(np.resize(arguments.threads, len(cases)))
    return [Heat(group, [*compress(cases, dealt == n)], peers, n) for n in arguments.threads]


def _case_row(result: Result) -> dict[str, str]:
    return {
        "ratio": times(result.ratio()),
        "group": result.heat,
        "case": result.title,
        "threads": str(result.threads),
        "µs": microseconds(result.timings[OURS]),
        "fastest peer": result.fastest or "none",
        "its µs": microseconds(result.timings.get(result.fastest)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench wide", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help=f"by default all of {', '.join(GROUPS)}")
    add("--seed", type=int, default=0, help="of the fresh shapes")
    add("--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--peers", nargs="*", choices=FLOAT_PEERS, default=FLOAT_PEERS)
    add("--each", action="store_true", help="race a case on each thread count, not one at random")
    add_timing_arguments(parser)
    parser.set_defaults(seconds=0.025, repeats=5)
    arguments = parser.parse_args()
    if unknown := [group for group in arguments.groups if group not in GROUPS]:
        parser.error(f"expected groups from {', '.join(GROUPS)}, got {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        groups = arguments.groups or GROUPS
        heats = [heat for group in groups for heat in heats_of(group, arguments, Path(folder))]
        run = race_heats(heats, arguments)
    run.results.sort(key=lambda result: result.ratio() or inf)
    write_json(arguments.json, **run.as_json(), seed=arguments.seed)
    print_markdown([_case_row(result) for result in run.results])
    print_heats(run.results)
    fail_on(run.mismatches)


if __name__ == "__main__":
    main()
