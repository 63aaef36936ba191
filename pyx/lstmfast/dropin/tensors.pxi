# PyTorch's tensors as memory, through DLPack's table of C functions.

cdef enum:
    DLPACK_MAJOR_VERSION = 1
    DLPACK_CPU = 1
    DLPACK_INTEGER = 0
    DLPACK_FLOAT = 2
    MAX_AXES = 8

# DLPack's DLTensor. Strides count elements.
cdef struct Tensor:
    char *data
    int32_t device_type, device_id, ndim
    uint8_t kind, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset

# The start of DLPack's DLPackExchangeAPI.
cdef struct Exchange:
    uint32_t major, minor
    void *older
    void *for_owned_tensors[3]
    int (*describe)(void *, Tensor *) except -1

cdef Exchange *exchange
cdef object torch, tensor_type, parameter_type, from_numpy


def bind(module):
    global exchange, torch, tensor_type, parameter_type, from_numpy
    exchange = <Exchange *>PyCapsule_GetPointer(
        module.Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api"
    )
    if exchange.major != DLPACK_MAJOR_VERSION:
        raise ImportError(f"lstmfast.torch needs DLPack 1, and this PyTorch has {exchange.major}")
    torch, tensor_type, parameter_type = module, module.Tensor, module.nn.Parameter
    from_numpy = module.from_numpy


cdef bint describe(tensor, Tensor *found) except -1:
    """Whether it is an ordinary, dense CPU tensor, which `found` then describes.

    The shape and the strides are the tensor's own, and good only until Python code runs.
    """
    if type(tensor) is not tensor_type and type(tensor) is not parameter_type:
        return False
    # The memory of these does not hold their values. A ZeroTensor has none at all.
    if tensor.is_neg() or tensor._is_zerotensor():
        return False
    try:
        exchange.describe(<void *>tensor, found)
    except (BufferError, RuntimeError):
        # It is sparse, nested or a transform's wrapper, or has no memory.
        return False
    if found.device_type != DLPACK_CPU or found.data == NULL:
        return False
    found.data += found.byte_offset
    return True


def are_plain(tensors, dtype):
    """Whether all are ordinary, dense CPU tensors of this dtype."""
    cdef Tensor found
    for tensor in tensors:
        if not (describe(tensor, &found) and tensor.dtype is dtype):
            return False
    return True


def as_array(tensor):
    """A view of a plain tensor. `Tensor.numpy` would forbid its owner ever to resize it."""
    cdef Tensor found
    if not describe(tensor, &found):
        raise TypeError(f"expected an ordinary tensor on the CPU, got {type(tensor).__name__}")
    cdef cnp.npy_intp shape[MAX_AXES]
    cdef cnp.npy_intp strides[MAX_AXES]
    cdef int axis, number = cnp.NPY_FLOAT32 if found.bits == 32 else cnp.NPY_FLOAT64
    if found.kind == DLPACK_INTEGER and found.bits == 64:
        number = cnp.NPY_INT64
    elif found.kind != DLPACK_FLOAT or found.bits < 32:
        raise TypeError(f"expected float32, float64 or int64, got {tensor.dtype}")
    if found.ndim > MAX_AXES:
        raise ValueError(f"expected at most {MAX_AXES} axes, got {found.ndim}")
    for axis in range(found.ndim):
        shape[axis], strides[axis] = found.shape[axis], found.strides[axis] * found.bits // 8
    cdef cnp.ndarray array = cnp.PyArray_New(
        cnp.ndarray, found.ndim, shape, number, strides, found.data, 0, 0, None
    )
    cnp.set_array_base(array, tensor)
    return array


# The sizes of a tensor's axes. Two of them may have a meaning: the sequences and the levels.
cdef struct Shape:
    int ndim, batch_axis, level_axis
    cnp.npy_intp sizes[3]


cdef Shape shape_of(Py_ssize_t rows, Py_ssize_t width) noexcept:
    """A matrix, or with rows of -1 a vector."""
    if rows < 0:
        return Shape(1, -1, -1, [width, 0, 0])
    return Shape(2, 0, -1, [rows, width, 0])


cdef Shape with_width(Shape shape, Py_ssize_t width) noexcept:
    shape.sizes[shape.ndim - 1] = width
    return shape


cdef inline lf_rows level_of(lf_sequences array, Py_ssize_t level) noexcept nogil:
    """Here a `sequence_stride` leads from level to level, and a `time_stride` from row to row."""
    if array.data == NULL:
        return lf_rows(NULL, 0)
    return lf_rows(array.data + level * array.sequence_stride, array.time_stride)


@cython.final
cdef class Tensors:
    """Reads and makes the tensors of one call, and keeps them alive."""

    cdef Py_ssize_t itemsize
    cdef list held
    # Whether all that were read were plain, of one dtype, and had the shapes asked for.
    cdef bint fit

    def __cinit__(self):
        self.held, self.fit = [], True

    cdef bint look_at(self, tensor, Tensor *found) except -1:
        """Describe it, if all fit so far. The first tensor sets the dtype."""
        self.fit = (
            self.fit and describe(tensor, found) and found.kind == DLPACK_FLOAT and found.bits >= 32
            and self.itemsize in (0, found.bits // 8)
        )
        if self.fit:
            self.itemsize = found.bits // 8
        return self.fit

    cdef lf_sequences read(self, tensor, Shape shape, bint is_dense=False) except *:
        """Its rows, with adjacent features. With `is_dense` the rows are adjacent too."""
        cdef Tensor found
        cdef int axis, last = shape.ndim - 1
        self.fit = self.look_at(tensor, &found) and found.ndim == shape.ndim
        for axis in range(shape.ndim):
            self.fit = self.fit and found.shape[axis] == shape.sizes[axis]
        if not self.fit:
            return lf_sequences(NULL, 0, 0)
        if (found.strides[last] != 1 and shape.sizes[last] > 1) or (
            is_dense and last and found.strides[0] != shape.sizes[last] and shape.sizes[0] > 1
        ):
            return self.read(tensor.contiguous(), shape, is_dense)
        self.held.append(tensor)
        return lf_sequences(
            found.data,
            found.strides[shape.level_axis] * self.itemsize if shape.level_axis >= 0 else 0,
            found.strides[shape.batch_axis] * self.itemsize if shape.batch_axis >= 0 else 0,
        )

    cdef lf_sequences make(self, list results, Shape shape) except *:
        """Append a new tensor to `results`."""
        cdef cnp.ndarray array = cnp.PyArray_EMPTY(
            shape.ndim, shape.sizes, cnp.NPY_FLOAT32 if self.itemsize == 4 else cnp.NPY_FLOAT64, 0
        )
        results.append(from_numpy(array))
        return lf_sequences(
            cnp.PyArray_BYTES(array),
            array.strides[shape.level_axis] if shape.level_axis >= 0 else 0,
            shape.sizes[shape.ndim - 1] * self.itemsize,
        )


cdef int share(range_task task, void *job, Py_ssize_t count, double cycles) except -1:
    """`run_ranges`, within PyTorch's limit on threads."""
    before = cap_own_threads(torch.get_num_threads()) if threads_for(count, cycles) > 1 else None
    with nogil:
        run_ranges(task, job, count, cycles)
    if before is not None:
        cap_own_threads(before)
    return 0
