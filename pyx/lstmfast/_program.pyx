"""A cell as the time loop sees it: fields of rows, and phases of products and equations."""

cimport cython
from libc.math cimport INFINITY
from libc.stdlib cimport free, realloc
from libc.string cimport memset, strcmp

from kernels cimport (
    LF_FLOATS, LF_INT8, LF_INT16, LF_LINEAR, LF_MAP_PLANES, LF_MAP_SOURCES, LF_MAX_GATES,
    LF_MAX_OPERANDS, LF_MIXED_BLOCK, LF_SIGMOID, LF_SOFTSIGN, LF_TANH, lf_activation, lf_block,
    lf_equation, lf_function, lf_fused, lf_grid, lf_map, lf_plane, lf_rows, lf_run,
)

from ._runtime cimport kernels_for

import numpy as np

from ._wiring import OWN_UNITS, PRODUCT, WHOLE_ROWS, Declared, Operation, check_wiring

# BLAS counts in C ints, and a padded row of four gates must fit one.
MAX_WIDTH = 1 << 28
MIXED_BLOCK = LF_MIXED_BLOCK
MAX_GATES, PHASE_ROOM, STATE_ROOM = LF_MAX_GATES, MAX_PER_PHASE, MAX_STATES
# Smaller weights stay mostly in L1, where overlapping steps would gain nothing.
cdef Py_ssize_t MIRRORED_BYTES = 64 << 10
CURVES = {"tanh": LF_TANH, "linear": LF_LINEAR, "softsign": LF_SOFTSIGN, "sigmoid": LF_SIGMOID}
SIGMOID = ("sigmoid", 1.0, 1.0, 0.0, -INFINITY, INFINITY)
TANH = ("tanh", 1.0, 1.0, 0.0, -INFINITY, INFINITY)
KINDS = {
    ABSENT: "absent", STATE: "state", PREVIOUS: "previous", SEQUENCE: "dropout_mask",
    VECTOR: "vector",
}


cdef lf_activation as_activation(spec) except *:
    curve, slope, scale, offset, low, high = spec
    return lf_activation(CURVES[curve], slope, scale, offset, low, high)


cdef int check_room(int count, int limit, str what="parts") except -1:
    if count >= limit:
        raise ValueError(f"the cell has more {what} than a program holds: split it into layers")
    return count


cdef int encode_instruction(
    const lf_kernels *kernels, lf_instruction *instruction, str name, int target, sources
) except -1:
    """A function of include/maps.h, from the planes `sources` to the plane `target`."""
    cdef const lf_function *function = kernels.functions
    encoded = name.encode()
    while function.name and strcmp(function.name, encoded):
        function += 1
    if not function.name or function.arity not in (0, len(sources)) or (
        len(sources) > LF_MAP_SOURCES
    ):
        raise ValueError(f"there is no function {name!r} of {len(sources)} operands")
    instruction.run, instruction.target, instruction.arity = function.run, target, len(sources)
    for position, source in enumerate(sources):
        instruction.sources[<int>position] = source
    return 0


include "program/maps.pxi"


cdef object declared(Program program, int index):
    cdef const Graph *graph = &program.graph
    cdef const Field *field = &graph.fields[index]
    if index == graph.input:
        kind = "tokens" if program.tokens else "input"
    elif field.kind != STEP:
        kind = KINDS[field.kind]
    elif field.has_gradient:
        kind = "value" if field.gradient_starts_at_zero else "sums"
    elif any([graph.noises[number] == index for number in range(graph.noise_count)]):
        kind = "noise"
    else:
        kind = "resets" if index == graph.resets else "note"
    return Declared(kind, field.units, field.gates, field.kept)


cdef lf_fused fused_kernel(const Graph *graph, list names) except? NULL:
    """For a step that is one product of h₋ in floats, and then the equations with these names."""
    cdef const Phase *phase = &graph.phases[0]
    cdef const Product *product = &phase.products[0]
    if product.mirrored or product.kind != LF_FLOATS or graph.taps > 1:
        return NULL
    if not (phase.epilogue[0].op.standard and phase.epilogue[1].op.standard):
        return NULL
    if names == ["lstm_cell", "lstm_output"] and phase.epilogue[0].op.gates == 4:
        return graph.kernels.lstm_fused if product.start == product.target else NULL
    return graph.kernels.gru_fused if names == ["gru_gates", "gru_output"] else NULL


