"""The backend that multiplies through SciPy's BLAS. It is imported on first use, as that is slow.

OpenBLAS has threads of its own that know nothing of our team. So while any call of ours runs, BLAS
is held to one thread, and each member of the team multiplies its own share.
"""

import ctypes
import os
import re
from _thread import RLock

from scipy.linalg import cython_blas
from threadpoolctl import ThreadpoolController

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer

from kernels cimport lf_kernels, lf_product

from ._runtime cimport LF_BLAS_BLOCKS, LF_BLAS_ROWS, record_path
from ._weights cimport Backend


cdef extern from "fork_gate.h" nogil:
    unsigned lf_delay_fork()
    void lf_allow_fork(unsigned gate)
    int lf_guard_forks()

# On these processors OpenBLAS multiplies a small product straight from its operands. A larger one
# has its weights repacked at every call, which for a few rows takes longer than the arithmetic.
SMALL_PRODUCT_KERNELS = {"SkylakeX", "Cooperlake", "SapphireRapids"}
cdef enum:
    SMALL_PRODUCT = 1_000_000
    BLOCK_DEPTH = 256
    BLOCK_WIDTH_BYTES = 256
    # Elsewhere, repacking pays only for more rows than this.
    FEW_ROWS = 12
    CACHED_BYTES = 256 << 10

ctypedef fused real:
    float
    double

ctypedef void (*gemm_routine)(
    char *, char *, int *, int *, int *, void *, void *, int *, void *, int *, void *, void *, int *
) noexcept nogil
ctypedef void (*gemv_routine)(
    char *, int *, int *, void *, void *, int *, void *, int *, void *, void *, int *
) noexcept nogil
GEMM_ARGUMENTS = "char char int int int real real int real int real real int"
GEMV_ARGUMENTS = "char int int real real int real int real real int"


cdef void *find_routine(str name, str expected) except NULL:
    """Looked up when SciPy is loaded, so that one build suits every version of it.

    SciPy can be built with 64-bit BLAS integers, and would then read past each of ours.
    """
    capsule = cython_blas.__pyx_capi__[name]
    cdef const char *signature = PyCapsule_GetName(capsule)
    declared = re.sub(r"\w+cython_blas_[sd]\b", "real", signature.decode())
    found = " ".join(re.findall(r"(\w+) \*", declared))
    if found != expected:
        raise ImportError(
            f'backend="blas" needs a SciPy whose BLAS takes 32-bit integers, as those on PyPI do, '
            f'but its {name} takes ({found}): install such a SciPy, or pass backend="packed"'
        )
    return PyCapsule_GetPointer(capsule, signature)


cdef gemm_routine sgemm = <gemm_routine>find_routine("sgemm", GEMM_ARGUMENTS)
cdef gemm_routine dgemm = <gemm_routine>find_routine("dgemm", GEMM_ARGUMENTS)
cdef gemv_routine sgemv = <gemv_routine>find_routine("sgemv", GEMV_ARGUMENTS)
cdef gemv_routine dgemv = <gemv_routine>find_routine("dgemv", GEMV_ARGUMENTS)
# MKL's limit belongs to each thread, so each sets its own. This returns the limit before.
ctypedef int (*own_limit_routine)(int limit) noexcept nogil
cdef own_limit_routine swap_own_limit = NULL
MKL_OWN_LIMIT = "MKL_Set_Num_Threads_Local"


cdef void gemm(const lf_product *product, int columns, real beta) noexcept nogil:
    """Row-major out = left · right + beta · out, which BLAS sees as outᵀ = rightᵀ · leftᵀ."""
    cdef int rows = product.rows, depth = product.depth, step = 1
    cdef bint left_by_rows = product.left_depth_stride == sizeof(real)
    cdef char *plain = b"N"
    cdef char *left_form = plain if left_by_rows else <char *>b"T"
    cdef int left_stride = max(product.left.stride, product.left_depth_stride) // sizeof(real)
    cdef int right_stride = product.right.depth_stride // sizeof(real)
    cdef int out_stride = product.out.stride // sizeof(real)
    cdef real *left = <real *>product.left.data
    cdef real *right = <real *>product.right.data
    cdef real *out = <real *>product.out.data
    cdef real alpha = 1
    if rows == 1 and left_by_rows:
        (sgemv if real is float else dgemv)(
            plain, &columns, &depth, &alpha, right, &right_stride, left, &step, &beta, out, &step
        )
    else:
        (sgemm if real is float else dgemm)(
            plain, left_form, &columns, &rows, &depth, &alpha, right, &right_stride,
            left, &left_stride, &beta, out, &out_stride,
        )


cdef void multiply(const lf_kernels *kernels, const lf_product *product) noexcept nogil:
    cdef int columns = product.strips * kernels.lanes
    cdef bint has_start = product.start.data != NULL
    if has_start and product.start.data != product.out.data:
        kernels.copy(product.out, product.start, product.rows, columns, False)
    cdef unsigned gate = lf_delay_fork()
    cdef int host_limit = swap_own_limit(1) if swap_own_limit else 0
    if kernels.itemsize == 4:
        gemm[float](product, columns, has_start)
    else:
        gemm[double](product, columns, has_start)
    if swap_own_limit:
        swap_own_limit(host_limit)
    lf_allow_fork(gate)


cdef inline Py_ssize_t even_share(Py_ssize_t total, Py_ssize_t most) noexcept nogil:
    return (total - 1) // ((total - 1) // most + 1) + 1


