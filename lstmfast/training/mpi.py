"""Ranks over mpi4py.

They meet in two ways. During an epoch each meeting is one all-reduce of one buffer, and otherwise
it is an all-gather of small objects. The way changes only at a meeting, so a rank that fails
anywhere knows where the others will wait for it, and goes there with its error. Large objects are
announced at a meeting, and broadcast in pieces after the next.
"""

from __future__ import annotations

import atexit
import collections
import math
import os
import pickle
import sys
import threading
import time
import traceback
from typing import Any, NamedTuple, Self

import numpy as np

from ..checks import Array, Arrays
from ..extras import require
from ..optimizers import Optimizer
from ..threads import (
    cpu_quotas,
    default_thread_count,
    get_num_threads,
    set_num_threads,
    usable_cores,
)
from .ranks import Ranks, Step, Value

# How long a rank waits for the others to make the same call, and to hear of its error.
ARRIVAL_SECONDS, FAILURE_SECONDS = 600.0, 30.0
# The most that one MPI call carries. Many MPIs count in 32 bits, and so fail from 2 GiB.
PIECE_BYTES = 1 << 28


class Note(NamedTuple):
    """What a rank adds to its gradients. Each has its own place in the buffer, where the others
    put zeros, and writes its float64s in pieces of 16 bits, so that any sum keeps them exactly.
    """

    loss: float = 0.0
    weight: float = 0.0
    targets: float = 0
    has_sample_weight: float = False
    windows: float = 0
    stopping: float = False
    lr: float = 0.0
    # The rank has something other than a step to share.
    interrupts: float = False


NOTE_PIECES = 4 * len(Note._fields)


def as_ranks(comm: Any) -> Ranks:
    if comm is None:
        return Ranks()
    mpi = require("mpi4py.MPI", "mpi", "comm")
    if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(f"comm must be a communicator like MPI.COMM_WORLD, got {comm!r:.80}")
    return MpiRanks(mpi, comm) if comm.size > 1 else Ranks()


