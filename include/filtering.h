/* Winograd's minimal filtering, and the plain way as its smallest case.
 *
 * A tile of m outputs and a piece of r taps are polynomials, with m + r = 9. They are multiplied at
 * eight points: 0, ±1, ±2, ±½ and infinity. So a convolution takes 8 products in place of m · r.
 * Outputs and taps go to the points by the points' powers, and the 8 inputs that they span by the
 * weights of interpolation. `from_points` is the transpose of `to_points`, so the two also give
 * every gradient.
 */
#ifndef LF_FILTERING_H
#define LF_FILTERING_H

#include "rows.h"

#define PAIRS 3

/* A step's weight at 0, at 1, 2 and ½, or at infinity. At −1, −2 and −½, odd steps change sign. */
INLINE real weight_at(const int count, const int point, const int step) {
    static const double powers[PAIRS + 1][LF_POINTS] = {
        {1},
        {1, 1, 1, 1, 1, 1, 1},
        {1, 2, 4, 8, 16, 32, 64},
        {1, 0.5, 0.25, 0.125, 0.0625, 0.03125, 0.015625},
    };
    static const double scales[PAIRS + 2] = {1, -2.0 / 9, 1.0 / 90, 32.0 / 45, 1};
    static const double interpolation[PAIRS + 2][LF_POINTS] = {
        {1, 0, -5.25, 0, 5.25, 0, -1, 0},
        {0, 1, 1, -4.25, -4.25, 1, 1, 0},
        {0, 0.5, 0.25, -2.5, -1.25, 2, 1, 0},
        {0, 2, 4, -2.5, -5, 0.5, 1, 0},
        {0, -1, 0, 5.25, 0, -5.25, 0, 1},
    };
    if (count == LF_POINTS) return scales[point] * interpolation[point][step];
    return point > PAIRS ? step == count - 1 : powers[point][step];
}

/* Sums start from −0, as the compiler may then drop the first addition. */
INLINE vec plus_weighted(vec sum, const real weight, vec x) {
    return weight == 0 ? sum : weight == 1 ? sum + x : v_fma(v_splat(weight), x, sum);
}

#define EACH_STEP(step) UNROLLED for (int step = 0; step < count; step++)
#define EACH_PAIR(pair) UNROLLED for (int pair = 1; pair <= PAIRS; pair++)
#define POINT(number) (points + (number) * point_stride)

INLINE void vector_to_points(const int count, real *const steps[], ptrdiff_t k, ptrdiff_t lanes,
                             char *points, ptrdiff_t point_stride) {
    vec x[LF_POINTS], zero = -v_zero(), infinity = zero;
    EACH_STEP(step) x[step] = steps[step] ? v_load_first(steps[step] + k, lanes) : v_zero();
    EACH_STEP(step) zero = plus_weighted(zero, weight_at(count, 0, step), x[step]);
    v_store(POINT(0), zero);
    if (count == 1) return;
    EACH_PAIR(pair) {
        vec sums[2] = {-v_zero(), -v_zero()};
        EACH_STEP(step)
            sums[step % 2] = plus_weighted(sums[step % 2], weight_at(count, pair, step), x[step]);
        v_store(POINT(2 * pair - 1), sums[0] + sums[1]);
        v_store(POINT(2 * pair), sums[0] - sums[1]);
    }
    EACH_STEP(step) infinity = plus_weighted(infinity, weight_at(count, PAIRS + 1, step), x[step]);
    v_store(POINT(LF_POINTS - 1), infinity);
}

INLINE void vector_from_points(const int count, const int adds, real *const steps[], ptrdiff_t k,
                               ptrdiff_t lanes, const char *points, ptrdiff_t point_stride) {
    /* For the even steps and for the odd ones. */
    vec terms[PAIRS + 2][2] = {0};
    terms[0][0] = terms[0][1] = v_load(POINT(0));
    if (count > 1) {
        EACH_PAIR(pair) {
            const vec plus = v_load(POINT(2 * pair - 1)), minus = v_load(POINT(2 * pair));
            terms[pair][0] = plus + minus, terms[pair][1] = plus - minus;
        }
        terms[PAIRS + 1][0] = terms[PAIRS + 1][1] = v_load(POINT(LF_POINTS - 1));
    }
    EACH_STEP(step) {
        if (!steps[step]) continue;
        vec y = adds ? v_load_first(steps[step] + k, lanes) : -v_zero();
        UNROLLED for (int point = 0; point < PAIRS + 2; point++)
            if (count > 1 || point == 0)
                y = plus_weighted(y, weight_at(count, point, step), terms[point][step % 2]);
        v_store_first(steps[step] + k, y, lanes);
    }
}

enum { TO_POINTS, FROM_POINTS, ADDED_FROM_POINTS };

INLINE void move_vector(const int way, const int count, real *const steps[], ptrdiff_t first,
                        char *points, ptrdiff_t point_stride, ptrdiff_t k, ptrdiff_t lanes) {
    points += k * sizeof(real);
    if (way == TO_POINTS) vector_to_points(count, steps, first + k, lanes, points, point_stride);
    else vector_from_points(count, way == ADDED_FROM_POINTS, steps, first + k, lanes, points,
                            point_stride);
}

