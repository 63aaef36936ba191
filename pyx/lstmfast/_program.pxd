from kernels cimport lf_fused, lf_grid, lf_instruction, lf_kernels, lf_op, lf_pointwise

cdef enum:
    MAX_FIELDS = 128
    MAX_PARAMETERS = 64
    MAX_PER_PHASE = 8
    MAX_STATES = 32

cdef enum Kind:
    ABSENT
    # A row for each step of each sequence.
    STEP
    # The same, carried from step to step, and its view one step back.
    STATE
    PREVIOUS
    # One row for each sequence.
    SEQUENCE
    # One row for all.
    VECTOR

cdef struct Field:
    Kind kind
    Py_ssize_t units, gates
    # The count of vectors that hold one gate's units.
    Py_ssize_t vectors
    # A row as products see it, and the units in its last vector if that is tight (kernels.h).
    Py_ssize_t columns, strips, tail
    Py_ssize_t stride, gradient_stride
    # Backward reads it, so training keeps every step.
    bint kept
    # Something reads or writes whole rows of it, and not only its own thread's units.
    bint is_shared
    bint has_gradient, gradient_starts_at_zero
    # A PREVIOUS field's state, a VECTOR field's parameter.
    int link

cdef struct Parameter:
    # `gates` × `units` of an array's rows, from `first_row` on.
    Py_ssize_t first_row, gates, units, depth
    bint is_matrix, tight

cdef struct Product:
    int source, target, start, parameter
    Py_ssize_t depth
    # The source holds token ids, which stand for one-hot rows.
    bint one_hot
    # It is the last product into a target that is tight.
    bint loosens
    # A convolution multiplies the source's patches, or gives patches that fold into the target.
    bint folds
    Py_ssize_t patch_channels
    # In integers, the source is scaled by a parameter and rounded into this part of a row of words.
    int kind, column_scales
    Py_ssize_t words_offset
    # This many vectors of units sum from the last term to the first, so that steps can overlap,
    # which they do in blocks of this many vectors (loop/overlap.pxi).
    Py_ssize_t mirrored, overlap_block

cdef struct Equation:
    # It comes first, so that program/maps.pxi finds its maps from it.
    lf_op op
    lf_pointwise forward, backward
    # For inference, for a pass that keeps a tape, and for backward.
    void *plain_map
    void *taping_map
    void *backward_map

# Products and norms read whole rows, so the threads meet before them. The epilogue that follows
# touches only a thread's own units.
cdef struct Phase:
    Py_ssize_t vectors
    # The bytes of a row of words, which holds the rounded sources of all its integer products.
    Py_ssize_t words_stride
    int product_count, norm_count, epilogue_count
    Product products[MAX_PER_PHASE]
    Equation norms[MAX_PER_PHASE]
    Equation epilogue[MAX_PER_PHASE]

cdef struct Graph:
    const lf_kernels *kernels
    Py_ssize_t vector_bytes
    # A step has a row for each pixel, and with more than one tap every product is a convolution.
    lf_grid grid
    Py_ssize_t pixels, taps
    # The most of any product, and whether any folds.
    Py_ssize_t patch_channels
    bint folds
    # The longest of any phase, or 0 where all products are in floats.
    Py_ssize_t words_stride
    # Whether a step is one product of h₋ and its epilogue.
    bint can_overlap
    # A kernel for such a step as a whole, or NULL.
    lf_fused fused
    # Whether only the hoisted products read the input, in floats, and so need no padded rows.
    bint multiplies_input_only
    # The most terms in any product's sums.
    Py_ssize_t deepest
    int field_count, parameter_count, phase_count, state_count
    Field fields[MAX_FIELDS]
    Parameter parameters[MAX_PARAMETERS]
    # The products of the input, which are taken for many steps at once.
    Phase hoisted
    Phase *phases
    int states[MAX_STATES]
    int input, output, resets, dropout_mask
    # Fields of random numbers, which are 0 at these rates.
    int noise_count
    int noises[MAX_STATES]
    double noise_rates[MAX_STATES]
    # For the planner: vectors of weights, equations' vectors per row, and meetings per step.
    double input_weights, step_weights, pointwise, meetings


cdef class Program:
    cdef Graph graph
    cdef readonly object dtype
    cdef readonly tuple parameters
    cdef readonly Py_ssize_t tokens
    cdef dict integers
    # What `finish` checks: the units of each phase, and every product and equation.
    cdef list widths, operations
    # The maps and the runs that equations point to.
    cdef list tables
    cdef int add_field(self, Kind kind, Py_ssize_t units, Py_ssize_t gates, bint kept) except -1
    cdef int add_parameter(self, str name, Parameter parameter) except -1
    cdef Py_ssize_t take_in_words(self, Phase *phase, Product *product, str name) except -1
    cdef Field *field(self, int index) except NULL
    cdef Phase *open_phase(self) except NULL
    cdef Equation *add_equation(self, bint whole_rows, tuple operands) except NULL
    cdef Equation *add_kernel(self, str name, bint whole_rows, tuple operands) except NULL


cdef int encode_instruction(
    const lf_kernels *kernels, lf_instruction *instruction, str name, int target, sources
) except -1
