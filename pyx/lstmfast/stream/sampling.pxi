# Drawing a token from a row of logits.

from libc.math cimport INFINITY

from kernels cimport LF_SOFTMAX, lf_kernels, lf_loss

from ._views cimport real


# Declared here, since a cimport from numpy.random would load that whole package at import.
cdef extern from "numpy/random/bitgen.h":
    ctypedef struct bitgen_t:
        void *state
        double (*next_double)(void *state) noexcept nogil

cdef struct Sampler:
    const lf_kernels *kernels
    bitgen_t *bits
    Py_ssize_t classes, top_k
    double temperature, top_p
    # Each has room for `classes` entries.
    char *scaled
    char *probabilities
    Py_ssize_t *order


cdef inline bint outranks(const real *logits, Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (logits[a] > logits[b]) | ((logits[a] == logits[b]) & (a < b))


cdef Py_ssize_t keep_likeliest(
    const real *logits, const real *probabilities, Py_ssize_t *order, Py_ssize_t size,
    Py_ssize_t most, double mass,
) noexcept nogil:
    """Quickselect: brings the likeliest tokens to the front, until they are `most` or have `mass`.

    Returns their count. The last of them is the least likely.
    """
    cdef Py_ssize_t low = 0, high = size, split, index, pivot, token
    cdef double kept = 0, above
    cdef bint is_above
    # The last token to keep is in order[low:high], and those before `low` have the mass `kept`.
    while high - low > 1:
        index = (low + high) // 2
        pivot = order[index]
        order[index], split, above = order[high - 1], low, kept
        for index in range(low, high - 1):
            token = order[index]
            is_above = outranks(logits, token, pivot)
            order[index] = order[split]
            order[split] = token
            split += is_above
            above += is_above * probabilities[token]
        order[high - 1] = order[split]
        order[split] = pivot
        if split > low and (split >= most or above >= mass):
            high = split
        elif split + 1 >= min(most, high) or above + probabilities[pivot] >= mass:
            return split + 1
        else:
            low, kept = split + 1, above + probabilities[pivot]
    return high


cdef double mass_of(const real *values, const Py_ssize_t *order, Py_ssize_t size) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t index
    for index in range(size):
        total += values[order[index]]
    return total


cdef Py_ssize_t draw(const Sampler *s, const real *logits) noexcept nogil:
    """-1 if the logits give no distribution."""
    cdef Py_ssize_t token, chosen = 0, size = s.classes
    cdef real *scaled = <real *>s.scaled
    cdef real *probabilities = <real *>s.probabilities
    cdef real largest = -INFINITY
    for token in range(size):
        if not logits[token] <= largest:
            if not logits[token] < INFINITY:
                return -1
            chosen, largest = token, logits[token]
    if largest == -INFINITY:
        return -1
    if s.temperature == 0:
        return chosen

    cdef double coldness = 1 / max(s.temperature, 1e-300)
    for token in range(size):
        scaled[token], s.order[token] = <real>((logits[token] - largest) * coldness), token
    cdef lf_loss softmax = lf_loss(
        LF_SOFTMAX, size, s.scaled, NULL, NULL, NULL, s.probabilities, 1, 0
    )
    s.kernels.cross_entropy(&softmax, 0, 1)
    cdef double mass
    cdef Py_ssize_t index
    if s.top_k < size:
        size = keep_likeliest(logits, probabilities, s.order, size, s.top_k, INFINITY)
    if s.top_p < 1:
        mass = s.top_p * mass_of(probabilities, s.order, size)
        size = keep_likeliest(logits, probabilities, s.order, size, size, mass)
    for index in range(size, s.classes):
        probabilities[s.order[index]] = 0

    mass = s.bits.next_double(s.bits.state) * mass_of(probabilities, s.order, size)
    for token in range(s.classes):
        mass -= probabilities[token]
        if mass < 0:
            return token
    # Rounding left a little over.
    return chosen


cdef inline Py_ssize_t sample(const Sampler *sampler, const char *logits) noexcept nogil:
    if sampler.kernels.itemsize == 4:
        return draw[float](sampler, <const float *>logits)
    return draw[double](sampler, <const double *>logits)