INLINE void move_tiles(const int way, const int count, const lf_tiles *tiles) {
    const ptrdiff_t width = tiles->width, groups = tiles->groups, rest = width % LANES;
    const ptrdiff_t point_stride = tiles->point_stride, group_stride = tiles->group_stride;
    for (ptrdiff_t r = 0; r < tiles->rows; r++) {
        real *steps[LF_POINTS];
        EACH_STEP(step) {
            char *first = tiles->steps[step];
            steps[step] = first ? (real *)(first + r * tiles->stride) : NULL;
        }
        char *points = (char *)row_of(tiles->points, r);
        for (ptrdiff_t first = 0; first < groups * width; first += width, points += group_stride) {
            for (ptrdiff_t k = 0; k + LANES <= width; k += LANES)
                move_vector(way, count, steps, first, points, point_stride, k, LANES);
            /* A whole vector that overlaps the one before is faster to store than a part. */
            if (rest && way == FROM_POINTS && width > LANES)
                move_vector(way, count, steps, first, points, point_stride, width - LANES, LANES);
            else if (rest)
                move_vector(way, count, steps, first, points, point_stride, width - rest, rest);
        }
    }
}

/* One step of a vector or two, down all the rows at once, as a loop along it would take longer. */
INLINE void move_narrow_tiles(const int way, const lf_tiles *tiles) {
    const lf_tiles t = *tiles;
    for (ptrdiff_t group = 0; group < t.groups; group++)
        for (ptrdiff_t k = 0; k < t.width; k += LANES) {
            const ptrdiff_t lanes = t.width - k;
            _Pragma("GCC unroll 4") for (ptrdiff_t r = 0; r < t.rows; r++) {
                real *step = (real *)(t.steps[0] + r * t.stride);
                char *points = (char *)row_of(t.points, r) + group * t.group_stride;
                move_vector(way, 1, &step, group * t.width, points, 0, k, lanes);
            }
        }
}

#define IS_NARROW(tiles) (tiles->count == 1 && tiles->width <= 2 * LANES && tiles->steps[0])
#define FOR_COUNT(way, number) \
    if (tiles->count == number) move_tiles(way, number, tiles);
#define FOR_POWERS(way)                                   \
    FOR_COUNT(way, 2) FOR_COUNT(way, 3) FOR_COUNT(way, 4) \
    FOR_COUNT(way, 5) FOR_COUNT(way, 6) FOR_COUNT(way, 7)

static void to_points(const lf_tiles *tiles) {
    if (IS_NARROW(tiles)) {
        move_narrow_tiles(TO_POINTS, tiles);
    } else {
        FOR_COUNT(TO_POINTS, 1) FOR_POWERS(TO_POINTS) FOR_COUNT(TO_POINTS, LF_POINTS)
    }
}

static void from_points(const lf_tiles *tiles, int adds) {
    if (adds) {
        FOR_COUNT(ADDED_FROM_POINTS, 1) FOR_POWERS(ADDED_FROM_POINTS)
        FOR_COUNT(ADDED_FROM_POINTS, LF_POINTS)
    } else {
        FOR_COUNT(FROM_POINTS, 1) FOR_POWERS(FROM_POINTS)
    }
}

INLINE void find_beyond(lf_rows x, ptrdiff_t r, real limit, ivec *found, ptrdiff_t k,
                        const int count, ptrdiff_t lanes) {
    EACH_OF_BLOCK(v, at, k, count) *found |= ~(v_abs(load_at(x, r, at, lanes)) < limit);
}

INLINE int are_below(lf_rows x, ptrdiff_t rows, ptrdiff_t width, real limit) {
    ivec found = {0};
    if (x.stride == width * (ptrdiff_t)sizeof(real)) width *= rows, rows = 1;
    for (ptrdiff_t r = 0; r < rows; r++) COVERING_ROW(width, find_beyond, x, r, limit, &found);
    return v_total(v_keep(found, v_splat(1)))[0] == 0;
}

INLINE double energy_of_rows(lf_rows x, ptrdiff_t first, ptrdiff_t rows, ptrdiff_t width) {
    vec sum = v_zero();
    if (x.stride == width * (ptrdiff_t)sizeof(real)) width *= rows, rows = 1;
    for (ptrdiff_t r = first; r < first + rows; r++)
        for (ptrdiff_t k = 0; k < width; k += LANES) {
            const vec terms = load_at(x, r, k, width - k);
            sum = v_fma(terms, terms, sum);
        }
    return v_total(sum)[0];
}

/* Whether all are finite, and no run of rows is LF_TILE_SPREAD times the size of another. A run
 * starts every `step` rows. Its size is its root mean square, or `least_size` if that is more. */
static int are_moderate(lf_rows x, ptrdiff_t rows, ptrdiff_t width, ptrdiff_t run, ptrdiff_t step,
                        double least_size) {
    if (least_size > 0 && are_below(x, rows, width, LF_TILE_SPREAD * least_size)) return 1;
    double least_energy = INFINITY, most_energy = 0;
    run = run < rows ? run : rows;
    for (ptrdiff_t r = 0; r < rows - run + step; r += step) {
        /* The last run ends with the rows, as a shorter one could be small by chance. */
        const double energy = energy_of_rows(x, r + run > rows ? rows - run : r, run, width);
        if (!isfinite(energy)) return 0;
        least_energy = energy < least_energy ? energy : least_energy;
        most_energy = energy > most_energy ? energy : most_energy;
    }
    least_energy = fmax(least_energy, least_size * least_size * run * width);
    return most_energy <= LF_TILE_SPREAD * LF_TILE_SPREAD * least_energy;
}

#endif
