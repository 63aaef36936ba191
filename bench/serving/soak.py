"""Send the example service a mix of requests on loopback; check every answer and its memory."""

import argparse
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

import lstmfast as lf
from bench.harness.arena import positive
from bench.harness.report import print_row, write_json
from bench.serving.service import Client, a_client_of_each_worker, serving
from bench.serving.startup import resident_megabytes

FEATURES, LONGEST = 6, 24
ROUNDS = 10
CLIENTS_PER_WORKER = 2
# Abandoned streams are expired several times in a run, and never fill the table.
IDLE_SECONDS = 5
FLAT_MEGABYTES = 2


def is_expiry(status: int, touched: float) -> bool:
    """A stream may rightly be gone, if the machine stalled for that long."""
    return status == 404 and time.monotonic() - touched >= IDLE_SECONDS


class User:
    """Checks each reply against a prefix of a whole sequence's output, computed in this process."""

    def __init__(self, client: Client, x: np.ndarray, y: np.ndarray, seed: int) -> None:
        self.client, self.x, self.y = client, x.tolist(), y
        self.rng, self.counts = np.random.default_rng(seed), Counter[str]()

    def visit(self, requests: int) -> None:
        """Send exactly this many."""
        self.left = requests
        while self.left:
            self.rng.choice([self.predict, self.stream, self.blunder], p=[0.7, 0.2, 0.1])()

    def ask(self, kind: str, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        self.left -= 1
        self.counts[kind] += 1
        return self.client.ask(method, path, body)

    def check(self, outputs: Any, expected: np.ndarray) -> None:
        same = np.shape(outputs) == expected.shape and np.allclose(outputs, expected, 0, 1e-5)
        self.counts["wrong"] += not same

    def predict(self) -> None:
        picks = self.rng.integers([0, 1], [len(self.x), LONGEST + 1], (self.rng.integers(1, 5), 2))
        body = {"sequences": [self.x[row][:length] for row, length in picks]}
        status, reply = self.ask("predict", "POST", "/predict", body)
        outputs = reply["outputs"] if status == 200 else repeat(None)
        for output, (row, length) in zip(outputs, picks, strict=status == 200):
            self.check(output, self.y[row, :length])

    def stream(self) -> None:
        """Some move to a new stream by their state, and some are left to expire."""
        row, done, path, state = self.rng.integers(len(self.x)), 0, None, None
        while self.left and done < LONGEST:
            if path is None:
                touched = time.monotonic()
                status, reply = self.ask("open", "POST", "/streams", {"state": state})
                self.counts["wrong"] += status != 201
                path = f"/streams/{reply['id']}" if status == 201 else None
                continue
            end = done + self.rng.integers(1, 9)
            body = {"steps": self.x[row][done:end], "return_state": True}
            asked = time.monotonic()
            status, reply = self.ask("feed", "POST", path, body)
            if is_expiry(status, touched):
                path = None
                continue
            self.check(reply["outputs"] if status == 200 else None, self.y[row, done:end])
            if status != 200:
                return
            done, state, touched = end, reply["state"], asked
            path = path if self.rng.random() < 0.9 else None
        if self.left and path and self.rng.random() < 0.5:
            status = self.ask("close", "DELETE", path)[0]
            self.counts["wrong"] += status != 204 and not is_expiry(status, touched)

    def blunder(self) -> None:
        bodies = [b"{", {"sequences": [[[1.0]]]}, {"sequences": [[[np.nan] * FEATURES]]}]
        body = bodies[self.rng.integers(len(bodies))]
        self.counts["wrong"] += self.ask("bad", "POST", "/predict", body)[0] != 422


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench soak", description=__doc__)
    parser.add_argument("--requests", type=positive, default=100_000, help="(%(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every sample here")
    arguments = parser.parse_args()
    model = lf.Sequential(lf.LSTM(FEATURES, 32, seed=0), lf.Dense(32, 3, seed=0))
    x = np.random.default_rng(0).standard_normal((500, LONGEST, FEATURES)).round(3)
    y = model(x)[0]
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.safetensors")
        lf.save(model, path)
        port = stack.enter_context(serving(path, idle_seconds=IDLE_SECONDS))
        users = []
        for _ in range(CLIENTS_PER_WORKER):
            workers = stack.enter_context(a_client_of_each_worker(port))
            for client in workers.values():
                users.append(User(client, x, y, len(users)))
        pool = stack.enter_context(ThreadPoolExecutor(len(users)))
        shares = np.diff(np.linspace(0, arguments.requests, ROUNDS * len(users) + 1).astype(int))
        print_row("requests", "wrong", *(f"worker {k + 1}, MB" for k in range(len(workers))))
        began, memory = time.monotonic(), []
        for share in shares.reshape(ROUNDS, -1):
            list(pool.map(User.visit, users, share))
            counts = sum((user.counts for user in users), Counter())
            wrong = counts.pop("wrong", 0)
            memory.append([resident_megabytes(worker) for worker in workers])
            print_row(f"{counts.total():,}", wrong, *(f"{size:.1f}" for size in memory[-1]))
    # The first rounds start the threads and fill the table of streams.
    growth = float(np.max(np.array(memory[2:]) - memory[1]))
    print(f"{dict(counts)} in {time.monotonic() - began:.0f} s")
    print(f"{wrong} wrong answers; a worker grew by {growth:.2f} MB at most after the first fifth")
    write_json(arguments.json, counts=counts, wrong=wrong, megabytes=memory, growth=growth)
    if wrong or growth > FLAT_MEGABYTES:
        raise SystemExit(f"failed: expected no wrong answer and under {FLAT_MEGABYTES} MB")
