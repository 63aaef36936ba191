"""The kernel tables and the thread team, which every other extension shares."""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY

from kernels cimport LF_DOT, LF_FLOATS, LF_INT8, LF_INT16, lf_should_stop

import threading


cdef extern from "team.h" nogil:
    const int lf_has_openmp
    enum:
        LF_MAX_CORES

    ctypedef struct lf_team_settings:
        bint was_forked, waits_passively
        size_t stack_bytes

    int lf_team_setup(lf_team_settings settings)
    int lf_bound_cores(int *cores)
    void lf_set_thread_limit(int threads)
    int lf_cap_own_threads(int threads)
    int lf_thread_limit()
    void lf_run_team(lf_task task, void *job, int wanted, double cycles, waiting_task waiting)

cdef extern from "watch.h" nogil:
    lf_watch *lf_start_watcher(
        lf_watcher *watcher, int (*is_interrupted)(void *) noexcept nogil, void *context,
        double step_cycles,
    )

cdef extern from "paths.h" nogil:
    void lf_record_path(lf_path path)
    unsigned lf_pop_paths()

cdef extern from "dispatch.h":
    enum:
        LF_MAX_ISAS

    ctypedef struct lf_isa:
        const lf_kernels *float32
        const lf_kernels *float64
        bint has_dot

    int lf_supported_isas(lf_isa *found)


# Waking a thread for less work than this costs more than it saves.
cdef double CYCLES_PER_THREAD = 60e3

cdef lf_isa isas[LF_MAX_ISAS]
cdef int isa_count = lf_supported_isas(isas)
cdef lf_isa chosen = isas[isa_count - 1]
cdef Split split = PLANNED
cdef long disbanding = 0
cdef bint dot_allowed = True

HAS_OPENMP = bool(lf_has_openmp)
# In the order of paths.h.
PATHS = (
    "team",  # Several threads ran a task.
    "team refused",  # A task wanted several threads, and ran on one.
    "relay",  # The relay thread started the team.
    "ranges",  # Threads shared the items of `run_ranges`.
    "lanes",  # Threads shared a pass by directions or sequences.
    "slices",  # Threads shared a pass by units.
    "disbanding",  # Threads that shared units left the rest to one of them.
    "rerun",  # That one ran the chunk again.
    "turns",  # Two threads took a pass's chunks by turns.
    "fused",  # One kernel ran a small cell's product and its equations.
    "read in place",  # A product read the caller's rows without a copy.
    "written in place",  # A product wrote to them without one.
    "overlap",  # One pass over the weights served two steps.
    "unit blocks",  # A phase took its units a block at a time.
    "blas blocks",  # A product was cut to the size that OpenBLAS does not repack.
    "blas rows",  # A product went through gemv, row by row.
    "look-up",  # The sums of a folded embedding were looked up.
    "mixed",  # A product of training was taken in int16.
    "minimal filtering",  # A convolution took Winograd's tiles.
)


cdef const lf_kernels *kernels_for(Py_ssize_t itemsize, str isa=None) except NULL:
    if itemsize != 4 and itemsize != 8:
        raise TypeError(f"kernels exist for float32 and float64, got {itemsize}-byte elements")
    cdef lf_isa tables = chosen if isa is None else named_isa(isa)
    return tables.float32 if itemsize == 4 else tables.float64


cdef lf_isa named_isa(name) except *:
    names = available_isas()
    if name not in names:
        raise ValueError(f"the instruction set must be one of {names} on this CPU, got {name!r}")
    return isas[<int>names.index(name)]


def available_isas():
    """The instruction sets that this CPU can run, slowest first."""
    return [isas[index].float32.isa.decode() for index in range(isa_count)]


def current_isa():
    return chosen.float32.isa.decode()


def use_isa(name):
    """Choose the instruction set of the layers that are built from now on."""
    global chosen
    chosen = named_isa(name)


def allow_dot_products(bint allowed):
    """False multiplies integers as a CPU without VNNI or NEON's dot product does."""
    global dot_allowed
    dot_allowed = allowed


cdef bint has_dot(const lf_kernels *kernels) noexcept nogil:
    cdef int index
    for index in range(isa_count):
        if isas[index].float32 == kernels:
            return dot_allowed and isas[index].has_dot
    return False


