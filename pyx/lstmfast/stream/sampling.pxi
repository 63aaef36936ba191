# Drawing a token from a row of logits.

from libc.math cimport INFINITY

from kernels cimport LF_SOFTMAX, lf_kernels, lf_loss

from ._peaks cimport Peaks, columns_for, find_peaks, list_from, reached_by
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
    # Has `SAMPLER_PARTS` parts, each with room for a float64 for every class.
    char *room

cdef enum:
    SCALED, PROBABILITIES, ORDER, CONTENDERS, TOKENS, SAMPLER_PARTS

cdef enum:
    # A draw passes over so many tokens at a time.
    SKIPPED_TOGETHER = 64


cdef inline char *part_of(const Sampler *sampler, int part) noexcept nogil:
    return sampler.room + part * sampler.classes * sizeof(double)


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


cdef inline double total_of(const real *values, Py_ssize_t size) noexcept nogil:
    """In four sums, which do not wait for each other."""
    cdef double a = 0, b = 0, c = 0, d = 0
    while size >= 4:
        a, b, c, d = a + values[0], b + values[1], c + values[2], d + values[3]
        values, size = values + 4, size - 4
    while size:
        a, values, size = a + values[0], values + 1, size - 1
    return (a + b) + (c + d)


cdef void keep_top(const Sampler *s, const real *logits, Py_ssize_t size) noexcept nogil:
    """Zero the probabilities of all but the top k, and then of all but the top p of those."""
    cdef real *probabilities = <real *>part_of(s, PROBABILITIES)
    cdef Py_ssize_t *order = <Py_ssize_t *>part_of(s, ORDER)
    cdef Py_ssize_t index, kept = size
    for index in range(size):
        order[index] = index
    if s.top_k < size:
        kept = keep_likeliest(logits, probabilities, order, size, s.top_k, INFINITY)
        for index in range(kept, size):
            probabilities[order[index]] = 0
    if s.top_p == 1:
        return
    cdef double total = total_of(probabilities, size)
    # Even together, tokens as unlikely as this have too little to be needed.
    cdef real probability, negligible = <real>(0.5 * (1 - s.top_p) * total / kept)
    size, kept = kept, 0
    for index in range(size):
        order[kept] = order[index]
        probability = probabilities[order[kept]]
        probabilities[order[kept]] = probability * (probability > negligible)
        kept += probability > negligible
    size = keep_likeliest(logits, probabilities, order, kept, kept, s.top_p * total)
    for index in range(size, kept):
        probabilities[order[index]] = 0


cdef Py_ssize_t draw_among(
    const Sampler *s, const real *logits, Py_ssize_t size, real largest
) noexcept nogil:
    """The place of the token that is drawn, or -1 if rounding left a little over."""
    cdef real *scaled = <real *>part_of(s, SCALED)
    cdef real *probabilities = <real *>part_of(s, PROBABILITIES)
    cdef lf_loss softmax = lf_loss(
        LF_SOFTMAX, size, <const char *>logits, NULL, NULL, NULL, <char *>probabilities, 1, 0
    )
    cdef double share, coldness = 1 / max(s.temperature, 1e-300)
    cdef Py_ssize_t place
    if coldness != 1:
        for place in range(size):
            scaled[place] = <real>((logits[place] - largest) * coldness)
        softmax.outputs = <char *>scaled
    s.kernels.cross_entropy(&softmax, 0, 1)
    if s.top_k < size or s.top_p < 1:
        keep_top(s, logits, size)
    cdef double mass = s.bits.next_double(s.bits.state) * total_of(probabilities, size)
    place = 0
    while place + SKIPPED_TOGETHER < size:
        share = total_of(probabilities + place, SKIPPED_TOGETHER)
        if share > mass:
            break
        mass, place = mass - share, place + SKIPPED_TOGETHER
    for place in range(place, size):
        mass -= probabilities[place]
        if mass < 0:
            return place
    return -1


cdef Py_ssize_t draw(const Sampler *s, const real *logits) noexcept nogil:
    """-1 if the logits give no distribution."""
    cdef Py_ssize_t place, size
    cdef bint has_few = s.temperature > 0 and s.top_k < s.classes
    cdef Py_ssize_t *tokens = <Py_ssize_t *>part_of(s, TOKENS)
    cdef real *contenders = <real *>part_of(s, CONTENDERS)
    cdef Peaks peaks = Peaks(
        s.kernels, s.classes, columns_for(s.classes, s.top_k if has_few else 1),
        part_of(s, SCALED), <Py_ssize_t *>part_of(s, ORDER),
    )
    cdef real largest = find_peaks(&peaks, logits)
    if not -INFINITY < largest < INFINITY:
        return -1
    list_from(&peaks, logits, largest, tokens)
    cdef Py_ssize_t likeliest = tokens[0]
    if s.temperature == 0:
        return likeliest
    if not has_few:
        place = draw_among(s, logits, s.classes, largest)
        return likeliest if place < 0 else place
    # Only those that may be in the top k need a probability.
    size = list_from(
        &peaks, logits, reached_by(<const real *>peaks.heights, peaks.width, s.top_k), tokens
    )
    for place in range(size):
        contenders[place] = logits[tokens[place]]
    place = draw_among(s, <const real *>contenders, size, largest)
    return likeliest if place < 0 else tokens[place]


cdef inline Py_ssize_t sample(const Sampler *sampler, const char *logits) noexcept nogil:
    if sampler.kernels.itemsize == 4:
        return draw[float](sampler, <const float *>logits)
    return draw[double](sampler, <const double *>logits)
