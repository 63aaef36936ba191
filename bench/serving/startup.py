"""What importing lstmfast, loading a small model and predicting once add to NumPy's own import."""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import lstmfast as lf
from bench.harness.arena import positive
from bench.harness.report import print_row, write_json

TARGET_MILLISECONDS, TARGET_MEGABYTES = 50, 10
STAGES = ("import numpy", "import lstmfast", "lf.load", "first prediction")
# It imports nothing ahead that lstmfast would then get for free.
PROBE = """
import sys, time
marks = []
def mark():
    with open("/proc/self/status") as status:
        (peak,) = [int(line.split()[1]) for line in status if line.startswith("VmHWM")]
    marks.append([time.perf_counter() * 1e3, peak * 1024 / 1e6])
mark()
import numpy
mark()
import lstmfast
mark()
model = lstmfast.load(sys.argv[1], backend=sys.argv[2])
mark()
model(numpy.ones((1, 100, 16), "float32"))
mark()
print(marks)
"""


def resident_megabytes(process: int) -> float:
    pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench startup", description=__doc__)
    add = parser.add_argument
    add("--backend", choices=["packed", "blas"], default="packed")
    add("--repeats", type=positive, default=15, help="fresh processes (%(default)s)")
    add("--json", type=Path, metavar="FILE", help="write every sample here")
    arguments = parser.parse_args()
    # As pip does when it installs; a clone may have no bytecode yet.
    compileall.compile_dir(Path(lf.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.safetensors"
        lf.save(lf.Sequential(lf.LSTM(16, 64, seed=0), lf.Dense(64, 4, seed=0)), path)
        command = [sys.executable, "-c", PROBE, path, arguments.backend]
        marks = [json.loads(subprocess.check_output(command)) for _ in range(arguments.repeats)]
    costs = np.diff(marks, axis=1)
    print_row(f"median of {arguments.repeats} processes", "ms", "peak MB")
    rows = dict(zip(STAGES, np.median(costs, axis=0), strict=True))
    rows["added to NumPy's own"] = np.median(costs[:, 1:].sum(axis=1), axis=0)
    if arguments.backend == "packed":
        rows["target"] = TARGET_MILLISECONDS, TARGET_MEGABYTES
    for title, values in rows.items():
        print_row(title, *(f"{value:.1f}" for value in values))
    write_json(arguments.json, stages=STAGES, milliseconds_and_megabytes=costs.tolist())
