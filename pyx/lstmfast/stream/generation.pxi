# The loop that feeds each drawn token back to a stepper.

from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t

from ._runtime cimport kernels_for, nanoseconds

import numpy as np

# The loop comes up for Ctrl-C, and for more room, after either of these.
cdef enum:
    SPELL_NANOSECONDS = 20_000_000
    SPELL_TOKENS = 8192

cdef struct Spell:
    Sampler sampler
    Jobs chain
    bint has_team
    const char *table
    char *x
    const char *logits
    size_t row_bytes
    const unsigned char *stops
    Py_ssize_t *tokens
    Py_ssize_t last, count, wanted


cdef inline bint goes_on(Spell *spell, const char *logits) noexcept nogil:
    """Appends a token."""
    spell.last = spell.tokens[spell.count] = sample(&spell.sampler, logits)
    spell.count += 1
    return spell.last >= 0 and not spell.stops[spell.last] and spell.count < spell.wanted


cdef void write_tokens(void *argument, int member, int members) noexcept nogil:
    cdef Spell *spell = <Spell *>argument
    cdef int64_t deadline = nanoseconds() + SPELL_NANOSECONDS
    cdef Py_ssize_t index
    while True:
        memcpy(spell.x, spell.table + spell.last * spell.row_bytes, spell.row_bytes)
        if spell.has_team:
            for index in range(spell.chain.count):
                run_job(spell.chain.jobs[index])
        else:
            run_all_alone(&spell.chain, 0, 1)
        if not goes_on(spell, spell.logits) or nanoseconds() > deadline:
            return


cdef int run_spell(Spell *spell, StreamCore stream, Stepper stepper) except -1:
    if stepper is None:
        logits = stream._step_in_general(spell.last, None)
        goes_on(spell, cnp.PyArray_BYTES(logits))
        return 0
    spell.chain, spell.has_team = stepper.chain, stepper.has_team
    spell.table, spell.row_bytes = row_of(stepper.table, 0), row_bytes(stepper.x)
    spell.x, spell.logits = row_of(stepper.x, 0), row_of(stepper.y, 0)
    memcpy(row_of(stepper.state, 0), stream.state_for(stepper), row_bytes(stepper.state))
    for backend in stepper.backends:
        (<Backend>backend).enter()
    with nogil:
        if spell.has_team:
            write_tokens(spell, 0, 1)
        else:
            run_team(write_tokens, spell, 1, 0, NULL)
    for backend in stepper.backends:
        (<Backend>backend).leave()
    memcpy(stream.state_for(stepper), row_of(stepper.state, 0), row_bytes(stepper.state))
    return 0


def continue_tokens(
    StreamCore stream not None, Py_ssize_t last, Py_ssize_t count, double temperature,
    Py_ssize_t top_k, double top_p, const unsigned char[::1] stops, bits,
):
    """At most `count` tokens that follow `last`, from a stream that nobody else holds.

    `stops` has a flag for each output, and the embedding a row for each and for `last`.
    """
    cdef Py_ssize_t classes = len(stops), written = 0
    cdef cnp.ndarray room = np.empty((3, classes)), tokens = np.empty(SPELL_TOKENS, np.intp)
    cdef Spell spell
    spell.sampler = Sampler(
        kernels_for(stream._flat_state.itemsize),
        <bitgen_t *>PyCapsule_GetPointer(bits.capsule, "BitGenerator"), classes, top_k,
        temperature, top_p, row_of(room, 0), row_of(room, 1), <Py_ssize_t *>row_of(room, 2),
    )
    spell.stops, spell.tokens, spell.last = &stops[0], <Py_ssize_t *>cnp.PyArray_DATA(tokens), last
    cdef Stepper stepper = stream.borrow(1)
    pieces = [tokens[:0]]
    while written < count:
        spell.count, spell.wanted = 0, min(count - written, <Py_ssize_t>SPELL_TOKENS)
        with bits.lock:
            run_spell(&spell, stream, stepper)
        written += spell.count
        if spell.last < 0:
            raise FloatingPointError(f"the logits of token {written} are not finite")
        pieces.append(tokens[:spell.count].copy())
        if stops[spell.last]:
            break
        PyErr_CheckSignals()
    if stepper is not None:
        stream._steppers.give_back(stepper)
    return np.concatenate(pieces)
