/* The matrix product, as register tiles over strips.
 *
 * Every element is summed in order of depth whatever tile it falls in, so a row's result does not
 * depend on its batch or on how the work is split.
 */
#ifndef LF_PRODUCT_H
#define LF_PRODUCT_H

#include "kernels.h"
#include "simd.h"

/* Three quarters of the registers hold sums, and the rest one side of the next multiply-adds. */
#define TILE_SUMS (VECTOR_REGISTERS * 3 / 4)
/* Each row and each strip needs a general register for its address. */
#define TILE_SIDE 8
/* The width that needs the fewest loads per multiply-add when rows are plentiful. */
#define TILE_WIDTH (VECTOR_REGISTERS / 8)
/* Deeper products are cut, so that a tile's strips stay in cache while the rows pass by. */
#define DEPTH_BLOCK 256
#define NEAR_BYTES (32 << 10)

/* `count` tiles of height × width vectors, one below the other, from `row` and `strip` on. */
INLINE void multiply_tiles(const int height, const int width, const lf_product *product,
                           ptrdiff_t row, ptrdiff_t strip, ptrdiff_t count) {
    const lf_product p = *product;
    const ptrdiff_t column = strip * VECTOR_BYTES;
    for (; count; count--, row += height) {
        vec sums[TILE_SIDE][TILE_SIDE];
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int s = 0; s < width; s++) sums[r][s] = v_zero();
        const char *start = p.start.data ? p.start.data + row * p.start.stride + column : NULL;
        if (start && !p.start_last) {
            UNROLLED for (int r = 0; r < height; r++, start += p.start.stride)
                UNROLLED for (int s = 0; s < width; s++)
                    sums[r][s] = v_load(start + s * VECTOR_BYTES);
        }

        const char *left = p.left.data + row * p.left.stride;
        const char *right = p.right.data + strip * p.right.strip_stride;
        ptrdiff_t remaining = p.depth;
        do {
            vec held[TILE_SIDE];
#define LEFT(r) v_splat(*(const real *)(left + r * p.left.stride))
#define RIGHT(s) v_load(right + s * p.right.strip_stride)
            if (width <= height) {
                UNROLLED for (int s = 0; s < width; s++) held[s] = RIGHT(s);
                UNROLLED for (int r = 0; r < height; r++) {
                    vec passing = LEFT(r);
                    UNROLLED for (int s = 0; s < width; s++)
                        sums[r][s] = v_fma(passing, held[s], sums[r][s]);
                }
            } else {
                UNROLLED for (int r = 0; r < height; r++) held[r] = LEFT(r);
                UNROLLED for (int s = 0; s < width; s++) {
                    vec passing = RIGHT(s);
                    if (height > 1) V_IN_REGISTER(passing);
                    UNROLLED for (int r = 0; r < height; r++)
                        sums[r][s] = v_fma(held[r], passing, sums[r][s]);
                }
            }
#undef LEFT
#undef RIGHT
            left += p.left_depth_stride;
            right += p.right.depth_stride;
        } while (--remaining);

        if (start && p.start_last) {
            UNROLLED for (int r = 0; r < height; r++, start += p.start.stride)
                UNROLLED for (int s = 0; s < width; s++)
                    sums[r][s] += v_load(start + s * VECTOR_BYTES);
        }
        char *out = p.out.data + row * p.out.stride + column;
        UNROLLED for (int r = 0; r < height; r++, out += p.out.stride)
            UNROLLED for (int s = 0; s < width; s++) v_store(out + s * VECTOR_BYTES, sums[r][s]);
    }
}

typedef void (*tile_function)(const lf_product *, ptrdiff_t row, ptrdiff_t strip, ptrdiff_t count);

#define EACH_WIDTH(f, h) f(h, 1) f(h, 2) f(h, 3) f(h, 4) f(h, 5) f(h, 6) f(h, 7) f(h, 8)
#define EACH_TILE(f) EACH_WIDTH(f, 1) EACH_WIDTH(f, 2) EACH_WIDTH(f, 3) EACH_WIDTH(f, 4) \
                     EACH_WIDTH(f, 5) EACH_WIDTH(f, 6) EACH_WIDTH(f, 7) EACH_WIDTH(f, 8)
#define DEFINE_TILE(h, w)                                                                     \
    static void tile_##h##x##w(const lf_product *p, ptrdiff_t row, ptrdiff_t s, ptrdiff_t n) { \
        if (h * w <= TILE_SUMS) multiply_tiles(h, w, p, row, s, n);                           \
    }
#define LIST_TILE(h, w) [h][w] = tile_##h##x##w,
EACH_TILE(DEFINE_TILE)
static const tile_function tiles[TILE_SIDE + 1][TILE_SIDE + 1] = {EACH_TILE(LIST_TILE)};

/* The longest side that fits beside a side of the given length. */
#define BESIDE(side) (TILE_SUMS / side < TILE_SIDE ? TILE_SUMS / side : TILE_SIDE)
static const unsigned longest_beside[] = {
    0, BESIDE(1), BESIDE(2), BESIDE(3), BESIDE(4), BESIDE(5), BESIDE(6), BESIDE(7), BESIDE(8)};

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
    /* Few rows take one wide pass, which reads the right side once and hides the sums' latency. */
    int one_pass = p->rows <= TILE_SIDE && longest_beside[p->rows] > 1;
    unsigned widest = one_pass ? longest_beside[p->rows] : TILE_WIDTH;
    /* Unless the pass would outgrow L1, where the next step begins by walking back. */
    if (widest > 4 && p->depth * widest * VECTOR_BYTES > NEAR_BYTES) widest = 4;
    pieces across = cut_evenly(p->strips, widest);
    pieces down = cut_evenly(p->rows, longest_beside[across.size + (across.longer > 0)]);
    for (unsigned turn = 0; turn < across.count; turn++) {
        unsigned piece = p->descending ? across.count - 1 - turn : turn;
        ptrdiff_t strip = piece * across.size + smaller(piece, across.longer);
        unsigned width = across.size + (piece < across.longer);
        if (down.longer) tiles[down.size + 1][width](p, 0, strip, down.longer);
        tiles[down.size][width](p, down.longer * (down.size + 1), strip, down.count - down.longer);
    }
}

static void multiply(const lf_product *product) {
    if (product->depth <= DEPTH_BLOCK || product->rows <= TILE_SIDE) {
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

static double saturate(ptrdiff_t rounds) {
    static volatile real opaque = 0.5;
    vec sums[12], factor = v_splat(opaque);
    UNROLLED for (int s = 0; s < 12; s++) sums[s] = v_splat(opaque);
    for (ptrdiff_t round = 0; round < rounds; round++)
        UNROLLED for (int s = 0; s < 12; s++) sums[s] = v_fma(sums[s], factor, factor);
    UNROLLED for (int s = 1; s < 12; s++) sums[0] += sums[s];
    opaque = v_total(sums[0])[0] / (24 * LANES);
    return 12.0 * LANES * rounds;
}

#endif
