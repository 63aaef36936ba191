"""Race ONNX Runtime, OpenVINO and tract on every model of a manifest of ONNX files."""

import argparse
import tempfile
from itertools import product
from pathlib import Path

from bench.cases.files import RUNTIMES
from bench.cases.published import CLIP_STEPS, RACES, STREAMS, Manifest
from bench.harness.arena import add_timing_arguments, positive
from bench.harness.report import write_json
from bench.harness.results import Heat, fail_on, print_heats, race_heats


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench published", description=__doc__)
    add = parser.add_argument
    add("manifest", type=Path, help="docs/benchmarks.md has its format")
    add("models", nargs="*", help="entries of the manifest; by default all")
    add("--races", nargs="+", choices=RACES, default=[*RACES])
    add("--peers", nargs="*", choices=RUNTIMES, default=[*RUNTIMES])
    add(
        "--streams", type=positive, nargs="+", default=[STREAMS], help="for step_many (%(default)s)"
    )
    add("--steps", type=positive, default=CLIP_STEPS, help="of a clip to stream (%(default)s)")
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        manifest, heats = Manifest(arguments.manifest, Path(folder), arguments.steps), []
        try:
            entries = manifest.entries
        except (OSError, ValueError) as error:
            parser.error(f"expected a manifest in JSON, got {arguments.manifest}: {error}")
        chosen = arguments.models or entries
        if unknown := [name for name in chosen if name not in entries]:
            parser.error(f"expected models from {', '.join(entries)}, got {unknown[0]}")
        for race in arguments.races:
            names = [name for name in manifest.names(race) if name in chosen]
            cases = [manifest.case(name, race, n) for name, n in product(names, arguments.streams)]
            heats.append(Heat(race, [*dict.fromkeys(cases)], arguments.peers))
        run = race_heats(heats, arguments)
    write_json(arguments.json, **run.as_json())
    for threads in arguments.threads:
        print(f"\n{threads} thread(s)")
        print_heats([result for result in run.results if result.threads == threads])
    fail_on(run.mismatches)
