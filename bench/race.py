"""Race lstmfast against PyTorch, ONNX Runtime (ort), OpenVINO and JAX on the same work."""

import argparse
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bench.arena import Arena, Entry, Timing, add_timing_arguments, positive
from bench.cases import GATES, Case, Shape
from bench.contestants import OURS, PEERS, entrants
from bench.regimes import DEFAULT_SHAPES, REGIMES, random_shapes, suits
from bench.report import describe_machine, microseconds, print_row, times, write_json


@dataclass
class Result:
    case: Case
    threads: int
    timings: dict[str, Timing]
    share_of_limit: float

    def ratio(self, against: str | None = None) -> float | None:
        """A peer's time over ours, by default the fastest peer's; None if it did not run."""
        peers = [name for name in self.timings if name != OURS and against in (None, name)]
        return min(
            (self.timings[n].median / self.timings[OURS].median for n in peers), default=None
        )


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shapes", nargs="*", type=Shape.parse, help="each as batch,time,input,hidden[,layers]")
    add("--random", type=positive, default=0, metavar="N", help="N fresh shapes for each mode")
    add("--seed", type=int, default=0, help="of the fresh shapes")
    add("--cell", nargs="+", choices=list(GATES), default=list(GATES))
    add("--mode", nargs="+", choices=["inference", "train", "ragged", "fit"], default=["inference"])
    add("--bidirectional", action="store_true")
    add("--dtype", nargs="+", choices=["float32", "float64"], default=["float32"])
    add_timing_arguments(parser)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.race", description=__doc__)
    add_case_arguments(parser)
    add = parser.add_argument
    add("--backend", nargs="+", choices=["auto", "packed", "blas"], default=["auto"])
    add(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="with no name, lstmfast runs alone"
    )
    add("--chart", type=Path, metavar="FILE", help="draw the ratios here (.png, .svg or .pdf)")
    return parser.parse_args()


def list_cases(arguments: argparse.Namespace) -> list[Case]:
    cases = []
    for mode in arguments.mode:
        shapes = arguments.shapes + random_shapes(arguments.random, arguments.seed, mode)
        shapes = shapes or [shape for shape in DEFAULT_SHAPES if suits(shape, mode)]
        work = {"mode": "train", "shortest": 1} if mode == "ragged" else {"mode": mode}
        work["bidirectional"] = arguments.bidirectional
        choices = product(arguments.dtype, arguments.cell, shapes, arguments.backend)
        for dtype, cell, shape, backend in choices:
            cases.append(Case(shape, cell, dtype=dtype, backend=backend, **work))
    return cases


def race_cases(arena: Arena, cases: list[Case], threads: int, limits: dict) -> list[Result]:
    names = list(arena.workers)
    print()
    print_row(
        f"{threads} thread(s), µs a call", *names, "over fastest", "over pytorch", "of the limit"
    )
    results = []
    for case in cases:
        timings = arena.race({name: Entry(name, case) for name in names})
        share = case.flops() / timings[OURS].median / (1e9 * limits[case.dtype] * threads)
        result = Result(case, threads, timings, share)
        ratios = times(result.ratio()), times(result.ratio("pytorch"))
        print_row(
            str(case), *(microseconds(timings.get(n)) for n in names), *ratios, f"{share:.0%}"
        )
        results.append(result)
    return results


def summarize(results: list[Result]) -> list[dict[str, Any]]:
    """Print and return each regime's geometric mean and least ratio beside its targets."""
    summary = []
    for regime in REGIMES:
        held = [r for r in results if regime.holds(r.case) and r.ratio(regime.against)]
        if not held:
            continue
        if not summary:
            print()
            print_row("regime", "against", "cases", *GATES, "mean", "least", "target", "", width=11)
        ratios = [result.ratio(regime.against) for result in held]
        cells = {
            cell: [r.ratio(regime.against) for r in held if r.case.cell == cell] for cell in GATES
        }
        mean, least, against = geometric_mean(ratios), min(ratios), regime.against or "fastest"
        target = ["-", ""]
        if regime.mean and regime.floor:
            met = mean >= regime.mean and least >= regime.floor
            target = [f"{regime.mean} / {regime.floor}", "met" if met else "short"]
        means = [times(geometric_mean(values) if values else None) for values in cells.values()]
        print_row(
            regime.name, against, len(held), *means, times(mean), times(least), *target, width=11
        )
        summary.append({"regime": regime.name, "against": against, "mean": mean, "least": least})
    return summary


def draw_chart(results: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    raced = [result for result in results if result.ratio()]
    labels = list(dict.fromkeys(str(result.case) for result in raced))
    counts = sorted({result.threads for result in raced})
    figure = Figure(figsize=(9, 1.8 + 0.18 * len(labels) * len(counts)), layout="constrained")
    axes = figure.subplots()
    for k, threads in enumerate(counts):
        group = [result for result in raced if result.threads == threads]
        height = 0.8 / len(counts)
        rows = [labels.index(str(result.case)) - 0.4 + (k + 0.5) * height for result in group]
        ratios = [result.ratio() for result in group]
        bars = axes.barh(
            rows, [r - 1 for r in ratios], height, left=1, label=f"{threads} thread(s)"
        )
        axes.bar_label(bars, [times(ratio) for ratio in ratios], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.01)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.set(xlabel="the fastest peer's time over lstmfast's", title=title)
    axes.set_ylabel("batch, time, input, hidden")
    figure.legend(loc="outside lower center", ncols=len(counts), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    arguments = parse_arguments()
    cases = list_cases(arguments)
    names = entrants(arguments.peers, cases)
    if arguments.chart and names == [OURS]:
        raise SystemExit("--chart draws ratios, so it needs a peer that can run these cases")
    results: list[Result] = []
    for threads in arguments.threads:
        with Arena(names, threads, arguments.seconds, arguments.repeats) as arena:
            if not results:
                machine = describe_machine(arena)
                ours = arena.workers[OURS]
                limits = {t: ours.request("ask", "multiply_add_limit", t) for t in arguments.dtype}
                for dtype, limit in limits.items():
                    print(f"{dtype} multiply-add limit: {limit:.0f} GFLOP/s a core")
            results += race_cases(arena, cases, threads, limits)
    summary = summarize(results)
    rows = [vars(result) | {"ratio": result.ratio()} for result in results]
    write_json(arguments.json, machine=machine, limits=limits, results=rows, summary=summary)
    if arguments.chart:
        draw_chart(results, f"Against {', '.join(names[1:])}\n{machine['cpu']}", arguments.chart)


if __name__ == "__main__":
    main()
