# cython: binding=False
"""From callers' arrays to a plan's slots and back, without the interpreter in between.

A method that is given arrays which are not just what its plan takes declines: it returns None,
having done nothing. Python then converts them, makes another plan, or words the error.
"""

cimport cython
from libc.string cimport memcmp, memcpy

from kernels cimport lf_sequences

from ._arrays cimport new_array
from ._executor cimport (
    PER_SEQUENCE, PER_STEP, length_of, lengths_in, lengths_of, row_in, steps_in, without_gaps
)
from ._sharing cimport items_of, peek, thread_number
from ._views cimport is_plain

from copy import deepcopy
from math import prod

import numpy as np

from ._executor import OutlierFound
from ._lists import pad_alike

cnp.import_array()

include "calls/ports.pxi"
include "calls/signatures.pxi"
include "calls/latest.pxi"
include "calls/named.pxi"
include "calls/layouts.pxi"
include "calls/sections.pxi"
include "calls/training.pxi"