cdef void multiply_by_blocks(
    const lf_kernels *kernels, const lf_product *whole, Py_ssize_t rows, Py_ssize_t depth,
    Py_ssize_t strips,
) noexcept nogil:
    cdef Py_ssize_t vector = kernels.lanes * kernels.itemsize
    cdef Py_ssize_t level = 0, strip, row, turn, panels = (whole.strips - 1) // strips + 1
    cdef lf_product p = whole[0]
    while level < whole.depth:
        p.depth = min(depth, whole.depth - level)
        for turn in range(panels):
            strip = (panels - 1 - turn if whole.descending else turn) * strips
            p.strips = min(strips, whole.strips - strip)
            p.right.data = whole.right.data + level * p.right.depth_stride + strip * vector
            row = 0
            while row < whole.rows:
                p.rows = min(rows, whole.rows - row)
                p.left.data = whole.left.data + row * p.left.stride + level * p.left_depth_stride
                p.out.data = whole.out.data + row * p.out.stride + strip * vector
                if level:
                    p.start = p.out
                elif whole.start.data:
                    p.start.data = whole.start.data + row * p.start.stride + strip * vector
                multiply(kernels, &p)
                row += rows
        level += depth


cdef void multiply_as_small(const lf_kernels *kernels, const lf_product *whole) noexcept nogil:
    if whole.rows == 1 or whole.rows * whole.depth * whole.strips * kernels.lanes <= SMALL_PRODUCT:
        multiply(kernels, whole)
        return
    cdef Py_ssize_t columns = BLOCK_WIDTH_BYTES // kernels.itemsize
    cdef Py_ssize_t depth = even_share(whole.depth, BLOCK_DEPTH)
    cdef Py_ssize_t rows = even_share(whole.rows, SMALL_PRODUCT // (depth * columns))
    record_path(LF_BLAS_BLOCKS)
    multiply_by_blocks(kernels, whole, rows, depth, columns // kernels.lanes)


cdef void multiply_by_height(const lf_kernels *kernels, const lf_product *whole) noexcept nogil:
    """A few rows go one by one through gemv, on a part of the weights that stays in cache."""
    cdef Py_ssize_t depth = max(CACHED_BYTES // whole.right.depth_stride, 16)
    if 1 < whole.rows <= FEW_ROWS and whole.left_depth_stride == kernels.itemsize:
        record_path(LF_BLAS_ROWS)
        multiply_by_blocks(kernels, whole, 1, even_share(whole.depth, depth), whole.strips)
    else:
        multiply(kernels, whole)


def thread_controls(libraries):
    """The functions that get and set the process's thread count in the BLAS that SciPy calls.

    For MKL, it sets `swap_own_limit` in their place.
    """
    global swap_own_limit
    linked = ctypes.PyDLL(cython_blas.__file__)
    for prefix in ("scipy_openblas", "openblas"):
        # Not through threadpoolctl, which lets only one thread ever change OpenBLAS's count.
        if hasattr(linked, f"{prefix}_set_num_threads"):
            return [(linked[f"{prefix}_get_num_threads"], linked[f"{prefix}_set_num_threads"])]
    for loaded in [linked, *(library.dynlib for library in libraries)]:
        if swap_own_limit == NULL and hasattr(loaded, MKL_OWN_LIMIT):
            address = ctypes.cast(getattr(loaded, MKL_OWN_LIMIT), ctypes.c_void_p).value
            swap_own_limit = <own_limit_routine><size_t>address
    return [
        (library.get_num_threads, library.set_num_threads)
        for library in libraries if library.internal_api != "mkl"
    ]


cdef class BlasBackend(Backend):
    cdef readonly list libraries
    cdef list controls, host_limits
    cdef int users
    cdef readonly object lock

    def __cinit__(self):
        self.by_strips = False
        self.libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self.force_small_products(None)
        self.controls, self.host_limits, self.lock = thread_controls(self.libraries), [], RLock()

    def force_small_products(self, small):
        """Overrule whether products are cut into small ones. None goes by OpenBLAS's kernels."""
        if small is None:
            kernels = {getattr(library, "architecture", None) for library in self.libraries}
            small = kernels and kernels <= SMALL_PRODUCT_KERNELS
        self.multiply = multiply_as_small if small else multiply_by_height

    cdef int enter(self) except -1:
        with self.lock:
            if self.users == 0:
                for get_limit, set_limit in self.controls:
                    limit = get_limit()
                    if limit != 1:
                        self.host_limits.append((set_limit, limit))
                        set_limit(1)
            self.users += 1
        return 0

    cdef int leave(self) except -1:
        with self.lock:
            self.users -= 1
            while self.users == 0 and self.host_limits:
                set_limit, limit = self.host_limits.pop()
                set_limit(limit)
        return 0

    def start_afresh_in_child(self):
        """The calls that were running in other threads do not exist after a fork."""
        self.users = 1
        self.leave()
        self.lock.release()


BLAS = BlasBackend()
if lf_guard_forks():
    raise MemoryError("cannot register the handlers for fork")
# OpenBLAS stops its threads at a fork, and hangs if another thread changes their count just then.
os.register_at_fork(
    before=BLAS.lock.acquire,
    after_in_parent=BLAS.lock.release,
    after_in_child=BLAS.start_afresh_in_child,
)
