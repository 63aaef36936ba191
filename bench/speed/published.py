"""Race ONNX Runtime, OpenVINO and tract on whole ONNX files.

The manifest is a JSON object with an entry for each model: its "file", the shapes of its "inputs",
and any "state" and "constants", as `from_onnx` takes them. A model with a state is a frame model.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from json import loads
from pathlib import Path
from statistics import geometric_mean

from bench.cases.published import PublishedCase
from bench.contestants import OURS, entrants
from bench.harness.arena import Arena, Entry, Timing, add_timing_arguments
from bench.harness.report import describe_machine, microseconds, print_row, times, write_json

INTERFACES = ("session", "stream")


def race(arena: Arena, case: PublishedCase, peers: list[str]) -> dict[str, Timing]:
    interfaces = INTERFACES if case.entry["state"] else INTERFACES[:1]
    entries = {name: Entry(OURS, replace(case, interface=name)) for name in interfaces}
    return arena.race({peer: Entry(peer, case) for peer in peers} | entries)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench published", description=__doc__)
    add = parser.add_argument
    add("manifest", type=Path)
    add("models", nargs="*", help="entries of the manifest; by default all")
    add("--peers", nargs="+", choices=PublishedCase.peers, default=list(PublishedCase.peers))
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    manifest, peers, rows = arguments.manifest.resolve(), arguments.peers, []
    with tempfile.TemporaryDirectory() as folder:
        names = arguments.models or loads(manifest.read_text())
        cases = [PublishedCase(manifest, name, Path(folder, f"{name}.onnx")) for name in names]
        for case in cases:
            case.write_folded()
        for threads in arguments.threads:
            ratios = defaultdict(list)
            contestants = entrants(peers, cases)
            with Arena(contestants, threads, arguments.seconds, arguments.repeats) as arena:
                machine = describe_machine(arena)
                columns = [*peers, *INTERFACES, *[f"{name} gain" for name in INTERFACES]]
                print_row(f"µs a call, {threads} thread(s)", *columns, title_width=24)
                for case in cases:
                    timings = race(arena, case, peers)
                    best = min(timings[peer].median for peer in peers)
                    gains = {k: best / timings[k].median for k in INTERFACES if k in timings}
                    for name, gain in gains.items():
                        ratios[f"frames, {name}" if "stream" in gains else "clips"].append(gain)
                    cells = [microseconds(timings.get(name)) for name in (*peers, *INTERFACES)]
                    print_row(case.name, *cells, *map(times, gains.values()), title_width=24)
                    rows.append({"model": case.name, "threads": threads, "timings": timings})
            for kind, own in ratios.items():
                print(f"{kind}: mean {times(geometric_mean(own))}, worst {times(min(own))}")
    write_json(arguments.json, machine=machine, rows=rows)
