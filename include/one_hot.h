/* Products whose left side is one-hot. Each of its rows is given as the index of the one. */
#ifndef LF_ONE_HOT_H
#define LF_ONE_HOT_H

#include "packing.h"
#include "rows.h"

INLINE ptrdiff_t hot_index(const char *left, ptrdiff_t count) {
    real index = *(const real *)left;
    return index >= 0 && index < count ? (ptrdiff_t)index : 0;
}

/* out = left · right */
static void look_up(const lf_product *product) {
    const lf_product p = *product;
    for (ptrdiff_t r = 0; r < p.rows; r++) {
        ptrdiff_t index = hot_index(p.left.data + r * p.left.stride, p.depth);
        for (ptrdiff_t s = 0; s < p.strips; s++)
            v_store(row_of(p.out, r) + s * LANES, v_load(strip_at(p.right, s, index)));
    }
}

/* out = start + leftᵀ · right, where `start` is `out` or nothing. */
static void add_to_hot_rows(const lf_product *product) {
    const lf_product p = *product;
    if (!p.start.data) copy(p.out, p.start, p.rows, p.strips * LANES, 0);
    for (ptrdiff_t k = 0; k < p.depth; k++) {
        real *out = row_of(p.out, hot_index(p.left.data + k * p.left_depth_stride, p.rows));
        for (ptrdiff_t s = 0; s < p.strips; s++)
            v_store(out + s * LANES, v_load(out + s * LANES) + v_load(strip_at(p.right, s, k)));
    }
}

#endif