def multiply_add_limit(dtype="float32"):
    """One core's measured peak in billions of operations a second, also for int16 and int8."""
    from numpy import dtype as as_dtype
    cdef int itemsize = as_dtype(dtype).itemsize, kind = LF_FLOATS
    cdef const lf_kernels *kernels = kernels_for(max(itemsize, 4))
    if itemsize < 4:
        kind = (LF_INT8 if itemsize == 1 else LF_INT16) + LF_DOT * has_dot(kernels)
    cdef double best = 0, count
    cdef int64_t began
    with nogil:
        for _ in range(20):
            began = nanoseconds()
            count = kernels.saturate(kind, 500_000) * (kernels.itemsize // itemsize)
            best = max(best, 2 * count / (nanoseconds() - began))
    return best


def start(bint was_forked, bint waits_passively, size_t stack_bytes):
    if lf_team_setup(lf_team_settings(was_forked, waits_passively, stack_bytes)):
        raise MemoryError("cannot register the handlers for fork and for a thread's end")


def bound_cores():
    """The cores to which OpenMP binds threads. Empty unless the environment asks for that."""
    cdef int cores[LF_MAX_CORES]
    return {cores[index] for index in range(lf_bound_cores(cores))}


def set_thread_limit(int threads):
    lf_set_thread_limit(max(threads, 1))


def cap_own_threads(int threads):
    """Lower the limit for the calling thread alone, or with 0 lift that. Returns the cap before."""
    return lf_cap_own_threads(max(threads, 0))


def get_thread_limit():
    return lf_thread_limit()


def force_split(name):
    """Use every thread, by "rows" or by "units", on work of any size and under any load.

    None lets the planner pick.
    """
    global split
    split = {None: PLANNED, "rows": BY_ROWS, "units": BY_UNITS}[name]


def force_disbanding(long meeting):
    """Threads that share units disband at this meeting: never if it is -1, and if 0 on a stall."""
    global disbanding
    disbanding = meeting


def pop_paths():
    """The names of the special paths that any thread has taken since this was last called."""
    cdef unsigned taken = lf_pop_paths()
    return {name for index, name in enumerate(PATHS) if taken >> index & 1}


cdef void record_path(lf_path path) noexcept nogil:
    lf_record_path(path)


cdef long forced_disbanding() noexcept nogil:
    return disbanding


cdef int thread_limit() noexcept nogil:
    return lf_thread_limit()


cdef Split forced_split() noexcept nogil:
    return split


cdef void run_team(
    lf_task task, void *job, int wanted, double cycles, waiting_task while_waiting
) noexcept nogil:
    lf_run_team(task, job, wanted, cycles if split == PLANNED else INFINITY, while_waiting)


cdef struct Ranges:
    range_task task
    void *job
    Py_ssize_t count
    lf_watch *watch


cdef void run_own_range(void *job, int member, int members) noexcept nogil:
    cdef Ranges *ranges = <Ranges *>job
    cdef Py_ssize_t count = ranges.count
    if member:
        lf_record_path(LF_RANGES)
    ranges.task(ranges.job, count * member // members, count * (member + 1) // members)


cdef void poll_ranges(void *job) noexcept nogil:
    lf_should_stop((<Ranges *>job).watch, 0)


cdef int threads_for(Py_ssize_t count, double cycles) noexcept nogil:
    """The threads that `count` items merit, which take about `cycles` in all."""
    cdef double threads = min(count, lf_thread_limit())
    if split == PLANNED:
        threads = min(threads, cycles / CYCLES_PER_THREAD)
    return max(<int>threads, 1)


cdef void run_ranges(range_task task, void *job, Py_ssize_t count, double cycles) noexcept nogil:
    """Share `count` items, which take about `cycles` in all, among the threads that they merit.

    The team varies with the machine's load, so an item's result must not depend on its range.
    """
    run_watched_ranges(task, job, count, cycles, NULL)


cdef void run_watched_ranges(
    range_task task, void *job, Py_ssize_t count, double cycles, lf_watch *watch
) noexcept nogil:
    """For a task that polls `watch`. The caller goes on polling it when its own range is done."""
    cdef Ranges ranges = Ranges(task, job, count, watch)
    if count:
        run_team(run_own_range, &ranges, threads_for(count, cycles), cycles, poll_ranges)


cdef int run_signal_handlers(void *interruption) noexcept with gil:
    try:
        PyErr_CheckSignals()
    except BaseException as error:
        (<Interruption>interruption).error = error
        return True
    return False


cdef class Interruption:
    """Runs signal handlers during one compiled call, which stops if a handler raises an error."""

    cdef lf_watch *watch(self, double cycles, double step_cycles) except? NULL:
        """For the call to poll. NULL if it is short, or on a thread that gets no signals."""
        if cycles < CYCLES_WORTH_INTERRUPTING:
            return NULL
        if threading.current_thread() is not threading.main_thread():
            return NULL
        return lf_start_watcher(&self.watcher, run_signal_handlers, <void *>self, step_cycles)

    cdef int check(self) except -1:
        """After the call, raise the error that stopped it."""
        if self.error is not None:
            raise self.error
        return 0
