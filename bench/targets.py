"""Measure every speed target in one run, on fresh shapes, with peak memory beside the times."""

import argparse
import json
from pathlib import Path

from bench.cases.regimes import REGIMES
from bench.contestants import FLOAT_PEERS
from bench.harness.arena import add_timing_arguments, positive
from bench.harness.charts import draw_regimes
from bench.harness.report import write_json
from bench.harness.results import Heat, fail_on, race_heats
from bench.harness.summary import print_table, summarize


def heats_of(rows: list[str], count: int, seed: int) -> list[Heat]:
    """A regime whose cases an earlier one has only adds its peer to that heat."""
    heats: list[Heat] = []
    for regime in (REGIMES[row] for row in REGIMES if row in rows):
        cases = regime.fresh_cases(count, seed)
        peers = [regime.against] if regime.against else [*FLOAT_PEERS]
        if heats and set(cases) <= set(heats[-1].cases):
            heats[-1].peers.extend(peers)
        else:
            heats.append(Heat(regime.name, cases, peers))
    return heats


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench targets", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="of the fresh shapes")
    add("--shapes", type=positive, default=6, metavar="N", help="for each row (%(default)s)")
    add("--rows", nargs="+", choices=REGIMES, default=list(REGIMES))
    add("--no-memory", dest="memory", action="store_false", help="measure only the times")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios here (.png, .svg or .pdf)")
    add("--redraw", type=Path, metavar="FILE", help="take an earlier run's JSON; measure nothing")
    add_timing_arguments(parser)
    parser.set_defaults(seconds=0.06)
    arguments = parser.parse_args()
    if arguments.redraw:
        report = json.loads(arguments.redraw.read_text())
    else:
        heats = heats_of(arguments.rows, arguments.shapes, arguments.seed)
        run = race_heats(heats, arguments, arguments.memory)
        report = run.as_json() | {"seed": arguments.seed, "summary": summarize(run.results)}
        write_json(arguments.json, **report)
    print_table(report["summary"])
    if arguments.chart:
        draw_regimes(report["summary"], report["machine"]["cpu"], arguments.chart)
    fail_on(report["mismatches"])


if __name__ == "__main__":
    main()
