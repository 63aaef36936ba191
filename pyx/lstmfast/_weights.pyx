"""One direction's parameters, laid out for the backend that multiplies by them."""

cimport cython
cimport numpy as cnp

from ._memory cimport Block, take_block
from ._program cimport Field, Graph, Phase, Product
from ._runtime cimport run_ranges

cnp.import_array()


cdef void multiply_in_tiles(const lf_kernels *kernels, const lf_product *product) noexcept nogil:
    kernels.multiply(product)


cdef class Backend:
    """Multiplies in register tiles. `enter` and `leave` surround each use."""

    def __cinit__(self):
        self.multiply, self.by_strips = multiply_in_tiles, True

    cdef lf_strips strips_for(
        self, Py_ssize_t depth, Py_ssize_t strips, Py_ssize_t vector
    ) noexcept:
        """A matrix's strides. Odd counts of vectors spread its neighbours over the cache's sets."""
        if self.by_strips:
            return lf_strips(NULL, vector, (depth | 1) * vector)
        return lf_strips(NULL, (strips | 1) * vector, vector)

    cdef int enter(self) except -1:
        return 0

    cdef int leave(self) except -1:
        return 0


PACKED = Backend()


cdef lf_matrix matrix_of(Program program, int index, dict arrays) except *:
    """The part of a named array that is a program's parameter."""
    cdef Parameter *parameter = &program.graph.parameters[index]
    name = program.parameters[index][0]
    cdef cnp.ndarray array = arrays[name]
    if not (
        array is not None
        and array.dtype == program.dtype
        and cnp.PyArray_ISCARRAY_RO(array)
        and array.ndim == 1 + parameter.is_matrix
        and array.shape[0] >= parameter.first_row + parameter.gates * parameter.units
        and (array.ndim == 1 or array.shape[1] == parameter.depth)
    ):
        raise ValueError(f"parameter {name} does not have the layout that its cell needs")
    cdef Py_ssize_t offset = parameter.first_row * parameter.depth * program.graph.kernels.itemsize
    return lf_matrix(
        cnp.PyArray_BYTES(array) + offset, parameter.gates, parameter.units, parameter.depth,
        parameter.tight,
    )


cdef struct Packing:
    void (*pack)(lf_strips, lf_matrix, ptrdiff_t, ptrdiff_t) noexcept nogil
    lf_strips target
    lf_matrix source


cdef void pack_range(void *job, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef Packing *packing = <Packing *>job
    packing.pack(packing.target, packing.source, first, last)


cdef struct Rounding:
    const lf_kernels *kernels
    lf_strips target, source
    Py_ssize_t depth
    const char *factors


cdef void round_range(void *job, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef Rounding own = (<Rounding *>job)[0]
    own.target.data += first * own.target.strip_stride
    own.source.data += first * own.source.strip_stride
    own.kernels.round_columns(own.target, own.source, own.depth, last - first, own.factors)


cdef inline const Phase *phase_at(const Graph *graph, int number) noexcept:
    """The input's products come first, as number -1."""
    return &graph.hoisted if number < 0 else &graph.phases[number]


cdef class PackedWeights:
    """A copy of `arrays`, which must not change while it lives.

    The copies for backward and for mixed precision are made when they are first used.
    """

    def __cinit__(self, Program program not None, dict arrays not None, Backend backend not None):
        if program.graph.words_stride:
            # BLAS has no integer products.
            backend = PACKED
        self.program, self.arrays, self.backend, self.blocks = program, arrays, backend, []
        for index in range(program.graph.parameter_count):
            self.forward[index] = self.pack(index, False)

    cdef lf_strips pack(self, int index, bint transposed) except *:
        cdef Graph *graph = &self.program.graph
        cdef Py_ssize_t lanes = graph.kernels.lanes, vector = graph.vector_bytes
        cdef Packing packing
        packing.source = matrix_of(self.program, index, self.arrays)
        cdef Py_ssize_t vectors = (packing.source.units - 1) // lanes + 1
        cdef Py_ssize_t depth = packing.source.depth, strips = vectors * packing.source.gates
        packing.pack = graph.kernels.pack
        if transposed:
            depth, strips = strips * lanes, (depth - 1) // lanes + 1
            packing.pack = graph.kernels.pack_transposed
        packing.target = self.backend.strips_for(depth, strips, vector)
        cdef Block block = take_block((depth | 1) * (strips | 1) * vector)
        packing.target.data = block.data
        self.blocks.append(block)
        # With the GIL held, so that threads that share a model do not each pack it.
        run_ranges(pack_range, &packing, vectors, 5.0 * depth * strips)
        return packing.target

    cdef lf_strips round(
        self, lf_strips source, Py_ssize_t depth, Py_ssize_t strips, const char *factors
    ) except *:
        """An int16 copy of packed weights, always strip after strip."""
        cdef Py_ssize_t vector = self.program.graph.vector_bytes
        cdef Py_ssize_t strip_bytes = ((depth + 1) // 2 + 1 | 1) * vector
        cdef Block block = take_block(strips * strip_bytes)
        cdef lf_strips target = lf_strips(block.data, vector, strip_bytes)
        cdef Rounding job
        job.kernels, job.depth, job.factors = self.program.graph.kernels, depth, factors
        job.target, job.source = target, source
        self.blocks.append(block)
        run_ranges(round_range, &job, strips, 3.0 * depth * strips)
        return target

    @cython.critical_section
    cdef int prepare_mixed(self) except -1:
        cdef Graph *graph = &self.program.graph
        cdef const Product *product
        cdef const Field *target
        cdef Rounded *rounded
        cdef lf_strips words
        cdef Block scales
        cdef Py_ssize_t size
        cdef int number, position
        for number in range(-1, graph.phase_count):
            for position in range(phase_at(graph, number).product_count):
                product = &phase_at(graph, number).products[position]
                rounded, target = &self.rounded[product.parameter], &graph.fields[product.target]
                if rounded.forward.data or product.one_hot:
                    continue
                if not pays_to_round(product.depth, target.columns):
                    continue
                size = product.depth * graph.kernels.itemsize + graph.vector_bytes
                self.blocks.append(scales := take_block(2 * size))
                graph.kernels.measure_inputs(
                    scales.data, scales.data + size,
                    matrix_of(self.program, product.parameter, self.arrays),
                )
                words = self.round(
                    self.forward[product.parameter], product.depth, target.strips,
                    scales.data + size,
                )
                if rounded.forward.data == NULL:
                    rounded.column_scales = scales.data
                    rounded.forward = words
        return 0

    @cython.critical_section
    cdef int prepare_backward(self, bint input_gradient, bint is_mixed) except -1:
        cdef Graph *graph = &self.program.graph
        cdef const Product *product
        cdef lf_strips packed
        cdef Py_ssize_t depth, strips
        cdef int number, position, index
        for number in range(-1 if input_gradient else 0, graph.phase_count):
            for position in range(phase_at(graph, number).product_count):
                product = &phase_at(graph, number).products[position]
                index, depth = product.parameter, graph.fields[product.target].columns
                if self.transposed[index].data == NULL:
                    packed = self.pack(index, True)
                    # Waiting for the pool lets other threads in, and one may be using its own.
                    if self.transposed[index].data == NULL:
                        self.transposed[index] = packed
                if not (is_mixed and pays_to_round(depth, product.depth)):
                    continue
                if self.rounded[index].transposed.data == NULL:
                    strips = graph.fields[product.source].vectors
                    packed = self.round(self.transposed[index], depth, strips, NULL)
                    if self.rounded[index].transposed.data == NULL:
                        self.rounded[index].transposed = packed
        return 0
