# Moves of whole rows: from a table, and along time. Backward adds each row to where it came from.

cdef inline Py_ssize_t place_among(
    const Py_ssize_t *rising, Py_ssize_t count, Py_ssize_t token
) noexcept nogil:
    cdef Py_ssize_t low = 0, half
    while count > 1:
        half = count // 2
        low += half * (rising[low + half] <= token)
        count -= half
    return low


@cython.final
cdef class LookUpJob(KernelJob):
    """Each token's row of the weights. Without weights, it gives the id itself, as a float.

    Without tokens, every id is 0. The ids of whole sequences are held as floats.
    A sparse gradient is a pair: the rows that were used, in rising order, and their values.
    """

    cdef Py_ssize_t tokens, table_rows
    cdef bint is_sparse, takes_floats
    # The table, or in backward its gradient, and the ids of that one's rows if it is sparse.
    cdef char *table
    cdef const Py_ssize_t *used

    def __cinit__(self, target, rows, operands, keys, settings):
        self.tokens, self.is_sparse, self.takes_floats = settings

    cdef inline Py_ssize_t token_at(self, lf_rows tokens, Py_ssize_t step) noexcept nogil:
        """Clamped, since another thread could change the array after it was checked."""
        cdef const char *x = tokens.data + step * tokens.stride if tokens.data else NULL
        cdef double number
        if x == NULL or self.takes_floats:
            number = number_at(self.kernels, x) if x else 0
            return <Py_ssize_t>min(number, self.tokens - 1) if number > 0 else 0
        return max(0, min((<const Py_ssize_t *>x)[0], self.tokens - 1))

    cdef cnp.ndarray live_tokens(self, const Call *call):
        cdef cnp.ndarray tokens = np.empty(call.batch * steps_in(call, self.rows), np.intp)
        cdef Py_ssize_t sequence, step, count = 0
        cdef lf_rows x
        for sequence in range(call.batch):
            x = rows_at(call, self.inputs[0], sequence, 0)
            for step in range(length_in(call, self.rows, sequence)):
                (<Py_ssize_t *>tokens.data)[count] = self.token_at(x, step)
                count += 1
        return tokens[:count]

    cdef Needs prepare(self, const Call *call) except *:
        cdef dict objects = <dict>call.objects
        cdef cnp.ndarray table, used = None
        cdef cnp.npy_intp[2] shape
        if self.weights_key is not None:
            table = objects[self.weights_key]
            if not (
                cnp.PyArray_ISCARRAY_RO(table) and table.itemsize == self.kernels.itemsize
                and table.ndim == 2 and table.shape[0] == self.tokens
                and table.shape[1] == self.outputs[0].width
            ):
                raise ValueError("the table does not have the layout that its layer needs")
            if self.backward:
                used = np.unique(self.live_tokens(call)) if self.is_sparse else None
                self.table_rows = self.tokens if used is None else len(used)
                self.used = NULL if used is None else <Py_ssize_t *>used.data
                shape = [self.table_rows, table.shape[1]]
                table = new_array(2, shape, cnp.PyArray_TYPE(table))
                objects[self.gradient_key] = table if used is None else (used, table)
            self.table = table.data
        # Backward also clears each row of the gradient.
        cdef double rows = max(<double>call.batch * steps_in(call, self.rows), 1)
        return self.shared(call, 1 + self.table_rows / rows if self.backward else 3, 0)

    cdef Py_ssize_t count_pieces(self, const Call *call) noexcept nogil:
        """In backward, a piece is a row of the table, so its sum has one order."""
        return self.table_rows if self.backward else call.batch * steps_in(call, self.rows)

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        cdef Py_ssize_t sequence, steps = steps_in(call, self.rows)
        if self.backward:
            self.sum_rows(call, first, last)
        elif first < last:
            for sequence in range(first // steps, (last - 1) // steps + 1):
                self.look_up(
                    call, sequence, max(first - sequence * steps, 0),
                    min(last - sequence * steps, steps),
                )

    cdef void look_up(
        self, const Call *call, Py_ssize_t sequence, Py_ssize_t first, Py_ssize_t last
    ) noexcept nogil:
        cdef Py_ssize_t step, token, length = length_in(call, self.rows, sequence)
        cdef Py_ssize_t size = self.outputs[0].width * self.kernels.itemsize
        cdef lf_rows x = rows_at(call, self.inputs[0], sequence, 0)
        cdef lf_rows y = rows_at(call, self.outputs[0], sequence, 0)
        for step in range(first, min(last, length)):
            token = self.token_at(x, step)
            if self.table:
                memcpy(y.data + step * y.stride, self.table + token * size, size)
            else:
                set_number(self.kernels, y.data + step * y.stride, token)
        for step in range(max(first, length), last):
            memset(y.data + step * y.stride, 0, size)

    cdef void sum_rows(self, const Call *call, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
        cdef Py_ssize_t sequence, step, row, width = self.outputs[0].width
        cdef Py_ssize_t size = width * self.kernels.itemsize
        cdef lf_rows x, dy
        memset(self.table + first * size, 0, (last - first) * size)
        for sequence in range(call.batch):
            x = rows_at(call, self.inputs[0], sequence, 0)
            dy = rows_at(call, self.d_outputs[0], sequence, 0)
            for step in range(length_in(call, self.rows, sequence)):
                row = self.token_at(x, step)
                if self.is_sparse:
                    row = place_among(self.used, self.table_rows, row)
                if first <= row < last:
                    self.kernels.add_row(self.table + row * size, dy.data + step * dy.stride, width)


cdef enum Move:
    CLEAR, FLIP, COMPACT, SPREAD, FIRST, LAST

MOVES = {
    "clear": CLEAR, "flip": FLIP, "compact": COMPACT, "spread": SPREAD, "first": FIRST, "last": LAST
}

# One sequence on both sides of a move. In backward, these are their gradients.
cdef struct Sides:
    const lf_kernels *kernels
    lf_rows x, y
    Py_ssize_t width
    bint backward


cdef inline void link(const Sides *s, Py_ssize_t target, Py_ssize_t source) noexcept nogil:
    cdef lf_rows y = lf_rows(s.y.data + target * s.y.stride, 0)
    cdef lf_rows x = lf_rows(s.x.data + source * s.x.stride, 0)
    if s.backward:
        s.kernels.copy(x, y, 1, s.width, True)
    else:
        memcpy(y.data, x.data, s.width * s.kernels.itemsize)


cdef inline void leave_zero(const Sides *s, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    if first < last and not s.backward:
        s.kernels.copy(
            lf_rows(s.y.data + first * s.y.stride, s.y.stride), ZEROS, last - first, s.width, False
        )


@cython.final
cdef class MoveJob(KernelJob):
    """The inputs are x, a mask, and for "spread" the initial h of each direction, if it repeats."""

    cdef Move move
    cdef int directions
    cdef bint reverse[2]

    def __cinit__(self, target, rows, operands, keys, settings):
        self.move, self.directions = MOVES[settings[0]], len(settings[1])
        for way in range(min(self.directions, 2)):
            self.reverse[way] = settings[1][way]

    cdef Needs prepare(self, const Call *call) except *:
        return self.shared(call, 0 if self.move >= FIRST and not self.backward else 2, 0)

    cdef void run_pieces(
        self, Call *call, Py_ssize_t first, Py_ssize_t last, char *scratch
    ) noexcept nogil:
        cdef const Operand *inputs = &self.d_inputs[0] if self.backward else &self.inputs[0]
        cdef Operand y = self.d_outputs[0] if self.backward else self.outputs[0]
        cdef Py_ssize_t sequence, steps = steps_in(call, self.rows)
        cdef lf_rows initial[2]
        cdef Sides sides
        cdef int way
        sides.kernels, sides.width, sides.backward = self.kernels, y.width, self.backward
        for sequence in range(first, last):
            sides.x = rows_at(call, inputs[0], sequence, 0)
            sides.y = rows_at(call, y, sequence, 0)
            for way in range(self.directions):
                initial[way] = rows_at(call, inputs[2 + way], sequence, 0)
                if self.backward:
                    self.kernels.copy(initial[way], ZEROS, 1, inputs[2 + way].width, False)
            if self.backward:
                self.kernels.copy(sides.x, ZEROS, steps, y.width, False)
            self.walk(
                &sides, rows_at(call, self.inputs[1], sequence, 0), initial,
                length_in(call, self.rows, sequence), steps, call.first_step,
            )

    cdef inline void walk(
        self, const Sides *sides, lf_rows mask, const lf_rows *initial, Py_ssize_t length,
        Py_ssize_t steps, Py_ssize_t first_step,
    ) noexcept nogil:
        cdef Py_ssize_t step, done = 0, count
        if self.move == FIRST or self.move == LAST:
            for done in range(length):
                step = done if self.move == FIRST else length - 1 - done
                if is_live(self.kernels, mask, step):
                    link(sides, 0, step)
                    return
            # A later window leaves what an earlier one has found.
            leave_zero(sides, 0, first_step == 0)
            return
        count = count_live(self.kernels, mask, length) if self.directions else 0
        for step in range(length):
            if self.move == FLIP:
                link(sides, step, length - 1 - step)
            elif is_live(self.kernels, mask, step):
                link(
                    sides, done if self.move == COMPACT else step,
                    done if self.move == SPREAD else step,
                )
                done += 1
            elif self.directions:
                self.repeat(sides[0], initial, step, done, count)
            elif self.move != COMPACT:
                leave_zero(sides, step, step + 1)
        leave_zero(sides, done if self.move == COMPACT else length, steps)

    cdef void repeat(
        self, Sides sides, const lf_rows *initial, Py_ssize_t step, Py_ssize_t done,
        Py_ssize_t count,
    ) noexcept nogil:
        """A masked step takes each direction's last output, where `done` of `count` lie before."""
        cdef lf_rows x = sides.x
        cdef Py_ssize_t source, offset
        cdef int way
        sides.width //= self.directions
        offset = sides.width * self.kernels.itemsize
        for way in range(self.directions):
            source = done if self.reverse[way] else done - 1
            sides.x = initial[way]
            if 0 <= source < count:
                sides.x = lf_rows(x.data + way * offset, x.stride)
            else:
                source = 0
            link(&sides, step, source)
            sides.y.data += offset
