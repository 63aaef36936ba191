/* The matrix product, as register tiles over strips.
 *
 * Every element is summed in order of depth whatever tile it falls in, so a row's result does not
 * depend on its batch or on how the work is split.
 */
#ifndef LF_PRODUCT_H
#define LF_PRODUCT_H

#include "integers.h"

/* Three quarters of the registers hold sums, and the rest one side of the next multiply-adds.
 * Integers without a dot-product instruction need two more for the steps of one. */
#define TILE_SUMS(kind) (VECTOR_REGISTERS * 3 / 4 - (kind == LF_INT16 || kind == LF_INT8 ? 2 : 0))
/* Each row and each strip needs a general register for its address. */
#define TILE_SIDE 8
/* The width that needs the fewest loads per multiply-add when rows are plentiful. */
#define TILE_WIDTH (VECTOR_REGISTERS / 8)
/* Deeper products are cut, so that a tile's strips stay in cache while the rows pass by. */
#define DEPTH_BLOCK (VECTOR_REGISTERS > 16 ? 256 : 512)
/* The tiles that do most of a large product, and the depth from which unrolling them pays. */
#define IS_BULK_TILE(height, width) \
    (width == TILE_WIDTH && (height + 2) * width > TILE_SUMS(LF_FLOATS))
#define BULK_DEPTH 32

INLINE vec multiply_add(const int kind, factor left, vec right, vec sums) {
    return kind == LF_FLOATS ? v_fma(left.value, right, sums) : v_add_words(kind, sums, left, right);
}

INLINE factor factor_at(const int kind, const char *left) {
    if (kind == LF_FLOATS) return (factor){v_splat(*(const real *)left), v_zero()};
    return (factor){v_splat_word(left), IS_SPLIT(kind) ? v_splat_word(left + 4) : v_zero()};
}

#define EACH_SUM(r, s) \
    UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int s = 0; s < width; s++)
#define LEFT(r) (left + r * p.left.stride)
#define LEFT_NUMBER(r) v_splat(*(const real *)LEFT(r))
#define RIGHT(s) v_load(right + s * p.right.strip_stride)
#define NEXT_TERMS()                                       \
    (add_terms(kind, height, width, p, left, right, sums), \
     left += p.left_depth_stride * left_words, right += p.right.depth_stride)
#define START(r, s) v_load(start + r * p.start.stride + s * VECTOR_BYTES)

/* One term of the depth, for each sum of a tile. */
INLINE void add_terms(const int kind, const int height, const int width, const lf_product p,
                      const char *left, const char *right, vec sums[TILE_SIDE][TILE_SIDE]) {
    if (width <= height) {
        vec held[TILE_SIDE];
        UNROLLED for (int s = 0; s < width; s++) held[s] = RIGHT(s);
        UNROLLED for (int r = 0; r < height; r++) {
            factor passing = factor_at(kind, LEFT(r));
            UNROLLED for (int s = 0; s < width; s++)
                sums[r][s] = multiply_add(kind, passing, held[s], sums[r][s]);
        }
    } else {
        factor held[TILE_SIDE];
        UNROLLED for (int r = 0; r < height; r++) held[r] = factor_at(kind, LEFT(r));
        UNROLLED for (int s = 0; s < width; s++) {
            vec passing = RIGHT(s);
            if (height > 1) V_IN_REGISTER(passing);
            UNROLLED for (int r = 0; r < height; r++)
                sums[r][s] = multiply_add(kind, held[r], passing, sums[r][s]);
        }
    }
}

