"""Attention pooling: y = Σ share · x over time, where the shares are softmax(x · query)."""

from libc.math cimport INFINITY, exp

from ._views cimport checked_view, length_of, real


cdef int check(
    const real[:, :, :] x, const Py_ssize_t[::1] lengths, const real[::1] query,
    const real[:, ::1] shares, const real[:, :] pooled,
) except -1:
    checked_view(x, shares.shape[0], shares.shape[1], query.shape[0])
    checked_view(pooled[:, None, :], x.shape[0], 1, x.shape[2])
    if lengths is not None and lengths.shape[0] != x.shape[0]:
        raise ValueError("expected one length for each sequence")
    return 0


cdef inline real dot(const real *a, const real *b, Py_ssize_t width) noexcept nogil:
    # Separate sums, as one would make every addition wait for the last.
    cdef real sums[8]
    cdef real total = 0
    cdef Py_ssize_t block, k
    for k in range(8):
        sums[k] = 0
    for block in range(width // 8):
        for k in range(8):
            sums[k] += a[8 * block + k] * b[8 * block + k]
    for k in range(width - width % 8, width):
        total += a[k] * b[k]
    for k in range(8):
        total += sums[k]
    return total


def forward(
    const real[:, :, :] x not None, const Py_ssize_t[::1] lengths, const real[::1] query not None,
    real[:, ::1] shares not None, real[:, ::1] y not None,
):
    """Fills `shares`, (batch, time), and `y`, (batch, features), which start as zeros."""
    check[real](x, lengths, query, shares, y)
    cdef Py_ssize_t b, t, k, length, width = x.shape[2]
    cdef const real *row
    cdef real share
    cdef double top, total
    with nogil:
        for b in range(x.shape[0]):
            length, top, total = length_of(lengths, b, x.shape[1]), -INFINITY, 0
            for t in range(length):
                shares[b, t] = dot(&x[b, t, 0], &query[0], width)
                top = max(top, shares[b, t])
            for t in range(length):
                shares[b, t] = exp(shares[b, t] - top)
                total += shares[b, t]
            for t in range(length):
                row, share = &x[b, t, 0], shares[b, t] / total
                shares[b, t] = share
                for k in range(width):
                    y[b, k] += share * row[k]


def backward(
    const real[:, :, :] x not None, const Py_ssize_t[::1] lengths, const real[::1] query not None,
    const real[:, ::1] shares not None, const real[:, :] dy not None, real[:, :, :] dx not None,
    double[::1] dquery not None,
):
    """Fills `dx`, and adds to `dquery`."""
    check[real](x, lengths, query, shares, dy)
    checked_view[real](dx, x.shape[0], x.shape[1], dquery.shape[0])
    checked_view[real](dx, x.shape[0], x.shape[1], x.shape[2])
    cdef Py_ssize_t b, t, k, length, width = x.shape[2]
    cdef const real *row
    cdef const real *pooled
    cdef real *out
    cdef real share, dscore
    cdef double mean
    with nogil:
        for b in range(x.shape[0]):
            length, pooled, mean = length_of(lengths, b, x.shape[1]), &dy[b, 0], 0
            for t in range(length):
                # The gradient of each share waits in its row of dx.
                dx[b, t, 0] = dot(&x[b, t, 0], pooled, width)
                mean += shares[b, t] * dx[b, t, 0]
            for t in range(length):
                row, out, share = &x[b, t, 0], &dx[b, t, 0], shares[b, t]
                dscore = share * (out[0] - mean)
                for k in range(width):
                    out[k] = share * pooled[k] + dscore * query[k]
                    dquery[k] += dscore * row[k]
            for t in range(length, x.shape[1]):
                for k in range(width):
                    dx[b, t, k] = 0
