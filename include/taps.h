/* Windows of time, channel by channel: the mean, the maximum or a weighted sum of their taps. */
#ifndef LF_TAPS_H
#define LF_TAPS_H

#include "rows.h"

#define EACH_PRESENT(tap, window) \
    for (ptrdiff_t tap = 0; tap < (window)->size; tap++) if ((window)->taps[tap].data)

INLINE void add_at(lf_rows rows, ptrdiff_t r, ptrdiff_t k, ptrdiff_t lanes, vec term) {
    store_at(rows, r, k, lanes, load_at(rows, r, k, lanes) + term);
}

/* A NaN wins a maximum. */
INLINE void pool_block(const int kind, const lf_window *window, real share, ptrdiff_t r,
                       vec y[ROW_BLOCK], ptrdiff_t k, const int count, ptrdiff_t lanes) {
    EACH_OF_BLOCK(v, at, k, count) y[v] = v_splat(kind == LF_MAX_OF_TAPS ? -INFINITY : 0);
    EACH_PRESENT(tap, window) {
        const lf_rows own = window->taps[tap];
        EACH_OF_BLOCK(v, at, k, count) {
            const vec x = load_at(own, r, at, lanes);
            if (kind == LF_MEAN_OF_TAPS) y[v] += x;
            else y[v] = (vec)((ivec)v_at_least(y[v], x) | (x != x));
        }
    }
    if (kind == LF_MEAN_OF_TAPS) EACH_OF_BLOCK(v, at, k, count) y[v] *= share;
}

INLINE void pool_forward_block(const int kind, const lf_window *window, real share, ptrdiff_t r,
                               ptrdiff_t k, const int count, ptrdiff_t lanes) {
    vec y[ROW_BLOCK];
    pool_block(kind, window, share, r, y, k, count, lanes);
    EACH_OF_BLOCK(v, at, k, count) store_at(window->y, r, at, lanes, y[v]);
}

/* The rows that share each load of a weight. */
#define WEIGHTED_ROWS (VECTOR_REGISTERS / 8)

INLINE void weighted_forward_block(const int rows, const lf_window *window, ptrdiff_t first,
                                   ptrdiff_t k, const int count, ptrdiff_t lanes) {
#define EACH_ROW(r) UNROLLED for (int r = 0; r < rows; r++)
    vec y[WEIGHTED_ROWS][ROW_BLOCK];
    EACH_OF_BLOCK(v, at, k, count)
        EACH_ROW(r) y[r][v] = load_at(window->weights, window->size, at, lanes);
    EACH_PRESENT(tap, window) {
        const lf_rows x = window->taps[tap];
        EACH_OF_BLOCK(v, at, k, count) {
            const vec weight = load_at(window->weights, tap, at, lanes);
            EACH_ROW(r) y[r][v] = v_fma(load_at(x, first + r, at, lanes), weight, y[r][v]);
        }
    }
    EACH_ROW(r) EACH_OF_BLOCK(v, at, k, count) store_at(window->y, first + r, at, lanes, y[r][v]);
#undef EACH_ROW
}

/* One tap of all the rows, so that its weights and their gradient stay in registers. The tap after
 * the last is the bias. */
INLINE void weighted_backward_block(const lf_window *window, const lf_window *d, ptrdiff_t tap,
                                    ptrdiff_t k, const int count, ptrdiff_t lanes) {
    const lf_rows none = {0}, x = tap < window->size ? window->taps[tap] : none;
    const lf_rows dx = tap < window->size ? d->taps[tap] : none;
    vec weight[ROW_BLOCK], sum[ROW_BLOCK] = {0};
    EACH_OF_BLOCK(v, at, k, count) weight[v] = load_at(window->weights, tap, at, lanes);
    for (ptrdiff_t r = 0; r < window->rows; r++) EACH_OF_BLOCK(v, at, k, count) {
        const vec dy = load_at(d->y, r, at, lanes);
        sum[v] = x.data ? v_fma(dy, load_at(x, r, at, lanes), sum[v]) : sum[v] + dy;
        if (dx.data) add_at(dx, r, at, lanes, dy * weight[v]);
    }
    if (d->weights.data) EACH_OF_BLOCK(v, at, k, count) add_at(d->weights, tap, at, lanes, sum[v]);
}

INLINE void pool_backward_block(const int kind, const lf_window *window, const lf_window *d,
                                real share, ptrdiff_t r, ptrdiff_t k, const int count,
                                ptrdiff_t lanes) {
    vec dy[ROW_BLOCK], best[ROW_BLOCK] = {0};
    if (kind == LF_MAX_OF_TAPS) pool_block(kind, window, share, r, best, k, count, lanes);
    EACH_OF_BLOCK(v, at, k, count) dy[v] = load_at(d->y, r, at, lanes);
    EACH_PRESENT(tap, window) {
        const lf_rows own = window->taps[tap], dx = d->taps[tap];
        EACH_OF_BLOCK(v, at, k, count) {
            vec term = dy[v] * share;
            if (kind == LF_MAX_OF_TAPS) {
                /* The first tap that has the maximum gets it all. */
                const vec x = load_at(own, r, at, lanes);
                const ivec wins = (x == best[v]) | (x != x);
                term = v_keep(wins, dy[v]), dy[v] = v_keep(~wins, dy[v]);
            }
            if (dx.data) add_at(dx, r, at, lanes, term);
        }
    }
}

INLINE void weigh_rows(const lf_window window, const lf_window *gradients) {
    if (!gradients) {
        ptrdiff_t r = 0;
        for (; r + WEIGHTED_ROWS <= window.rows; r += WEIGHTED_ROWS)
            COVERING_ROW(window.width, weighted_forward_block, WEIGHTED_ROWS, &window, r);
        for (; r < window.rows; r++) COVERING_ROW(window.width, weighted_forward_block, 1, &window, r);
        return;
    }
    const lf_window d = *gradients;
    for (ptrdiff_t tap = 0; tap <= window.size; tap++)
        if (tap == window.size ? d.weights.data : window.taps[tap].data)
            ALONG_ROW(window.width, weighted_backward_block, &window, &d, tap);
}

INLINE void pool_rows(const int kind, const lf_window window, const lf_window *gradients, real share) {
    if (!gradients) {
        for (ptrdiff_t r = 0; r < window.rows; r++)
            COVERING_ROW(window.width, pool_forward_block, kind, &window, share, r);
        return;
    }
    const lf_window d = *gradients;
    for (ptrdiff_t r = 0; r < window.rows; r++)
        ALONG_ROW(window.width, pool_backward_block, kind, &window, &d, share, r);
}

/* Without `gradients` it runs forward. A pool of no taps is zero. */
static void combine_taps(const lf_window *window, const lf_window *gradients) {
    ptrdiff_t present = 0;
    EACH_PRESENT(tap, window) present++;
    if (window->kind == LF_WEIGHTED_TAPS) weigh_rows(*window, gradients);
    else if (window->kind == LF_MAX_OF_TAPS && present)
        pool_rows(LF_MAX_OF_TAPS, *window, gradients, 1);
    else pool_rows(LF_MEAN_OF_TAPS, *window, gradients, present ? (real)1 / present : 0);
}

#endif
