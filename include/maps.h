/* Map: a fused run of elementwise functions over planes of rows × width elements.
 *
 * The planes are cut into tiles that fit the first level of cache, and each instruction passes over
 * a whole tile. So choosing the function costs little, and the values in between stay near.
 *
 * Only `copy` takes any strides. For the other functions, the columns of a plane are adjacent, or
 * else are all one number, of which its memory holds a whole vector.
 */
#ifndef LF_MAPS_H
#define LF_MAPS_H

#include "functions.h"

#define PLANE_AT(plane, row, column) \
    ((plane).data + (row) * (plane).row_stride + (column) * (plane).column_stride)

/* The strides between vectors, in loops whose inner one goes `down` the rows or along one. */
#define INNER(plane) (down ? plane.row_stride : plane.column_stride * LANES)
#define OUTER(plane) (down ? plane.column_stride * LANES : plane.row_stride)

INLINE lf_plane flipped(lf_plane plane) {
    return (lf_plane){plane.data, plane.column_stride, plane.row_stride};
}

typedef vec (*lanewise)(vec, vec, vec);

INLINE void map_plane(const lanewise function, const int arity, const lf_plane *planes,
                      const lf_instruction *instruction, ptrdiff_t rows, ptrdiff_t width) {
    const lf_plane out = planes[instruction->target], a = planes[instruction->sources[0]];
    const lf_plane b = arity > 1 ? planes[instruction->sources[1]] : a;
    const lf_plane c = arity > 2 ? planes[instruction->sources[2]] : a;
    const ptrdiff_t vectors = (size_t)width / LANES, tail = (size_t)width % LANES;
    /* The inner loop should not be a short one. */
    const int down = vectors <= 2 && rows > vectors;
    const ptrdiff_t to_step = INNER(out), a_step = INNER(a), b_step = INNER(b), c_step = INNER(c);
    for (ptrdiff_t line = 0; line < (down ? vectors : rows); line++) {
        char *to = out.data + line * OUTER(out);
        const char *x = a.data + line * OUTER(a), *y = b.data + line * OUTER(b);
        const char *z = c.data + line * OUTER(c);
        for (ptrdiff_t left = down ? rows : vectors; left; left--) {
            v_store(to, function(v_load(x), v_load(y), v_load(z)));
            to += to_step, x += a_step, y += b_step, z += c_step;
        }
    }
    const ptrdiff_t column = width - tail, stored = instruction->has_room ? LANES : tail;
    for (ptrdiff_t row = 0; tail && row < rows; row++) {
        vec x = v_load_first(PLANE_AT(a, row, column), tail);
        vec y = arity > 1 ? v_load_first(PLANE_AT(b, row, column), tail) : x;
        vec z = arity > 2 ? v_load_first(PLANE_AT(c, row, column), tail) : x;
        v_store_first(PLANE_AT(out, row, column), function(x, y, z), stored);
    }
}

#define EACH_FUNCTION(f)                                 \
    f(add, 2, a + b)                                     \
    f(subtract, 2, a - b)                                \
    f(multiply, 2, a * b)                                \
    f(divide, 2, a / b)                                  \
    f(multiply_add, 3, v_fma(a, b, c))                   \
    f(power, 2, v_power(a, b))                           \
    f(minimum, 2, v_select(b != b, b, v_at_most(a, b)))  \
    f(maximum, 2, v_select(b != b, b, v_at_least(a, b))) \
    f(clamp, 3, v_at_most(v_at_least(a, b), c))          \
    f(leaky, 2, v_select(a < 0, a * b, a))               \
    f(less, 2, v_keep(a < b, v_splat(1)))                \
    f(less_equal, 2, v_keep(a <= b, v_splat(1)))         \
    f(equal, 2, v_keep(a == b, v_splat(1)))              \
    f(where, 3, v_select(a != 0, b, c))                  \
    f(abs, 1, v_abs(a))                                  \
    f(round, 1, v_round(a))                              \
    f(floor, 1, v_floor(a))                              \
    f(trunc, 1, v_with_sign(v_floor(v_abs(a)), a))       \
    f(sqrt, 1, v_sqrt(a))                                \
    f(exp, 1, v_exp_to_infinity(a))                      \
    f(expm1, 1, v_expm1(a))                              \
    f(log, 1, v_any_log_of(a, a - 1))                    \
    f(log1p, 1, v_any_log_of(1 + a, a))                  \
    f(tanh, 1, v_tanh(a))                                \
    f(sigmoid, 1, v_sigmoid(a))                          \
    f(softplus, 1, v_softplus(a))                        \
    f(erf, 1, v_erf(a))                                  \
    f(sin, 1, v_each(BY_DTYPE(sinf, sin), a))            \
    f(cos, 1, v_each(BY_DTYPE(cosf, cos), a))            \
    f(atan, 1, v_each(BY_DTYPE(atanf, atan), a))

