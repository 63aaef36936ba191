from ._program cimport Graph
from ._runtime cimport Split


cdef struct Work:
    Py_ssize_t directions, sequences, steps
    # The steps of all sequences together.
    Py_ssize_t rows
    bint training, by_strips

cdef struct Plan:
    # Each direction's sequences are dealt to `parts` lanes, which never wait for each other. A
    # lane's units are cut into `slices`, whose threads meet once a phase.
    int parts, slices, threads
    # A lane takes up to `group_size` sequences at a time, and up to `chunk_rows` of their steps.
    Py_ssize_t group_size, chunk_rows
    # The most strips in a tile, and whether steps overlap (loop/overlap.pxi).
    int widest
    bint overlaps
    # Whether the program's fused kernel runs the steps.
    bint fuses
    # Whether two threads take the one lane's chunks by turns (loop/turns.pxi).
    bint takes_turns
    double cycles

cdef enum:
    MAX_CHUNK_ROWS = 512

cdef Plan plan_work(const Graph *graph, Work work, int threads, Split split) noexcept nogil
