"""Peak memory as Linux counts it, which sees every library's native allocations alike."""

import ctypes
import gc
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

from bench.cases.recurrent import Case
from bench.contestants import Variant

Builder = Callable[[Case], dict[str, Variant]]


def _status_bytes(*names: str) -> list[int]:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return [1024 * int(fields[name].split()[0]) for name in names]


def _return_free_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _call(variant: Variant) -> None:
    with variant.context():
        variant.call()


def _measure(build: Builder, case: Case, name: str) -> int:
    tiny = case.shape._replace(input=2, hidden=2, time=min(case.shape.time, 2))
    _call(build(replace(case, shape=tiny))[name])  # Starts the library, and its compiler if any.
    _return_free_memory()
    (before,) = _status_bytes("RssAnon")
    variant = build(case)[name]
    _call(variant)
    _return_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of building and compiling.
    _call(variant)
    _call(variant)
    peak, *code = _status_bytes("VmHWM", "RssFile", "RssShmem")
    return max(peak - sum(code) - before, 0)


def peak_resident_bytes(build: Builder, case: Case, name: str) -> int:
    """What a variant's weights, inputs, outputs and workspaces add to a started library.

    It runs in a fork, which holds no pool from an earlier case if this process has run none.
    """
    gc.freeze()  # Collections in the child would copy every page of the imports.
    context = get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(_measure(build, case, name)))
    child.start()
    theirs.close()
    child.join()
    if child.exitcode:
        raise RuntimeError(f"{case}: measuring memory ended with status {child.exitcode}")
    return ours.recv()