/* `count` tiles of height × width vectors, one below the other, from `row` and `strip` on. */
INLINE void multiply_tiles(const int kind, const int height, const int width,
                           const lf_product *product, ptrdiff_t row, ptrdiff_t strip,
                           ptrdiff_t count) {
    const lf_product p = *product;
    const ptrdiff_t column = strip * VECTOR_BYTES, left_words = 1 + IS_SPLIT(kind);
    for (; count; count--, row += height) {
        const char *left = p.left.data + row * p.left.stride;
        const char *right = p.right.data + strip * p.right.strip_stride;
        const char *start = p.start.data ? p.start.data + row * p.start.stride + column : NULL;
        vec sums[TILE_SIDE][TILE_SIDE];
        EACH_SUM(r, s) sums[r][s] = v_zero();
        if (kind == LF_FLOATS && start && !p.start_last) EACH_SUM(r, s) sums[r][s] = START(r, s);
        if (BYTE_OFFSET && (kind == LF_INT8 || kind == LF_INT8_DOT))
            EACH_SUM(r, s) sums[r][s] = v_splat_word(LEFT(r) + (p.depth * left_words + 1) * sizeof(real));

        ptrdiff_t remaining = p.depth;
        if (kind == LF_FLOATS && IS_BULK_TILE(height, width) && remaining > BULK_DEPTH) {
            /* A large result is not in cache, so ask for this tile's and for the one beside it. */
            UNROLLED for (int r = 0; r < height; r++) {
                const char *own = p.out.data + (row + r) * p.out.stride + column;
                __builtin_prefetch(own, 1), __builtin_prefetch(own + width * VECTOR_BYTES, 1);
            }
            _Pragma("GCC unroll 4") do NEXT_TERMS(); while (--remaining);
        } else {
            do NEXT_TERMS(); while (--remaining);
        }

        if (kind != LF_FLOATS) {
            EACH_SUM(r, s) sums[r][s] = v_from_integers(sums[r][s]) * RIGHT(s);
            if (start) EACH_SUM(r, s) sums[r][s] = v_fma(sums[r][s], LEFT_NUMBER(r), START(r, s));
            else EACH_SUM(r, s) sums[r][s] *= LEFT_NUMBER(r);
        } else if (start && p.start_last) {
            EACH_SUM(r, s) sums[r][s] += START(r, s);
        }
        char *out = p.out.data + row * p.out.stride + column;
        EACH_SUM(r, s) v_store(out + r * p.out.stride + s * VECTOR_BYTES, sums[r][s]);
    }
}

typedef void (*tile_function)(const lf_product *, ptrdiff_t row, ptrdiff_t strip, ptrdiff_t count);

#define EACH_WIDTH(f, k, h) \
    f(k, h, 1) f(k, h, 2) f(k, h, 3) f(k, h, 4) f(k, h, 5) f(k, h, 6) f(k, h, 7) f(k, h, 8)
#define EACH_TILE(f, k)                                                             \
    EACH_WIDTH(f, k, 1) EACH_WIDTH(f, k, 2) EACH_WIDTH(f, k, 3) EACH_WIDTH(f, k, 4) \
    EACH_WIDTH(f, k, 5) EACH_WIDTH(f, k, 6) EACH_WIDTH(f, k, 7) EACH_WIDTH(f, k, 8)
#define EACH_KIND(f, g) \
    f(g, LF_FLOATS) f(g, LF_INT16) f(g, LF_INT8) f(g, LF_INT16_DOT) f(g, LF_INT8_DOT)
#define DEFINE_TILE(k, h, w)                                                                       \
    static void tile_##k##_##h##x##w(const lf_product *p, ptrdiff_t row, ptrdiff_t s, ptrdiff_t n) { \
        if (IS_BUILT(k) && h * w <= TILE_SUMS(k)) multiply_tiles(k, h, w, p, row, s, n);           \
    }
#define LIST_TILE(k, h, w) [k][h][w] = tile_##k##_##h##x##w,
EACH_KIND(EACH_TILE, DEFINE_TILE)
static const tile_function tiles[LF_KINDS][TILE_SIDE + 1][TILE_SIDE + 1] = {
    EACH_KIND(EACH_TILE, LIST_TILE)};

/* The longest side that fits beside a side of the given length. */
#define BESIDE(k, unused, side) \
    [k][side] = TILE_SUMS(k) / side < TILE_SIDE ? TILE_SUMS(k) / side : TILE_SIDE,
#define EACH_SIDE(f, k) EACH_WIDTH(f, k, 0)
static const unsigned longest_sides[LF_KINDS][TILE_SIDE + 1] = {EACH_KIND(EACH_SIDE, BESIDE)};

/* `count` pieces of `size`, the first `longer` of them one more: no piece is a thin remainder. */
typedef struct {
    unsigned count, size, longer;
} pieces;

INLINE pieces cut_evenly(unsigned total, unsigned longest) {
    if (total <= longest) return (pieces){1, total, 0};
    unsigned count = (total + longest - 1) / longest;
    return (pieces){count, total / count, total % count};
}

