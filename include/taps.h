/* Windows of time, channel by channel: the mean, the maximum or a weighted sum of their taps. */
#ifndef LF_TAPS_H
#define LF_TAPS_H

#include "rows.h"

#define EACH_PRESENT(tap, window) \
    for (ptrdiff_t tap = 0; tap < (window)->size; tap++) if ((window)->taps[tap].data)

INLINE ptrdiff_t count_present(const lf_window *window) {
    ptrdiff_t count = 0;
    EACH_PRESENT(tap, window) count++;
    return count;
}

INLINE vec load_at(lf_rows rows, ptrdiff_t r, ptrdiff_t k, ptrdiff_t lanes) {
    return v_load_first(row_of(rows, r) + k, lanes);
}

INLINE void add_at(lf_rows rows, ptrdiff_t r, ptrdiff_t k, ptrdiff_t lanes, vec term) {
    if (rows.data) v_store_first(row_of(rows, r) + k, load_at(rows, r, k, lanes) + term, lanes);
}

/* NaN wins. */
INLINE vec largest_tap(const lf_window *window, ptrdiff_t r, ptrdiff_t k, ptrdiff_t lanes) {
    vec best = v_splat(-INFINITY);
    EACH_PRESENT(tap, window) {
        const vec x = load_at(window->taps[tap], r, k, lanes);
        best = v_select(x != x, x, v_at_least(best, x));
    }
    return best;
}

/* These take `lanes` channels from k on, in every row. */
INLINE void combine_column(const lf_window *restrict window, ptrdiff_t present, ptrdiff_t k,
                           ptrdiff_t lanes) {
    for (ptrdiff_t r = 0; r < window->rows; r++) {
        vec y = v_zero();
        if (window->kind == LF_WEIGHTED_TAPS) {
            y = load_at(window->weights, window->size, k, lanes);
            EACH_PRESENT(tap, window)
                y = v_fma(load_at(window->taps[tap], r, k, lanes),
                          load_at(window->weights, tap, k, lanes), y);
        } else if (present && window->kind == LF_MEAN_OF_TAPS) {
            EACH_PRESENT(tap, window) y += load_at(window->taps[tap], r, k, lanes);
            y /= (real)present;
        } else if (present) {
            y = largest_tap(window, r, k, lanes);
        }
        v_store_first(row_of(window->y, r) + k, y, lanes);
    }
}

INLINE void pool_column_backward(const lf_window *restrict window, const lf_window *restrict d,
                                 ptrdiff_t present, ptrdiff_t k, ptrdiff_t lanes) {
    for (ptrdiff_t r = 0; r < window->rows; r++) {
        vec dy = load_at(d->y, r, k, lanes);
        if (window->kind == LF_MEAN_OF_TAPS) {
            dy /= (real)present;
            EACH_PRESENT(tap, window) add_at(d->taps[tap], r, k, lanes, dy);
            continue;
        }
        /* The first tap that has the maximum gets it all. */
        const vec best = largest_tap(window, r, k, lanes);
        EACH_PRESENT(tap, window) {
            const vec x = load_at(window->taps[tap], r, k, lanes);
            const ivec wins = (x == best) | (x != x);
            add_at(d->taps[tap], r, k, lanes, v_keep(wins, dy));
            dy = v_keep(~wins, dy);
        }
    }
}

INLINE void weigh_column_backward(const lf_window *restrict window, const lf_window *restrict d,
                                  ptrdiff_t k, ptrdiff_t lanes) {
    vec sum = v_zero();
    for (ptrdiff_t r = 0; r < window->rows; r++) sum += load_at(d->y, r, k, lanes);
    add_at(d->weights, window->size, k, lanes, sum);
    EACH_PRESENT(tap, window) {
        const vec weight = load_at(window->weights, tap, k, lanes);
        const lf_rows x = window->taps[tap], dx = d->taps[tap];
        sum = v_zero();
        for (ptrdiff_t r = 0; r < window->rows; r++) {
            const vec dy = load_at(d->y, r, k, lanes);
            sum = v_fma(dy, load_at(x, r, k, lanes), sum);
            add_at(dx, r, k, lanes, dy * weight);
        }
        add_at(d->weights, tap, k, lanes, sum);
    }
}

/* Without `gradients` it runs forward. A pool of no taps is zero. */
INLINE void walk_columns(const lf_window *window, const lf_window *gradients, ptrdiff_t present,
                         ptrdiff_t k, ptrdiff_t lanes) {
    if (!gradients) combine_column(window, present, k, lanes);
    else if (window->kind == LF_WEIGHTED_TAPS) weigh_column_backward(window, gradients, k, lanes);
    else if (present) pool_column_backward(window, gradients, present, k, lanes);
}

static void combine_taps(const lf_window *window, const lf_window *gradients) {
    const ptrdiff_t present = count_present(window), tail = window->width % LANES;
    for (ptrdiff_t k = 0; k + LANES <= window->width; k += LANES)
        walk_columns(window, gradients, present, k, LANES);
    if (tail) walk_columns(window, gradients, present, window->width - tail, tail);
}

#endif
