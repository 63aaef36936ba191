# Feeding each drawn token back to a stream's plan, between two of the executor's runs of it.

from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ._calls cimport Port
from ._executor cimport Workspace
from ._runtime cimport kernels_for, nanoseconds

import numpy as np

# The loop comes up for Ctrl-C, and for more room, after either of these.
cdef enum:
    SPELL_NANOSECONDS = 20_000_000
    SPELL_TOKENS = 8192

cdef struct Spell:
    Sampler sampler
    const char *logits
    char *state
    const char *next_state
    size_t state_bytes
    const unsigned char *stops
    Py_ssize_t *tokens
    # The plan reads its token from `last`.
    Py_ssize_t last, count, wanted
    int64_t deadline


cdef bint append_token(void *argument) noexcept nogil:
    cdef Spell *spell = <Spell *>argument
    memcpy(spell.state, spell.next_state, spell.state_bytes)
    spell.last = spell.tokens[spell.count] = sample(&spell.sampler, spell.logits)
    spell.count += 1
    return (
        spell.last >= 0 and not spell.stops[spell.last] and spell.count < spell.wanted
        and nanoseconds() < spell.deadline
    )


def continue_tokens(
    Signature signature not None, cnp.ndarray state not None, Py_ssize_t last, Py_ssize_t count,
    double temperature, Py_ssize_t top_k, double top_p, const unsigned char[::1] stops, bits,
):
    """At most `count` tokens that follow `last`. The flat state reads all but the last of them.

    `stops` has a flag for each output.
    """
    cdef Port x = signature.inputs[0], y = signature.outputs[0]
    cdef Py_ssize_t classes = len(stops), written = 0
    if not (signature.tokens and signature.takes_state(state) and y.size == classes):
        raise ValueError("the plan must lead from a token and this state to each token's logit")
    cdef cnp.ndarray room = np.empty((SAMPLER_PARTS, classes)), logits = np.empty(classes)
    cdef cnp.ndarray tokens = np.empty(SPELL_TOKENS, np.intp)
    cdef Spell spell
    spell.sampler = Sampler(
        kernels_for(state.itemsize), <bitgen_t *>PyCapsule_GetPointer(bits.capsule, "BitGenerator"),
        classes, top_k, temperature, top_p, room.data,
    )
    spell.stops, spell.tokens, spell.last = &stops[0], <Py_ssize_t *>tokens.data, last
    cdef Workspace workspace = signature.plan.borrow(1, 1)
    x.point(&workspace.call, <char *>&spell.last)
    y.point(&workspace.call, logits.data)
    signature.plan.fit_if_new(workspace, signature.weights, signature.state_bytes, signature.serial)
    signature.point_states(&workspace.call, state.data, workspace.spare)
    spell.logits, spell.state_bytes = logits.data, signature.state_bytes
    spell.state, spell.next_state = state.data, workspace.spare
    pieces = [tokens[:0]]
    while written < count:
        spell.count, spell.wanted = 0, min(count - written, <Py_ssize_t>SPELL_TOKENS)
        spell.deadline = nanoseconds() + SPELL_NANOSECONDS
        with bits.lock:
            signature.plan.run(workspace, append_token, &spell)
        written += spell.count
        if spell.last < 0:
            raise FloatingPointError(f"the logits of token {written} are not finite")
        pieces.append(tokens[:spell.count].copy())
        if stops[spell.last]:
            break
        PyErr_CheckSignals()
    signature.plan.give_back(workspace)
    return np.concatenate(pieces)
