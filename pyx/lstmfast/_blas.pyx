"""The backend that multiplies through SciPy's BLAS. It is imported on first use, as that is slow.

OpenBLAS has threads of its own that know nothing of our team. So while any call of ours runs, BLAS
is held to one thread, and each member of the team multiplies its own share.
"""

import os
from _thread import RLock

from threadpoolctl import ThreadpoolController

from scipy.linalg.cython_blas cimport dgemm, dgemv, sgemm, sgemv

from kernels cimport lf_kernels, lf_product

from ._weights cimport Backend

ctypedef fused real:
    float
    double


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
        if real is float:
            sgemv(plain, &columns, &depth, &alpha, right, &right_stride, left, &step,
                  &beta, out, &step)
        else:
            dgemv(plain, &columns, &depth, &alpha, right, &right_stride, left, &step,
                  &beta, out, &step)
    elif real is float:
        sgemm(plain, left_form, &columns, &rows, &depth, &alpha, right, &right_stride,
              left, &left_stride, &beta, out, &out_stride)
    else:
        dgemm(plain, left_form, &columns, &rows, &depth, &alpha, right, &right_stride,
              left, &left_stride, &beta, out, &out_stride)


cdef void multiply(const lf_kernels *kernels, const lf_product *product) noexcept nogil:
    cdef int columns = product.strips * kernels.lanes
    cdef bint has_start = product.start.data != NULL
    if has_start and product.start.data != product.out.data:
        kernels.copy(product.out, product.start, product.rows, columns, False)
    if kernels.itemsize == 4:
        gemm[float](product, columns, has_start)
    else:
        gemm[double](product, columns, has_start)


cdef class BlasBackend(Backend):
    cdef readonly list libraries
    cdef list host_limits
    cdef int users
    cdef object lock

    def __cinit__(self):
        self.multiply, self.by_strips = multiply, False
        self.libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self.host_limits, self.lock = [], RLock()

    cdef int enter(self) except -1:
        with self.lock:
            if self.users == 0:
                for library in self.libraries:
                    limit = library.get_num_threads()
                    if limit != 1:
                        self.host_limits.append((library, limit))
                        library.set_num_threads(1)
            self.users += 1
        return 0

    cdef int leave(self) except -1:
        with self.lock:
            self.users -= 1
            while self.users == 0 and self.host_limits:
                library, limit = self.host_limits.pop()
                library.set_num_threads(limit)
        return 0

    def start_afresh_in_child(self):
        """The calls that were running in other threads do not exist after a fork."""
        self.lock, self.users = RLock(), 1
        self.leave()


BLAS = BlasBackend()
os.register_at_fork(after_in_child=BLAS.start_afresh_in_child)
