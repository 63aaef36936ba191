"""A contestant's process: builds the work it is sent and times it on request."""

import os
import sys
import timeit
import traceback
import tracemalloc
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from bench.cases.recurrent import Arrays, Case, Work
from bench.contestants import CONTESTANTS, Variant
from bench.harness.memory import peak_resident_bytes

_PROBE_SECONDS = 0.002
_PROBE_ROUNDS = 3
_HOPELESS = 1.3  # A variant this much slower than the best is not probed again.


def _seconds_per_call(variant: Variant, calls: int) -> float:
    with variant.context():
        return timeit.timeit(variant.call, number=calls) / calls


class Stopwatch:
    """The requests that a contestant's process answers."""

    def __init__(self, contestant: str, threads: int) -> None:
        self.module = import_module(f"bench.contestants.{CONTESTANTS[contestant].module}")
        self.threads = threads
        self.variants: dict[str, Variant] = {}

    def ask(self, function: str, *arguments: Any) -> Any:
        return getattr(self.module, function)(*arguments)

    def clear(self) -> None:
        self.variants.clear()

    def prepare(self, label: str, case: Work, want_results: bool) -> tuple[str, float, Any]:
        """Keep the fastest variant; give its name, its seconds and its first call's results."""
        variants = self.ask(case.builder, case, self.threads)
        results, best = {}, {}
        for name, variant in variants.items():
            with variant.context():
                output = variant.call()
                if want_results:
                    # Some variants write every call's output to the same buffer.
                    results[name] = {k: v.copy() for k, v in variant.results(output).items()}
            del output
            best[name] = _seconds_per_call(variant, 1)
        for _ in range(_PROBE_ROUNDS):
            close = [name for name in best if best[name] < _HOPELESS * min(best.values())]
            for name in best:
                if best[name] < _PROBE_SECONDS or (name in close and len(close) > 1):
                    calls = max(1, int(_PROBE_SECONDS / best[name]))
                    best[name] = min(best[name], _seconds_per_call(variants[name], calls))
        fastest = min(best, key=best.__getitem__)
        self.variants[label] = variants[fastest]
        return fastest, best[fastest], results.get(fastest)

    def adopt(self, label: str, function: str, *arguments: Any) -> None:
        """Keep the one variant that a function of the contestant builds, without running it."""
        self.variants[label] = self.ask(function, *arguments, self.threads)

    def sample(self, label: str, calls: int, warm_up_calls: int = 0) -> float:
        if warm_up_calls:
            _seconds_per_call(self.variants[label], warm_up_calls)
        return _seconds_per_call(self.variants[label], calls)

    def results(self, label: str) -> Arrays:
        return self.variants[label].results(None)

    def weigh(self, case: Case, variant: str) -> int:
        return peak_resident_bytes(
            lambda own: self.module.variants(own, self.threads), case, variant
        )

    def peak_bytes(self, case: Case) -> int:
        """The peak of a first call, beyond the arrays it returns. Later calls reuse workspaces."""
        (variant,) = self.module.variants(case, self.threads).values()
        tracemalloc.start()
        output = variant.call()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak - sum(array.nbytes for array in variant.results(output).values())


def serve(contestant: str, threads: int, connection: Connection) -> None:
    if hasattr(os, "sched_setaffinity"):
        # Before the import: JAX sizes its pool from the affinity, and has no other limit.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    stopwatch = Stopwatch(contestant, threads)
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((getattr(stopwatch, method)(*arguments), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), Connection(int(sys.argv[3])))