cdef class Program:
    """Built in the order in which it runs. Methods that declare a field return its index."""

    def __cinit__(
        self, dtype, str isa, Py_ssize_t input_size, Py_ssize_t tokens=0, grid=None, integers=(),
        bint steps_read_input=False,
    ):
        """With `tokens`, the input is one id below that count, and has no gradient.

        With `grid`, a frame's height and width and then a kernel's, sizes count channels.
        `integers` pairs the names of integer matrices with the bytes of a level.
        With `steps_read_input`, the input is a value, which phases may read as well.
        """
        self.integers = dict(integers)
        if integers and (grid or dtype.itemsize != 4):
            raise ValueError("integer products are for float32 cells without a grid")
        height, width, tall, wide = grid or (1, 1, 1, 1)
        if min(height, width, tall, wide) < 1 or max(height * width, tall * wide) > MAX_WIDTH:
            raise ValueError(f"a frame and a kernel must have 1 to {MAX_WIDTH} pixels, got {grid}")
        self.graph.grid = lf_grid(height, width, tall, wide)
        self.graph.pixels, self.graph.taps = height * width, tall * wide
        self.tokens = tokens
        self.dtype = dtype
        self.parameters, self.widths, self.operations, self.tables = (), [], [], []
        self.graph.kernels = kernels_for(dtype.itemsize, isa)
        self.graph.vector_bytes = self.graph.kernels.lanes * self.graph.kernels.itemsize
        self.graph.field_count = 1
        self.graph.input = self.note(1) if tokens else self.sums(input_size, kept=True)
        self.graph.fields[self.graph.input].gradient_starts_at_zero = steps_read_input

    def __dealloc__(self):
        free(self.graph.phases)

    @property
    def input(self):
        return self.graph.input

    @property
    def byte_offset(self):
        """What is added to int8 weights before they are packed."""
        return self.graph.kernels.byte_offset

    cdef int add_field(self, Kind kind, Py_ssize_t units, Py_ssize_t gates, bint kept) except -1:
        cdef Py_ssize_t most = MAX_WIDTH // max(self.graph.pixels, self.graph.taps)
        if not (0 < units <= most and 0 < gates <= LF_MAX_GATES):
            raise ValueError(f"a layer's sizes must be from 1 to {most}, got {units}")
        cdef int index = check_room(self.graph.field_count, MAX_FIELDS, "stored values")
        cdef Field *field = &self.graph.fields[index]
        field.kind, field.units, field.gates, field.kept = kind, units, gates, kept
        cdef Py_ssize_t lanes = self.graph.kernels.lanes
        field.vectors, field.strips = (units - 1) // lanes + 1, (gates * units - 1) // lanes + 1
        field.tail = units % lanes if field.strips < field.vectors * gates else 0
        field.columns = gates * units if field.tail or gates == 1 else field.strips * lanes
        cdef Py_ssize_t row_bytes = field.vectors * gates * self.graph.vector_bytes
        # Rows a power of two apart compete for a few cache sets. Gradients are read down their
        # columns and are not kept, so they are padded more readily.
        field.stride = row_bytes + (0 if row_bytes % 4096 else 64)
        field.gradient_stride = row_bytes + (0 if row_bytes % 512 else 64)
        self.graph.field_count += 1
        return index

    cdef int add_parameter(self, str name, Parameter parameter) except -1:
        cdef int index = check_room(self.graph.parameter_count, MAX_PARAMETERS, "weights")
        self.graph.parameters[index] = parameter
        self.graph.parameter_count += 1
        self.parameters += (
            (name, parameter.first_row, parameter.gates, parameter.units, parameter.depth),
        )
        return index

    cdef Py_ssize_t take_in_words(self, Phase *phase, Product *product, str name) except -1:
        """Make a product an integer one, and return the words in a row of its matrix."""
        cdef Py_ssize_t width = product.depth, itemsize = self.integers[name]
        product.kind = LF_INT8 if itemsize == 1 else LF_INT16
        cdef Py_ssize_t block = LF_MIXED_BLOCK if itemsize == 1 else 2
        product.depth = ((width - 1) // block + 1) * block * itemsize // 4
        product.column_scales = self.add_parameter(
            name + "_column_scale", Parameter(0, 1, width, 1, False, False)
        )
        product.words_offset = phase.words_stride
        # Without VNNI, x86 splits each int8 word of the left side in two (include/integers.h).
        cdef bint may_split = itemsize == 1 and self.graph.kernels.byte_offset
        phase.words_stride += (product.depth * (1 + may_split) // 16 + 2 | 1) * 64
        self.graph.words_stride = max(self.graph.words_stride, phase.words_stride)
        return product.depth + 1

    cdef Field *field(self, int index) except NULL:
        if not 0 <= index < self.graph.field_count:
            raise ValueError(f"the program has no field {index}")
        return &self.graph.fields[index]

    cdef Phase *open_phase(self) except NULL:
        if self.graph.phase_count == 0:
            return &self.graph.hoisted
        return &self.graph.phases[self.graph.phase_count - 1]

    cdef Equation *add_equation(self, bint whole_rows, tuple operands) except NULL:
        cdef Phase *phase = self.open_phase()
        cdef Equation *equation
        cdef Field *field
        if whole_rows:
            equation = &phase.norms[check_room(phase.norm_count, MAX_PER_PHASE)]
            self.graph.meetings += phase.product_count + phase.norm_count == 0
            phase.norm_count += 1
        else:
            equation = &phase.epilogue[check_room(phase.epilogue_count, MAX_PER_PHASE)]
            phase.epilogue_count += 1
        for position, operand in enumerate(operands):
            field = self.field(operand)
            field.is_shared |= whole_rows
            if field.kind == PREVIOUS:
                self.graph.fields[field.link].is_shared |= whole_rows
            equation.op.operands[position] = operand
        if operands:
            field = self.field(operands[0])
            equation.op.units, equation.op.gates = field.units, field.gates
            self.graph.pointwise += field.vectors * field.gates
        return equation

    cdef Equation *add_kernel(self, str name, bint whole_rows, tuple operands) except NULL:
        cdef const lf_equation *kernel = self.graph.kernels.equations
        while kernel.name and strcmp(kernel.name, name.encode()):
            kernel += 1
        if kernel.name == NULL or not 0 < len(operands) <= LF_MAX_OPERANDS:
            raise ValueError(f"there is no equation {name!r} of {len(operands)} operands")
        cdef Equation *equation = self.add_equation(whole_rows, operands)
        equation.forward, equation.backward = kernel.forward, kernel.backward
        return equation

    def sums(self, Py_ssize_t units, Py_ssize_t gates=1, bint kept=False):
        """A field whose whole gradient is written by what reads it."""
        cdef int index = self.add_field(STEP, units, gates, kept)
        self.graph.fields[index].has_gradient = True
        return index

    def value(self, Py_ssize_t units, bint kept=False):
        """A field whose readers each add to its gradient."""
        cdef int index = self.sums(units, 1, kept)
        self.graph.fields[index].gradient_starts_at_zero = True
        return index

    def note(self, Py_ssize_t units):
        """A field that an equation writes only for its own backward."""
        return self.add_field(STEP, units, 1, True)

    def state(self, Py_ssize_t units):
        """The fields of a state before and after the step."""
        cdef int after = self.value(units, kept=True)
        cdef int before = self.add_field(PREVIOUS, units, 1, True)
        self.graph.fields[after].kind = STATE
        self.graph.fields[before].link = after
        self.graph.states[check_room(self.graph.state_count, MAX_STATES, "states")] = after
        self.graph.state_count += 1
        return before, after

    def resets(self):
        self.graph.resets = self.graph.resets or self.note(1)
        return self.graph.resets

    def dropout_mask(self, Py_ssize_t units):
        self.graph.dropout_mask = self.add_field(SEQUENCE, units, 1, True)
        return self.graph.dropout_mask

    def noise(self, Py_ssize_t units, double rate):
        """A field that is drawn anew for each step: 0 at this rate, and otherwise positive."""
        cdef int index = self.note(units), number = check_room(self.graph.noise_count, MAX_STATES)
        self.graph.fields[index].is_shared = True
        self.graph.noises[number], self.graph.noise_rates[number] = index, rate
        self.graph.noise_count += 1
        return index

    def keep(self, int index):
        """Make training keep a field, as backward reads it."""
        cdef Field *field = self.field(index)
        field.kept = field.kind != VECTOR

    def vector(self, str name, Py_ssize_t units, Py_ssize_t gates=1, Py_ssize_t first_gate=0):
        """A field that repeats a parameter's entries in every row."""
        cdef int index = self.add_field(VECTOR, units, gates, False)
        self.graph.fields[index].link = self.add_parameter(
            name, Parameter(first_gate * units, gates, units, 1, False, False)
        )
        return index

    def phase(self, Py_ssize_t units):
        """Begin a phase of the step. Products declared before the first one are hoisted."""
        cdef void *phases = realloc(self.graph.phases, (self.graph.phase_count + 1) * sizeof(Phase))
        if phases == NULL:
            raise MemoryError()
        self.graph.phases = <Phase *>phases
        self.graph.phase_count += 1
        memset(self.open_phase(), 0, sizeof(Phase))
        self.widths.append(units)
        self.open_phase().vectors = (units - 1) // self.graph.kernels.lanes + 1

    def product(
        self, int source, str name, int target, int start=0, Py_ssize_t first_gate=0,
        bint folds=False,
    ):
        """target = start + source · Wᵀ, where W is the target's gates of parameter `name`.

        A kernel is (units, taps × source's), or if it `folds`, (reversed taps × units, source's).
        """
        cdef Phase *phase = self.open_phase()
        cdef Field *left = self.field(source)
        cdef Field *out = self.field(target)
        if self.field(start).kind == VECTOR:
            self.graph.parameters[self.field(start).link].tight = out.tail > 0
        cdef bint one_hot = self.tokens and source == self.graph.input
        cdef Py_ssize_t taps = self.graph.taps, channels = out.units if folds else left.units
        cdef Py_ssize_t depth = self.tokens if one_hot else left.units * (1 if folds else taps)
        cdef Py_ssize_t units = out.units * (taps if folds else 1)
        if folds and out.gates > 1:
            raise ValueError("patches fold into one gate")
        self.graph.patch_channels = max(self.graph.patch_channels, channels)
        self.graph.folds |= folds
        cdef Product *product = &phase.products[check_room(phase.product_count, MAX_PER_PHASE)]
        product[0] = Product(
            source, target, start, 0, depth, one_hot, False, folds, channels, LF_FLOATS, 0, 0, 0, 0
        )
        cdef Py_ssize_t reads = left.units * taps
        if name in self.integers and not one_hot:
            reads = depth = self.take_in_words(phase, product, name)
            self.graph.pointwise += left.vectors + out.strips / 4.0
        elif phase != &self.graph.hoisted and taps == 1 and depth == out.units:
            if depth * out.strips * self.graph.vector_bytes >= MIRRORED_BYTES:
                product.mirrored = out.vectors // 2
                # Enough strips for a wide tile, and blocks enough to share most of their half.
                product.overlap_block = max(7 // out.gates + 1, out.vectors // 16)
        self.graph.deepest = max(self.graph.deepest, reads)
        product.parameter = self.add_parameter(
            name, Parameter(first_gate * units, out.gates, units, depth, True, out.tail > 0)
        )
        left.kept = left.is_shared = True
        if left.kind == PREVIOUS:
            self.graph.fields[left.link].is_shared = True
        if phase == &self.graph.hoisted:
            self.graph.input_weights += reads * out.strips
        else:
            self.graph.step_weights += reads * out.strips
            self.graph.meetings += phase.product_count + phase.norm_count == 0
        phase.product_count += 1
        self.operations.append(Operation(
            self.graph.phase_count - 1, PRODUCT, f"the product with {name}", (source, target, start)
        ))

    def equation(
        self, str name, *operands, int variant=0, gate=SIGMOID, activation=TANH,
        double limit=INFINITY, bint whole_rows=False,
    ):
        """Apply the kernel of this name in include/cells. The first operand gives the shape."""
        cdef Equation *equation = self.add_kernel(name, whole_rows, operands)
        equation.op.variant, equation.op.limit = variant, limit
        equation.op.gate, equation.op.activation = as_activation(gate), as_activation(activation)
        equation.op.standard = gate == SIGMOID and activation == TANH and limit == INFINITY
        self.operations.append(Operation(
            self.graph.phase_count - 1, WHOLE_ROWS if whole_rows else OWN_UNITS, name, operands,
            variant, gate, activation,
        ))

    def map(self, plain, taping, backward):
        """Apply functions of include/maps.h: in inference, with a tape, and in backward.

        Each of the three has the arguments of a `FieldMap`.
        """
        maps = [FieldMap(self, *arguments) for arguments in (plain, taping, backward)]
        cdef FieldMap first = maps[0]
        cdef Equation *equation = self.add_equation(False, ())
        self.tables.append(maps)
        equation.forward, equation.backward = map_forward, map_backward
        equation.plain_map, equation.taping_map = <void *>first, <void *>maps[1]
        equation.backward_map = <void *>maps[2]
        self.graph.pointwise += first.vectors * len(taping[3])

    def route(self, int source, int target, runs, bint largest=False):
        """Give each unit of the target the sum, or the maximum, of what `runs` bring it.

        Each run has the fields of an `lf_run`.
        """
        cdef Py_ssize_t width = self.field(source).units, units = self.field(target).units
        for first, to, count, step, to_step in runs:
            if not (
                (step, to_step) in ((1, 1), (0, 1), (1, 0)) and count > 0
                and 0 <= first < width - (count - 1) * step
                and 0 <= to < units - (count - 1) * to_step
            ):
                raise ValueError(f"fields {source} and {target} do not have those {count} units")
        cdef bytes table = np.array(runs, np.intp).tobytes()
        name = "largest" if largest else "route"
        cdef Equation *equation = self.add_kernel(name, True, (source, target))
        self.tables.append(table)
        equation.op.runs, equation.op.run_count = <const lf_run *><const char *>table, len(runs)

    def finish(self, int output):
        """Raises ValueError if the time loop would get the outputs or the gradients wrong.

        A program with maps is not checked, since it was derived from its equations.
        """
        self.field(output)
        if not self.tables:
            fields = [declared(self, index) for index in range(self.graph.field_count)]
            check_wiring(fields, self.widths, self.operations, self.parameters, output)
        self.graph.output = output
        self.graph.fields[self.graph.input].is_shared = True
        self.graph.fields[self.graph.resets].is_shared = True
        cdef Phase *phase
        cdef Product *product
        phase = self.open_phase()
        product = &phase.products[0]
        if self.graph.phase_count == phase.product_count == self.graph.pixels == 1 and (
            self.graph.fields[product.source].kind == PREVIOUS
        ):
            self.graph.can_overlap = product.mirrored > 0
            self.graph.fused = fused_kernel(
                &self.graph, [each.name for each in self.operations if each.rank != PRODUCT]
            )
        self.graph.multiplies_input_only = not (
            self.tables or self.tokens or self.integers
            or any([each.phase >= 0 and self.input in each.operands for each in self.operations])
        )
        written_later = set()
        for number in reversed(range(-1, self.graph.phase_count)):
            phase = &self.graph.hoisted if number < 0 else &self.graph.phases[<int>number]
            for index in reversed(range(phase.product_count)):
                product = &phase.products[<int>index]
                if product.target not in written_later:
                    product.loosens = self.graph.fields[product.target].tail > 0
                written_later.add(product.target)
        return self
