"""One direction's parameters, laid out for the backend that multiplies by them."""

cimport cython
cimport numpy as cnp

from ._memory cimport Block, take_block
from ._program cimport Graph, Phase
from ._runtime cimport run_ranges

cnp.import_array()


cdef void multiply_in_tiles(const lf_kernels *kernels, const lf_product *product) noexcept nogil:
    kernels.multiply(product)


cdef class Backend:
    """Multiplies in register tiles. `enter` and `leave` surround each use."""

    def __cinit__(self):
        self.multiply, self.by_strips = multiply_in_tiles, True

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


cdef class PackedWeights:
    """A copy of `arrays`, which must not change while it lives. Backward's copy is made on use."""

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
        # An odd count of vectors between neighbours spreads them over the cache's sets.
        if self.backend.by_strips:
            packing.target = lf_strips(NULL, vector, (depth | 1) * vector)
        else:
            packing.target = lf_strips(NULL, (strips | 1) * vector, vector)
        cdef Block block = take_block((depth | 1) * (strips | 1) * vector)
        packing.target.data = block.data
        self.blocks.append(block)
        # With the GIL held, so that threads that share a model do not each pack it.
        run_ranges(pack_range, &packing, vectors, 5.0 * depth * strips)
        return packing.target

    @cython.critical_section
    cdef int prepare_backward(self, bint input_gradient) except -1:
        cdef Graph *graph = &self.program.graph
        cdef Phase *phase
        cdef lf_strips packed
        cdef int number, position, index
        for number in range(-1 if input_gradient else 0, graph.phase_count):
            phase = &graph.hoisted if number < 0 else &graph.phases[number]
            for position in range(phase.product_count):
                index = phase.products[position].parameter
                if self.transposed[index].data == NULL:
                    packed = self.pack(index, True)
                    # Waiting for the pool lets other threads in, and one may be using its own.
                    if self.transposed[index].data == NULL:
                        self.transposed[index] = packed
        return 0
