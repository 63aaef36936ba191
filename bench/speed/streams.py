"""Race the peers on many streams of the frame models in a manifest, and on one stream in int16.

A peer takes the streams as one batch where the file leaves that free. Otherwise it is charged one
call for each stream, on a state that stays in its cache. `bench published` describes the manifest.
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
from bench.harness.arena import Arena, Entry, add_timing_arguments, positive
from bench.harness.report import describe_machine, print_row, times, write_json

RACES = ("one int16", "float32", "int16")


def race(arena: Arena, case: PublishedCase, peers: list[str], streams: int) -> dict[str, float]:
    """The seconds for each stream."""
    entries = {peer: Entry(peer, case) for peer in peers}
    entries["one int16"] = Entry(OURS, replace(case, interface="stream", precision="int16"))
    if case.can_batch():
        case = replace(case, batch=streams, folded=case.folded.with_suffix(".batched.onnx"))
        case.write_folded()
        entries |= {f"{peer} batched": Entry(peer, case) for peer in peers}
    many = replace(case, interface="step_many", streams=streams)
    entries |= {
        "float32": Entry(OURS, many),
        "int16": Entry(OURS, replace(many, precision="int16")),
    }
    found = _for_each_stream(arena, entries)
    found["peer"] = min(found[peer] for peer in peers)
    found["peer, many"] = min(found[name] for name in entries if name not in RACES)
    return found


def _for_each_stream(arena: Arena, entries: dict[str, Entry]) -> dict[str, float]:
    return {
        name: timing.median / max(entries[name].case.streams, entries[name].case.batch)
        for name, timing in arena.race(entries).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench streams", description=__doc__)
    add = parser.add_argument
    add("manifest", type=Path)
    add("models", nargs="*", help="entries of the manifest; by default all that have a state")
    add("--peers", nargs="+", choices=PublishedCase.peers, default=list(PublishedCase.peers))
    add("--streams", type=positive, default=200, help="in the race (%(default)s)")
    add("--counts", type=positive, nargs="*", default=[64, 1000, 10_000], help="timed alone")
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    manifest, peers, rows = arguments.manifest.resolve(), arguments.peers, []
    names = arguments.models or [k for k, v in loads(manifest.read_text()).items() if "state" in v]
    with tempfile.TemporaryDirectory() as folder:
        cases = [PublishedCase(manifest, name, Path(folder, f"{name}.onnx")) for name in names]
        for case in cases:
            case.write_folded()
        for threads in arguments.threads:
            ratios, contestants = defaultdict(list), entrants(peers, cases)
            with Arena(contestants, threads, arguments.seconds, arguments.repeats) as arena:
                machine = describe_machine(arena)
                columns = ["peer", RACES[0], "peer, many", *RACES[1:], *map(str, arguments.counts)]
                title = f"µs a stream, {threads} thread(s)"
                print_row(title, *columns, *[f"{name} gain" for name in RACES], title_width=26)
                for case in cases:
                    found = race(arena, case, peers, arguments.streams)
                    many = replace(case, interface="step_many")
                    counts = {
                        str(n): Entry(OURS, replace(many, streams=n)) for n in arguments.counts
                    }
                    found |= _for_each_stream(arena, counts)
                    for name in RACES:
                        peer = found["peer" if name == RACES[0] else "peer, many"]
                        ratios[name].append(peer / found[name])
                    cells = [f"{found[name] * 1e6:.3g}" for name in columns]
                    gains = [times(own[-1]) for own in ratios.values()]
                    print_row(case.name, *cells, *gains, title_width=26)
                    rows.append({"model": case.name, "threads": threads, "seconds": found})
            for name, own in ratios.items():
                print(f"{name}: mean {times(geometric_mean(own))}, worst {times(min(own))}")
    write_json(arguments.json, machine=machine, rows=rows)
