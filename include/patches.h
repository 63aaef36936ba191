/* Between pixels and their patches, which turn a convolution into a matrix product.
 *
 * `pixels` has a padded row for each pixel of whole frames. The patch of a pixel is the channels of
 * its neighbours under the kernel, tap after tap without padding, and zero outside the frame. Both
 * functions handle the patches of the pixels [first, first + count).
 */
#ifndef LF_PATCHES_H
#define LF_PATCHES_H

#include "rows.h"

INLINE ptrdiff_t within(ptrdiff_t value, ptrdiff_t end) {
    return value < 0 ? 0 : smaller(value, end);
}

/* Unfolding copies `bytes` at a time. */
INLINE void move_patches(const int folds, const size_t bytes, lf_rows patches, lf_rows pixels,
                         lf_grid grid, ptrdiff_t first, ptrdiff_t count, ptrdiff_t channels) {
    const ptrdiff_t up = grid.kernel_height / 2, left = grid.kernel_width / 2;
    ptrdiff_t y = first / grid.width % grid.height, x = first % grid.width;
    while (count) {
        /* As much of one line of a frame as is wanted. */
        const ptrdiff_t run = smaller(count, grid.width - x);
        for (ptrdiff_t dy = -up; dy <= up; dy++)
            for (ptrdiff_t turn = -left; turn <= left; turn++) {
                /* Folding goes right to left, so that a pixel sums its terms in order of patch
                 * wherever the runs are cut. */
                const ptrdiff_t dx = folds ? -turn : turn, shift = first + dy * grid.width + dx;
                const ptrdiff_t tap = ((dy + up) * grid.kernel_width + dx + left) * channels;
                const ptrdiff_t live = y + dy >= 0 && y + dy < grid.height ? run : 0;
                const ptrdiff_t begin = within(-x - dx, live);
                const ptrdiff_t end = within(grid.width - x - dx, live);
                for (ptrdiff_t k = 0; k < channels; k += LANES) {
                    const lf_rows parts = {(char *)(row_of(patches, 0) + tap + k), patches.stride};
                    _Pragma("GCC unroll 4") for (ptrdiff_t r = begin; r < end; r++) {
                        real *pixel = row_of(pixels, shift + r) + k, *part = row_of(parts, r);
                        if (folds) v_store(pixel, v_load(pixel) + v_load_first(part, channels - k));
                        else memcpy(part, pixel, bytes);
                    }
                    if (folds) continue;
                    for (ptrdiff_t r = 0; r < begin; r++) memset(row_of(parts, r), 0, bytes);
                    for (ptrdiff_t r = end; r < run; r++) memset(row_of(parts, r), 0, bytes);
                }
            }
        patches.data += run * patches.stride;
        first += run, count -= run;
        x = 0, y = y + 1 < grid.height ? y + 1 : 0;
    }
}

/* Each tap overwrites the padding of the one before, so a patch needs a vector of room after it. */
static void unfold(lf_rows patches, lf_rows pixels, lf_grid grid, ptrdiff_t first, ptrdiff_t count,
                   ptrdiff_t channels) {
    /* A whole vector for a few channels would mostly straddle two cache lines. */
    if (channels == 1) move_patches(0, sizeof(real), patches, pixels, grid, first, count, 1);
    else if (channels <= LANES / 2)
        move_patches(0, VECTOR_BYTES / 2, patches, pixels, grid, first, count, channels);
    else move_patches(0, VECTOR_BYTES, patches, pixels, grid, first, count, channels);
}

/* The transpose of unfold: adds to the pixels. */
static void fold(lf_rows patches, lf_rows pixels, lf_grid grid, ptrdiff_t first, ptrdiff_t count,
                 ptrdiff_t channels) {
    move_patches(1, 0, patches, pixels, grid, first, count, channels);
}

#endif
