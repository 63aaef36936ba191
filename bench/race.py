"""Race lstmfast against PyTorch, ONNX Runtime (ort), OpenVINO and JAX on the same work."""

import argparse
from itertools import product
from pathlib import Path

from bench.cases.recurrent import BUILT_IN, CELLS, Case, Shape
from bench.cases.regimes import DEFAULT_SHAPES, random_shapes, suits
from bench.contestants import FLOAT_PEERS, PEERS
from bench.harness.arena import add_timing_arguments, positive
from bench.harness.charts import draw_cases
from bench.harness.report import write_json
from bench.harness.results import Heat, fail_on, race_heats
from bench.harness.summary import print_table, summarize


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench race", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", type=Shape.parse, help="each as batch,time,input,hidden[,layers]")
    add("--random", type=positive, default=0, metavar="N", help="N fresh shapes for each mode")
    add("--seed", type=int, default=0, help="of the fresh shapes")
    add("--cell", nargs="+", choices=list(BUILT_IN), default=CELLS)
    add("--mode", nargs="+", choices=["inference", "train", "ragged", "fit"], default=["inference"])
    add("--bidirectional", action="store_true")
    add("--dtype", nargs="+", choices=["float32", "float64"], default=["float32"])
    add("--backend", nargs="+", choices=["auto", "packed", "blas"], default=["auto"])
    add(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="with no name, lstmfast runs alone"
    )
    add("--precision", nargs="+", choices=["int16", "int8"], help="quantise lstmfast's layer")
    add("--drop-in", action="store_true", help="run lstmfast inside PyTorch, through `accelerate`")
    add("--memory", action="store_true", help="also measure each contestant's peak memory")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios here (.png, .svg or .pdf)")
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    if arguments.drop_in and (arguments.precision or arguments.backend != ["auto"]):
        parser.error("--drop-in takes neither --precision nor --backend")
    if arguments.precision and (arguments.mode, arguments.dtype) != (["inference"], ["float32"]):
        parser.error("--precision is for float32 inference")
    if arguments.chart and not set(arguments.peers) & set(FLOAT_PEERS):
        parser.error("--chart draws ratios, so it needs a floating-point peer")
    return arguments


def list_cases(arguments: argparse.Namespace) -> list[Case]:
    cases = []
    for mode in arguments.mode:
        shapes = arguments.shapes + random_shapes(arguments.random, arguments.seed, mode)
        shapes = shapes or [shape for shape in DEFAULT_SHAPES if suits(shape, mode)]
        work = {"mode": "train", "shortest": 1} if mode == "ragged" else {"mode": mode}
        work["bidirectional"] = arguments.bidirectional
        work["interface"] = "drop-in" if arguments.drop_in else "default"
        precisions = arguments.precision or [None]
        choices = product(precisions, arguments.dtype, arguments.cell, shapes, arguments.backend)
        for precision, dtype, cell, shape, backend in choices:
            cases.append(
                Case(shape, cell, dtype=dtype, backend=backend, precision=precision, **work)
            )
    return cases


def main() -> None:
    arguments = parse_arguments()
    heat = Heat("the race", list_cases(arguments), arguments.peers)
    run = race_heats([heat], arguments, arguments.memory)
    print_table(summary := summarize(run.results))
    write_json(arguments.json, **run.as_json(), summary=summary)
    if arguments.chart:
        draw_cases(run.results, run.machine["cpu"], arguments.chart)
    fail_on(run.mismatches)


if __name__ == "__main__":
    main()
