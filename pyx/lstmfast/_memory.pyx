"""Aligned workspaces, recycled because fresh pages cost more than a small model's arithmetic."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport free
from posix.stdlib cimport posix_memalign

from ._runtime cimport nanoseconds


cdef extern from "Python.h":
    int PyTraceMalloc_Track(unsigned int domain, uintptr_t address, size_t size)
    int PyTraceMalloc_Untrack(unsigned int domain, uintptr_t address)

cdef extern from *:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define prefer_huge_pages(data, size) madvise(data, size, MADV_HUGEPAGE)
    #else
    #define prefer_huge_pages(data, size)
    #endif
    """
    void prefer_huge_pages(void *data, size_t size)

# AddressSanitizer must be told that an idle block, and the slack of a recycled one, are not in use.
cdef extern from *:
    """
    #ifdef __SANITIZE_ADDRESS__
    #include <sanitizer/asan_interface.h>
    #define mark_in_use(data, used, size) \\
        (ASAN_POISON_MEMORY_REGION(data, size), ASAN_UNPOISON_MEMORY_REGION(data, used))
    #else
    #define mark_in_use(data, used, size)
    #endif
    """
    void mark_in_use(void *data, size_t used, size_t size)

cdef enum:
    TRACE_DOMAIN = 0x6C66
    ALIGNMENT = 128
    HUGE_PAGE = 2 << 20
    MAX_IDLE_BLOCKS = 64
    # Up to this much is always kept.
    IDLE_BYTES = 8 << 20
    # And up to this much while a loop, such as training, keeps coming back for more.
    RECURRING_IDLE_BYTES = 512 << 20
    RECURRENCE_NANOSECONDS = 1_000_000_000

cdef struct Idle:
    char *data
    size_t size
    int64_t since

# Held around every use of the variables below.
cdef object guard = object()
# Oldest first.
cdef Idle idle[MAX_IDLE_BLOCKS]
cdef int idle_count = 0
cdef size_t idle_bytes = 0
cdef int64_t last_overflow = -RECURRENCE_NANOSECONDS


cdef Idle remove_idle(int index) noexcept:
    global idle_count, idle_bytes
    cdef Idle removed = idle[index]
    idle_count -= 1
    idle_bytes -= removed.size
    for index in range(index, idle_count):
        idle[index] = idle[index + 1]
    return removed


cdef void add_idle(char *data, size_t size, size_t budget) noexcept:
    global idle_count, idle_bytes, last_overflow
    cdef int64_t now = nanoseconds()
    if idle_bytes + size > IDLE_BYTES:
        last_overflow = now
    if size > budget:
        free(data)
        return
    while idle_count == MAX_IDLE_BLOCKS or idle_bytes + size > budget or (
        idle_bytes > IDLE_BYTES and now - idle[0].since > RECURRENCE_NANOSECONDS
    ):
        free(remove_idle(0).data)
    idle[idle_count] = Idle(data, size, now)
    idle_count += 1
    idle_bytes += size


cdef class Block:
    def __getbuffer__(self, Py_buffer *view, int flags):
        """NumPy asks this before it makes an array in the block writeable again."""
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __dealloc__(self):
        if self.data == NULL:
            return
        PyTraceMalloc_Untrack(TRACE_DOMAIN, <uintptr_t>self.data)
        mark_in_use(self.data, 0, self.capacity)
        with cython.critical_section(guard):
            add_idle(
                self.data, self.capacity, RECURRING_IDLE_BYTES if self.recurring else IDLE_BYTES
            )


cdef int fill(Block block, size_t needed) except -1:
    """With the idle memory that fits best, or else with fresh memory."""
    cdef int index, best = -1
    cdef void *data = NULL
    block.recurring = nanoseconds() - last_overflow < RECURRENCE_NANOSECONDS
    for index in range(idle_count):
        if needed <= idle[index].size <= needed + needed // 2:
            if best < 0 or idle[index].size <= idle[best].size:
                best = index
    if best >= 0:
        block.capacity = idle[best].size
        block.data = remove_idle(best).data
    else:
        while posix_memalign(&data, HUGE_PAGE if needed >= HUGE_PAGE else ALIGNMENT, needed):
            if idle_count == 0:
                raise MemoryError(f"cannot allocate a workspace of {needed} bytes")
            free(remove_idle(0).data)
        if needed >= HUGE_PAGE:
            prefer_huge_pages(data, needed)
        block.data, block.capacity = <char *>data, needed
    return 0


cdef Block take_block(Py_ssize_t size):
    cdef Block block = Block.__new__(Block)
    cdef size_t needed = max(size, <Py_ssize_t>ALIGNMENT)
    with cython.critical_section(guard):
        fill(block, needed)
    PyTraceMalloc_Track(TRACE_DOMAIN, <uintptr_t>block.data, needed)
    mark_in_use(block.data, size, block.capacity)
    block.size = size
    return block