/* Runs of the functions above that gated cells are made of (lstmfast/graph/cells/maps.py). */
#define EACH_FUSED_FUNCTION(f)                            \
    f(gated, 2, b / (1 + v_odds_against(a)))              \
    f(gated_add, 3, b / (1 + v_odds_against(a)) + c)      \
    f(gated_tanh, 2, v_tanh_over(b, 1 + v_odds_against(a))) \
    f(sigmoid_slope, 3, a * b * (c * (1 - c)))            \
    f(tanh_slope, 3, a * b * (1 - c * c))                 \
    f(subtract_product, 3, c - a * b)                     \
    f(unless_zero, 2, v_keep(a != 0, b))                  \
    f(times_unless_zero, 2, v_keep(a != 0, a * b))        \
    f(if_less, 3, v_keep(a < b, c))                       \
    f(share_if_less, 3, v_select(a < b, c, v_keep(a == b, c * (real)0.5)))

/* Not INLINE: without optimisation, a call through a pointer cannot be inlined. */
#define DEFINE_FUNCTION(name, arity, result)                                           \
    static inline vec lanewise_##name(vec a, vec b, vec c) {                           \
        return (void)b, (void)c, result;                                               \
    }                                                                                  \
    static void map_##name(const lf_plane *planes, const lf_instruction *instruction,  \
                           ptrdiff_t rows, ptrdiff_t width) {                          \
        map_plane(lanewise_##name, arity, planes, instruction, rows, width);           \
    }
EACH_FUNCTION(DEFINE_FUNCTION)
EACH_FUSED_FUNCTION(DEFINE_FUNCTION)
DEFINE_FUNCTION(identity, 1, a)

/* The operands of map_dot. All x have the strides of the first, and so have all w. */
typedef struct {
    int taps, has_room;
    lf_plane out, start, x, w;
    const char *xs[LF_MAP_SOURCES / 2], *ws[LF_MAP_SOURCES / 2];
} dot_operands;

/* `count` results, from row and column on, that lie `down` the rows or along one. */
INLINE void dot_vectors(const int count, const int down, const dot_operands *d, ptrdiff_t row,
                        ptrdiff_t column, ptrdiff_t live) {
    const lf_plane x = d->x, w = d->w;
    const ptrdiff_t x_at = PLANE_AT(x, row, column) - x.data, w_at = PLANE_AT(w, row, column) - w.data;
    vec sums[8];
    UNROLLED for (int k = 0; k < count; k++)
        sums[k] = d->start.data
                      ? v_load_first(PLANE_AT(d->start, row, column) + k * INNER(d->start), live)
                      : v_zero();
    for (int tap = 0; tap < d->taps; tap++) {
        const char *term = d->xs[tap] + x_at, *factor = d->ws[tap] + w_at;
        if (count > 1 && (down || w.column_stride == 0)) {
            const vec held = v_load(factor);
            UNROLLED for (int k = 0; k < count; k++)
                sums[k] = v_fma(v_load(term + k * INNER(x)), held, sums[k]);
        } else {
            UNROLLED for (int k = 0; k < count; k++)
                sums[k] = v_fma(v_load_first(term + k * INNER(x), live),
                                v_load_first(factor + k * INNER(w), live), sums[k]);
        }
    }
    UNROLLED for (int k = 0; k < count; k++)
        v_store_first(PLANE_AT(d->out, row, column) + k * INNER(d->out), sums[k],
                      d->has_room ? LANES : live);
}

/* x₀ · w₀ + x₁ · w₁ + …, the taps of a depthwise convolution. An odd last source is added. */
static void map_dot(const lf_plane *planes, const lf_instruction *instruction, ptrdiff_t rows,
                    ptrdiff_t width) {
    const unsigned char *sources = instruction->sources;
    dot_operands d;
    d.taps = instruction->arity / 2, d.has_room = instruction->has_room;
    d.out = planes[instruction->target], d.x = planes[sources[0]], d.w = planes[sources[1]];
    d.start = instruction->arity % 2 ? planes[sources[2 * d.taps]] : (lf_plane){NULL, 0, 0};
    for (int tap = 0; tap < d.taps; tap++)
        d.xs[tap] = planes[sources[2 * tap]].data, d.ws[tap] = planes[sources[2 * tap + 1]].data;

    /* Down the rows, one load of a weight serves several. */
    const int down = d.w.row_stride == 0 && rows >= 4;
    const ptrdiff_t whole = width - (size_t)width % LANES;
    for (ptrdiff_t column = 0; down && column < whole; column += LANES) {
        ptrdiff_t row = 0;
        for (; row + 8 <= rows; row += 8) dot_vectors(8, 1, &d, row, column, LANES);
        for (; row + 4 <= rows; row += 4) dot_vectors(4, 1, &d, row, column, LANES);
        for (; row < rows; row++) dot_vectors(1, 1, &d, row, column, LANES);
    }
    for (ptrdiff_t row = 0; !down && row < rows; row++) {
        ptrdiff_t k = 0;
        for (; k + 4 * LANES <= whole; k += 4 * LANES) dot_vectors(4, 0, &d, row, k, LANES);
        for (; k + 2 * LANES <= whole; k += 2 * LANES) dot_vectors(2, 0, &d, row, k, LANES);
        if (k < whole) dot_vectors(1, 0, &d, row, k, LANES);
    }
    for (ptrdiff_t row = 0; whole < width && row < rows; row++)
        dot_vectors(1, 0, &d, row, whole, width - whole);
}

/* The columns of `to` are adjacent, and so are the rows of `from`. */
static void transpose_plane(lf_plane to, lf_plane from, ptrdiff_t rows, ptrdiff_t width) {
    for (ptrdiff_t column = 0; column < width; column += LANES)
        for (ptrdiff_t row = 0; row < rows; row += LANES) {
            const char *source = PLANE_AT(from, row, column);
            char *target = PLANE_AT(to, row, column);
            const ptrdiff_t tall = rows - row, wide = width - column;
            vec square[LANES];
            if (tall >= LANES && wide >= LANES) {
                UNROLLED for (int k = 0; k < LANES; k++)
                    square[k] = v_load(source + k * from.column_stride);
                v_transpose(square);
                UNROLLED for (int k = 0; k < LANES; k++)
                    v_store(target + k * to.row_stride, square[k]);
            } else if (smaller(tall, LANES) * smaller(wide, LANES) >= LANES * LANES / 2 &&
                       VECTOR_BYTES == 64) {
                UNROLLED for (int k = 0; k < LANES; k++)
                    square[k] = k < wide ? v_load_first(source + k * from.column_stride, tall)
                                         : v_zero();
                v_transpose(square);
                UNROLLED for (int k = 0; k < LANES; k++)
                    if (k < tall) v_store_first(target + k * to.row_stride, square[k], wide);
            } else {
                for (ptrdiff_t r = 0; r < smaller(tall, LANES); r++)
                    for (ptrdiff_t k = 0; k < smaller(wide, LANES); k++)
                        ((real *)(target + r * to.row_stride))[k] =
                            ((const real *)(source + k * from.column_stride))[r];
            }
        }
}

#define LANE_MIRRORED(lane) (LANES - 1 - lane)

/* The columns of `from` are adjacent, last first. A row's last two vectors may overlap. */
static void reverse_rows(lf_plane to, lf_plane from, ptrdiff_t rows, ptrdiff_t width) {
    for (ptrdiff_t row = 0; row < rows; row++)
        for (ptrdiff_t next = 0; next < width; next += LANES) {
            const ptrdiff_t k = smaller(next, width - LANES);
            const vec x = v_load(PLANE_AT(from, row, k + LANES - 1));
            v_store(PLANE_AT(to, row, k), V_SHUFFLE(x, x, LANE_MIRRORED));
        }
}

/* Lines that lie pages apart are more streams than the processor follows by itself. The next block
 * of a job goes on where each of them ends, so fetch that. */
INLINE void fetch_ahead(lf_plane plane, ptrdiff_t rows, ptrdiff_t width) {
    const int down = plane.row_stride == sizeof(real);
    const ptrdiff_t apart = down ? plane.column_stride : plane.row_stride;
    const ptrdiff_t bytes = (down ? rows : width) * sizeof(real), ahead = bytes < 256 ? 256 : bytes;
    for (ptrdiff_t line = 0; apart > 8192 && bytes <= 1024 && line < (down ? width : rows); line++)
        for (ptrdiff_t k = 0; k < bytes; k += 64)
            __builtin_prefetch(plane.data + line * apart + ahead + k, 0, 2);
}

static void map_copy(const lf_plane *planes, const lf_instruction *instruction, ptrdiff_t rows,
                     ptrdiff_t width) {
    lf_plane to = planes[instruction->target], from = planes[instruction->sources[0]];
    const ptrdiff_t item = sizeof(real);
    const int can_transpose = rows >= LANES / 2 && width >= LANES / 2;
    fetch_ahead(from, rows, width);
    fetch_ahead(to, rows, width);
    if (to.column_stride == item && from.column_stride == item) {
        map_identity(planes, instruction, rows, width);
    } else if (to.column_stride == item && from.column_stride == 0) {
        for (ptrdiff_t row = 0; row < rows; row++) {
            const vec value = v_splat(*(const real *)PLANE_AT(from, row, 0));
            for (ptrdiff_t k = 0; k < width; k += LANES)
                v_store_first(PLANE_AT(to, row, k), value,
                              instruction->has_room ? LANES : width - k);
        }
    } else if (to.column_stride == item && from.column_stride == -item && width >= LANES) {
        reverse_rows(to, from, rows, width);
    } else if (can_transpose && to.column_stride == item && from.row_stride == item) {
        transpose_plane(to, from, rows, width);
    } else if (can_transpose && to.row_stride == item && from.column_stride == item) {
        transpose_plane(flipped(to), flipped(from), width, rows);
    } else {
        const ptrdiff_t lines = smaller(rows, width), length = rows + width - lines;
        if (rows > width) to = flipped(to), from = flipped(from);
        for (ptrdiff_t line = 0; line < lines; line++)
            _Pragma("GCC unroll 4") for (ptrdiff_t k = 0; k < length; k++)
                *(real *)PLANE_AT(to, line, k) = *(const real *)PLANE_AT(from, line, k);
    }
}

#define LIST_FUNCTION(name, arity, result) {#name, arity, map_##name},
static const lf_function functions[] = {
    {"copy", 1, map_copy}, {"dot", 0, map_dot}, EACH_FUNCTION(LIST_FUNCTION)
    EACH_FUSED_FUNCTION(LIST_FUNCTION){NULL, 0, NULL}};

/* The first `operands` planes are whole, and the rest are temporaries of one tile. */
static void map(const lf_map *program, lf_plane *planes, ptrdiff_t rows, ptrdiff_t width) {
    const lf_map m = *program;
    char *corners[LF_MAP_PLANES];
    const int is_tiled = rows > m.tile_rows || width > m.tile_width;
    for (int index = 0; is_tiled && index < m.operands; index++) corners[index] = planes[index].data;
    for (ptrdiff_t row = 0; row < rows; row += m.tile_rows)
        for (ptrdiff_t column = 0; column < width; column += m.tile_width) {
            for (int index = 0; is_tiled && index < m.operands; index++)
                planes[index].data = corners[index] + row * planes[index].row_stride +
                                     column * planes[index].column_stride;
            const ptrdiff_t tall = smaller(m.tile_rows, rows - row);
            const ptrdiff_t wide = smaller(m.tile_width, width - column);
            for (const lf_instruction *i = m.instructions; i < m.instructions + m.count; i++)
                i->run(planes, i, tall, wide);
        }
}

#endif
