/* A product with weights as users hold them: a row for each unit, dense along the depth.
 *
 * Nothing is packed, which suits weights that are read once and may then change. Vectors run along
 * the depth, so each sum ends with a fold of its lanes. The order of a sum is the same in any tile.
 */
#ifndef LF_UNPACKED_H
#define LF_UNPACKED_H

#include "kernels.h"
#include "simd.h"

/* With 16 registers, 3 rows by 4 units leave one for each row and one for the weights. */
#define UNPACKED_HEIGHT (VECTOR_REGISTERS == 16 ? 3 : 4)

/* Lane l of the result is the total of sums[l]. This is v_transpose, adding as it goes. */
INLINE vec totals_of(vec sums[LANES]) {
    UNROLLED for (int quad = 0; quad < LANES; quad += QUAD)
        UNROLLED for (int half = QUAD / 2; half; half /= 2)
            UNROLLED for (int s = 0; s < half; s++) {
                vec a = sums[quad + s], b = sums[quad + s + half];
                sums[quad + s] = V_SHUFFLE(a, b, ZIP_LOW) + V_SHUFFLE(a, b, ZIP_HIGH);
            }
#if QUADS > 1
    UNROLLED for (int half = QUADS / 2; half; half /= 2)
        UNROLLED for (int s = 0; s < half; s++) {
            vec a = sums[s * QUAD], b = sums[(s + half) * QUAD];
            sums[s * QUAD] = V_SHUFFLE(a, b, ZIP_QUADS_LOW) + V_SHUFFLE(a, b, ZIP_QUADS_HIGH);
        }
#endif
    return sums[0];
}

/* `height` rows from `left` on, times one vector of units, `width` of them at a time. */
INLINE void unpacked_tile(const int height, const int width, lf_rows out, lf_rows left,
                          const real *const units[LANES], ptrdiff_t depth, vec bias, int add) {
    vec unfolded[UNPACKED_HEIGHT][LANES];
    for (int unit = 0; unit < LANES; unit += width) {
        vec sums[UNPACKED_HEIGHT][8], held[UNPACKED_HEIGHT];
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int s = 0; s < width; s++) sums[r][s] = v_zero();
#define ADD_UNPACKED_TERMS(load)                                                                 \
    UNROLLED for (int r = 0; r < height; r++)                                                    \
        held[r] = load((const real *)(left.data + r * left.stride) + k);                         \
    UNROLLED for (int s = 0; s < width; s++) {                                                   \
        vec passing = load(units[unit + s] + k);                                                 \
        if (height > 1) V_IN_REGISTER(passing);                                                  \
        UNROLLED for (int r = 0; r < height; r++) sums[r][s] = v_fma(held[r], passing, sums[r][s]); \
    }
#define LOAD_LAST_TERMS(from) v_load_first(from, rest)
        ptrdiff_t k = 0;
        for (; k + LANES <= depth; k += LANES) { ADD_UNPACKED_TERMS(v_load) }
        const ptrdiff_t rest = (size_t)depth % LANES;
        if (rest) { ADD_UNPACKED_TERMS(LOAD_LAST_TERMS) }
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int s = 0; s < width; s++) unfolded[r][unit + s] = sums[r][s];
    }
    UNROLLED for (int r = 0; r < height; r++) {
        vec total = totals_of(unfolded[r]) + bias;
        char *to = out.data + r * out.stride;
        v_store(to, add ? total + v_load(to) : total);
    }
}

/* out [+]= left · weightsᵀ + bias, for the vectors of units [first, last) of every gate. The rows of
 * `out` are loose, and their padding repeats the last unit's product. `bias` may be NULL. */
static void multiply_unpacked(lf_rows out, lf_rows left, ptrdiff_t rows, const lf_matrix *weights,
                              const char *bias, ptrdiff_t first, ptrdiff_t last, int add) {
    const lf_matrix w = *weights;
    enum { WIDE = LANES < 8 ? LANES : 8, NARROW = LANES < 4 ? LANES : 4 };
    for (ptrdiff_t gate = 0; gate < w.gates; gate++)
        for (ptrdiff_t v = first; v < last; v++) {
            const ptrdiff_t unit = gate * w.units + v * LANES, live = w.units - v * LANES;
            const real *units[LANES];
            UNROLLED for (int lane = 0; lane < LANES; lane++)
                units[lane] = (const real *)w.data + (unit + smaller(lane, live - 1)) * w.depth;
            const vec start = bias ? v_load_first((const real *)bias + unit, live) : v_zero();
            lf_rows to = {out.data + (v * w.gates + gate) * VECTOR_BYTES, out.stride}, from = left;
#define UNPACKED_TILES(height, width)                                                  \
    for (; remaining >= height; remaining -= height) {                                 \
        unpacked_tile(height, width, to, from, units, w.depth, start, add);            \
        to.data += height * to.stride, from.data += height * from.stride;              \
    }
            ptrdiff_t remaining = rows;
            UNPACKED_TILES(UNPACKED_HEIGHT, NARROW)
            UNPACKED_TILES(2, NARROW)
            UNPACKED_TILES(1, WIDE)
        }
}

#endif
