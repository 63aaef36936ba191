"""Time `fit` on MPI ranks and a grid search on Dask workers, all on this machine."""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import lstmfast as lf
from bench.cases.recurrent import Shape
from bench.harness.arena import Timing, positive
from bench.harness.report import microseconds, print_row, times, write_json

SHAPES = [Shape(32, 100, 8, 64), Shape(64, 100, 128, 256), Shape(64, 35, 512, 512, 2)]
# Ranks, and threads for each. All do the same work: the ranks divide each batch.
LAYOUTS = {"1 thread": (1, 1), "2 threads": (1, 2), "2 ranks": (2, 1)}
MACHINES = 16
# Assumed, not measured: a message's latency in seconds, and a link's bytes a second each way.
NETWORKS = {"10 Gb/s": (50e-6, 10e9 / 8), "100 Gb/s": (5e-6, 100e9 / 8)}
TIMEOUT_SECONDS = 600


def network(shape: Shape) -> lf.Sequential:
    body = lf.LSTM(shape.input, shape.hidden, shape.layers, seed=0)
    return lf.Sequential(body, lf.Dense(shape.hidden, 1, seed=0))


def count_weights(shape: Shape) -> int:
    return sum(array.size for array in network(shape).parameters().values())


def time_as_rank(shapes: list[Shape], seconds: float) -> None:
    """Print the mean time of an update, and the trained model's loss, for each shape."""
    from mpi4py import MPI

    world, results = MPI.COMM_WORLD, []
    for shape in shapes:
        rng = np.random.default_rng(0)
        x = rng.standard_normal((shape.batch, shape.time, shape.input), np.float32)
        y, model = x[..., :1], network(shape)
        batch = tuple(np.ascontiguousarray(a[world.rank :: world.size]) for a in (x, y))
        options = {"optimizer": lf.Adam(model), "progress": False, "comm": world}
        lf.fit(model, [batch] * 2, **options)
        loss = lf.evaluate(model, x, y)
        # At about 100 GFLOP/s, so that every layout makes the same number.
        updates = max(3, round(seconds * 1e11 / (6 * count_weights(shape) * y.size)))
        history = lf.fit(model, [batch] * updates, **options)
        results.append((history["seconds"][0] / updates, loss))
    if not world.rank:
        print(json.dumps(results))


def time_layouts(shapes: list[Shape], seconds: float, repeats: int) -> list[dict[str, Timing]]:
    timings = [{name: Timing(name, None, []) for name in LAYOUTS} for _ in shapes]
    program = [sys.executable, "-m", "bench", "distributed", "rank", "--seconds", str(seconds)]
    for _ in range(repeats):
        losses = []
        for name, (ranks, threads) in LAYOUTS.items():
            limits = {"OMP_NUM_THREADS": str(threads), "MPIEXEC_TIMEOUT": str(TIMEOUT_SECONDS)}
            output = subprocess.check_output(
                ["mpiexec", "-n", str(ranks), *program, "--shapes", *map(str, shapes)],
                env={"UCX_TLS": "self,sm"} | os.environ | limits, cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS + 10,
            )  # fmt: skip
            each, own_losses = zip(*json.loads(output.splitlines()[-1]), strict=True)
            losses.append(own_losses)
            np.testing.assert_allclose(own_losses, losses[0], rtol=1e-3, err_msg=name)
            for row, sample in zip(timings, each, strict=True):
                row[name].samples.append(sample)
    return timings


def all_reduce_seconds(size: int, messages: float, latency: float, bandwidth: float) -> float:
    """A reduce-scatter and then an all-gather, which each send all but one machine's part."""
    return 2 * messages * latency + 2 * (MACHINES - 1) / MACHINES * size / bandwidth


def report_ranks(shapes: list[Shape], timings: list[dict[str, Timing]]) -> None:
    print_row("measured: µs an update", *LAYOUTS, "threads' gain", "ranks' gain")
    for shape, row in zip(shapes, timings, strict=True):
        one, *others = (timing.median for timing in row.values())
        gains = (times(one / other) for other in others)
        print_row(str(shape), *map(microseconds, row.values()), *gains)
    print_row(f"\ncalculated: µs on {MACHINES} machines", "MB", "ring", "Rabenseifner", "gain")
    for shape, row in zip(shapes, timings, strict=True):
        size, step = 4 * count_weights(shape), row["2 threads"].median
        for name, link in NETWORKS.items():
            ring = all_reduce_seconds(size, MACHINES - 1, *link)
            halving = all_reduce_seconds(size, math.log2(MACHINES), *link)
            print_row(
                f"{shape} on each, {name}", f"{size / 1e6:.2f}", f"{ring * 1e6:,.0f}",
                f"{halving * 1e6:,.0f}", times(MACHINES * step / (step + halving)),
            )  # fmt: skip


def time_searches(samples: int, epochs: int, repeats: int) -> dict[str, Timing]:
    """On clusters that have been started and used once. The refit is left out."""
    import joblib
    from distributed import Client

    from examples.dask_search import grid_search, local_cluster, waves

    data, search = waves(samples), grid_search(epochs).set_params(refit=False)
    timings, scores = {}, []

    def measure(name: str) -> None:
        grid_search(1).fit(*waves(30))
        timings[name] = Timing(name, None, [])
        for _ in range(repeats):
            began = time.perf_counter()
            scores.append(search.fit(*data).cv_results_["mean_test_score"])
            timings[name].samples.append(time.perf_counter() - began)
            np.testing.assert_array_equal(scores[-1], scores[0])
        gain = timings["serial"].median / timings[name].median
        print_row(name, microseconds(timings[name]), times(gain), width=18)

    lf.set_num_threads(1)
    print_row("measured: a search of 24 fits", "µs", "gain", width=18)
    measure("serial")
    for workers in 1, 2:
        with local_cluster(workers) as cluster, Client(cluster), joblib.parallel_config("dask"):
            measure(f"{workers} Dask worker(s)")
    with joblib.parallel_config("loky", n_jobs=2):
        measure("2 processes of joblib's own")
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench distributed", description=__doc__)
    add = parser.add_argument
    add("part", choices=["mpi", "dask", "rank"], help="rank is what mpi starts")
    add("--shapes", nargs="+", type=Shape.parse, default=SHAPES, help="mpi: as in `bench race`")
    add("--seconds", type=float, default=0.4, help="mpi: roughly, for each sample (%(default)s)")
    add("--samples", type=positive, default=600, help="dask: series (%(default)s)")
    add("--epochs", type=positive, default=10, help="dask: of each fit (%(default)s)")
    add("--repeats", type=positive, default=3, help="samples of each time (%(default)s)")
    add("--json", type=Path, metavar="FILE", help="write every sample here")
    arguments = parser.parse_args()
    if arguments.part == "rank":
        time_as_rank(arguments.shapes, arguments.seconds)
    elif arguments.part == "mpi":
        timings = time_layouts(arguments.shapes, arguments.seconds, arguments.repeats)
        report_ranks(arguments.shapes, timings)
        write_json(arguments.json, shapes=arguments.shapes, timings=timings)
    else:
        searches = time_searches(arguments.samples, arguments.epochs, arguments.repeats)
        write_json(arguments.json, timings=searches)