class MpiRanks(Ranks):
    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self.rank, self.size = mpi, comm.rank, comm.size
        # A copy keeps our meetings apart from the caller's own.
        self._comm, request = comm.Idup()
        deadline = time.monotonic() + ARRIVAL_SECONDS
        while not request.Test():
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"rank {self.rank} waited {ARRIVAL_SECONDS:g} s for the other ranks of comm to "
                    "make the same call. If they need longer, call comm.Barrier() first"
                )
            time.sleep(1e-4)
        self._is_stepping = self._all_know_of_failure = False
        # Near a step's weight, so that weighted gradients stay in range. A power of two rounds
        # nothing, so a resumed run may choose another.
        self._unit = 1.0

    def __enter__(self) -> Self:
        self._threads = get_num_threads()
        host, cores = self._mpi.Get_processor_name(), usable_cores()
        neighbours = [theirs for name, theirs in self.share((host, cores)) if name == host]
        if self._threads == default_thread_count() and not os.environ.get("OMP_NUM_THREADS"):
            set_num_threads(fair_thread_count(cores, neighbours, cpu_quotas()))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                self.share(None)
            elif not self._all_know_of_failure:
                self._report(error)
        finally:
            set_num_threads(self._threads)
            self._comm.Free()

    def share(self, value: Value) -> list[Value]:
        # Pickling can fail, and nothing may fail between the two halves of a meeting.
        own = pickle.dumps(value)
        pickles = self._meet(own if len(own) * self.size <= PIECE_BYTES else len(own))
        if large := [rank for rank, sent in enumerate(pickles) if isinstance(sent, int)]:
            for rank in large:
                pickles[rank] = own if rank == self.rank else bytearray(pickles[rank])
            # A rank that lacks the memory says so here.
            self._meet(b"")
            for rank in large:
                for piece in _pieces(np.frombuffer(pickles[rank], np.uint8)):
                    self._comm.Bcast(piece, rank)
        return [pickle.loads(each) for each in pickles]

    def _meet(self, value: bytes | int) -> list[Any]:
        """Every rank's pickle or its size, unless one has failed."""
        values, failures = self._gather(value, None)
        if failures:
            self._all_know_of_failure = True
            rank, (summary, details) = next(iter(failures.items()))
            error = RuntimeError(f"rank {rank} failed with {summary}")
            # That rank may be ended before it has printed anything.
            error.add_note(f"On rank {rank}:\n{details}")
            raise error
        return values

    def prepare(self, trained: Arrays) -> None:
        sizes = [array.size for array in trained.values()]
        dtype = next(iter(trained.values())).dtype
        self._buffer = np.zeros(sum(sizes) + self.size * NOTE_PIECES, dtype)
        self._flat, notes = np.split(self._buffer, [sum(sizes)])
        self._notes = notes.reshape(self.size, NOTE_PIECES)
        parts = zip(trained.items(), np.split(self._flat, np.cumsum(sizes)[:-1]), strict=True)
        self._grads = {name: part.reshape(like.shape) for (name, like), part in parts}

    def join(self, step: Step, optimizer: Optimizer) -> Step:
        if not self._is_stepping:
            self._follow_weight(sum(self.share(step.weight)))
            self._is_stepping = True
        if step.grads is None:
            self._flat.fill(0)
        else:
            for name, part in self._grads.items():
                np.multiply(step.grads[name], step.weight / self._unit, out=part)
        # A schedule need not have a rate for the step after its last.
        lr = optimizer.current_lr if step.grads else math.nan
        notes = self._sum(Note(step.loss, *step[2:], lr))
        if any(note.interrupts for note in notes):
            self._is_stepping = False
            self.share(None)
            raise RuntimeError("the ranks are out of step")
        windows = int(max(note.windows for note in notes))
        if (stopping := any(note.stopping for note in notes)) or not windows:
            self._is_stepping = False
            return Step(stopping=stopping)
        _check_rates(notes)
        if not (weight := sum(note.weight for note in notes)):
            return Step(windows=windows)
        self._flat *= self._unit / weight
        self._follow_weight(weight)
        return Step(
            sum(note.loss * (note.weight / weight) for note in notes), dict(self._grads), weight,
            int(sum(note.targets for note in notes)), any(note.has_sample_weight for note in notes),
            windows,
        )  # fmt: skip

    def _follow_weight(self, weight: float) -> None:
        if weight:
            self._unit = 2.0 ** math.frexp(weight)[1]

    def _sum(self, own: Note) -> list[Note]:
        self._notes.fill(0)
        self._notes[self.rank] = np.array(own, np.float64).view(np.uint16)
        for piece in _pieces(self._buffer):
            self._comm.Allreduce(self._mpi.IN_PLACE, piece)
        return list(map(Note._make, self._notes.astype(np.uint16).view(np.float64).tolist()))

    def _gather(
        self, value: bytes | int, failure: tuple[str, str] | None
    ) -> tuple[list[bytes | int], dict[int, tuple[str, str]]]:
        if self._is_stepping:
            self._sum(Note(interrupts=True))
            self._is_stepping = False
        shared = self._comm.allgather((value, failure))
        failures = {rank: theirs for rank, (_, theirs) in enumerate(shared) if theirs}
        return [theirs for theirs, _ in shared], failures

    def _report(self, error: BaseException) -> None:
        summary = f"{type(error).__name__}: {error}"
        details = "".join(traceback.format_exception(error)).rstrip()
        # The others may never come, as when a callback has them in a collective of its own.
        watchdog = threading.Timer(FAILURE_SECONDS, self._abort, [details])
        watchdog.start()
        try:
            failures = self._gather(b"", (summary, details))[1]
        finally:
            watchdog.cancel()
        error.add_note(f"On rank {self.rank} of {self.size}.")
        for theirs, rank in {theirs: rank for rank, (theirs, _) in failures.items()}.items():
            if theirs != summary:
                error.add_note(f"Rank {rank} failed with {theirs}")

    def _abort(self, details: str) -> None:
        print(
            f"{details}\nRank {self.rank} failed, and the others did not answer within "
            f"{FAILURE_SECONDS:g} s, so it ends the job.", file=sys.stderr, flush=True,
        )  # fmt: skip
        # The launcher ends the rest. MPI_Abort is not safe beside a waiting thread everywhere.
        os._exit(1)


def _pieces(buffer: Array) -> list[Array]:
    count = PIECE_BYTES // buffer.itemsize
    return [buffer[start : start + count] for start in range(0, len(buffer), count)]


def _check_rates(notes: list[Note]) -> None:
    rates = [(rank, note.lr) for rank, note in enumerate(notes) if note.weight]
    for rank, rate in rates[1:]:
        if not math.isclose(rate, rates[0][1]):
            raise ValueError(
                f"all ranks must have the same lr, got {rates[0][1]} on rank {rates[0][0]} and "
                f"{rate} on rank {rank}: a callback that changes it must do so on every rank"
            )


def fair_thread_count(cores: set[int], neighbours: list[set[int]], quotas: list[float]) -> int:
    """A rank's part of its cores, given those of each rank on the machine, itself included."""
    users = collections.Counter(core for theirs in neighbours for core in theirs)
    parts = [math.fsum(1 / users[core] for core in cores), *(q / len(neighbours) for q in quotas)]
    return max(1, math.floor(min(parts) + 1e-9))


@atexit.register
def _end_job_after_uncaught_error() -> None:
    """mpi4py would wait in MPI_Finalize for ranks that are waiting for this one.

    Registered at import, since the error may come before the first `fit`, while reading the data.
    """
    mpi, is_interactive = sys.modules.get("mpi4py.MPI"), hasattr(sys, "ps1")
    if mpi is None or is_interactive or not hasattr(sys, "last_value"):
        return
    if mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        require("mpi4py.run", "mpi", "comm").set_abort_status(1)