static void multiply_block(const lf_product *p) {
    const int kind = built_kind(p->kind);
    const unsigned *longest_beside = longest_sides[kind];
    /* Few rows take one wide pass, which reads the right side once and hides the sums' latency. */
    int one_pass = p->rows <= TILE_SIDE && longest_beside[p->rows] > 1;
    unsigned widest = one_pass ? longest_beside[p->rows] : TILE_WIDTH;
    if (p->widest) widest = smaller(widest, p->widest);
    pieces across = cut_evenly(p->strips, widest);
    pieces down = cut_evenly(p->rows, longest_beside[across.size + (across.longer > 0)]);
    for (unsigned turn = 0; turn < across.count; turn++) {
        unsigned piece = p->descending ? across.count - 1 - turn : turn;
        ptrdiff_t strip = piece * across.size + smaller(piece, across.longer);
        unsigned width = across.size + (piece < across.longer);
        if (down.longer) tiles[kind][down.size + 1][width](p, 0, strip, down.longer);
        tiles[kind][down.size][width](p, down.longer * (down.size + 1), strip,
                                      down.count - down.longer);
    }
}

static void multiply(const lf_product *product) {
    /* An integer sum is exact only while it stays in its register. */
    if (product->depth <= DEPTH_BLOCK || product->rows <= TILE_SIDE || product->kind != LF_FLOATS) {
        multiply_block(product);
        return;
    }
    lf_product p = *product;
    pieces along = cut_evenly(p.depth, DEPTH_BLOCK);
    for (unsigned piece = 0; piece < along.count; piece++) {
        p.depth = along.size + (piece < along.longer);
        multiply_block(&p);
        p.left.data += p.depth * p.left_depth_stride;
        p.right.data += p.depth * p.right.depth_stride;
        p.start = p.out;
    }
}

/* `height` rows by `width` columns of multiply_along, from these on. */
INLINE void dot_tile(const int height, const int width, const lf_product *p, ptrdiff_t row,
                     ptrdiff_t column) {
    const char *left = p->left.data + row * p->left.stride;
    const char *right = p->right.data + column * p->right.strip_stride;
    vec sums[4][2];
    EACH_SUM(r, s) sums[r][s] = v_zero();
#define ADD_TERMS(load)                                                                           \
    EACH_SUM(r, s) sums[r][s] = v_fma(load(left + r * p->left.stride),                            \
                                      load(right + s * p->right.strip_stride), sums[r][s])
#define LOAD_REST(from) v_load_first(from, rest)
    ptrdiff_t rest = p->depth;
    for (; rest >= LANES; rest -= LANES, left += VECTOR_BYTES, right += VECTOR_BYTES)
        ADD_TERMS(v_load);
    if (rest) ADD_TERMS(LOAD_REST);
    const real *start = (const real *)p->start.data;
    EACH_SUM(r, s) ((real *)(p->out.data + (row + r) * p->out.stride))[column + s] =
        v_total(sums[r][s])[0] + (start ? start[column + s] : 0);
}

/* For a few columns, whose vectors run along the depth. Here a strip is one column, both sides are
 * dense along the depth, and all rows have the same start. */
static void multiply_along(const lf_product *product) {
    const lf_product p = *product;
    ptrdiff_t row = 0;
    for (; row + 4 <= p.rows; row += 4) {
        for (ptrdiff_t s = 0; s + 2 <= p.strips; s += 2) dot_tile(4, 2, &p, row, s);
        if (p.strips % 2) dot_tile(4, 1, &p, row, p.strips - 1);
    }
    for (; row < p.rows; row++) {
        for (ptrdiff_t s = 0; s + 2 <= p.strips; s += 2) dot_tile(1, 2, &p, row, s);
        if (p.strips % 2) dot_tile(1, 1, &p, row, p.strips - 1);
    }
}

INLINE double saturate_with(const int kind, ptrdiff_t rounds) {
    static volatile real opaque = 0.5;
    vec sums[12], operand = v_splat(opaque);
    UNROLLED for (int s = 0; s < 12; s++) sums[s] = v_splat(opaque);
    for (ptrdiff_t round = 0; round < rounds; round++)
        UNROLLED for (int s = 0; s < 12; s++) {
            /* Or the compiler would take the product once. */
            V_IN_REGISTER(operand);
            sums[s] = multiply_add(kind, (factor){operand, v_splat(1)}, operand, sums[s]);
        }
    UNROLLED for (int s = 1; s < 12; s++) sums[0] += sums[s];
    opaque = v_total(sums[0])[0] == 1 ? 0.25 : 0.5;
    return 12.0 * LANES * rounds;
}

static double saturate(int kind, ptrdiff_t rounds) {
#define SATURATE(unused, k) if (IS_BUILT(k) && built_kind(kind) == k) return saturate_with(k, rounds);
    EACH_KIND(SATURATE, 0)
    return 0;
}

#endif
