/* Dropout without a stored mask: each element's fate is a hash of its row's seed and its index, so
 * backward, a recomputed window and every instruction set all find the same mask. */
#ifndef LF_DROPOUT_H
#define LF_DROPOUT_H

#include "simd.h"

typedef uint32_t hashes __attribute__((vector_size(4 * LANES)));

static void dropout(char *to, const char *from, ptrdiff_t width, uint64_t seed, double rate) {
    const uint32_t dropped_below = (uint32_t)(rate * 4294967296.0), odd_step = 0x9E3779B9u;
    const real scale = 1 / (1 - rate);
    hashes counter = __builtin_convertvector(v_lane_numbers(), hashes) * odd_step + (uint32_t)seed;
    for (ptrdiff_t k = 0; k < width; k += LANES, counter += LANES * odd_step) {
        hashes hash = (counter ^ counter >> 16) * 0x85EBCA6Bu ^ (uint32_t)(seed >> 32);
        hash = (hash ^ hash >> 13) * 0xC2B2AE35u;
        hash ^= hash >> 16;
        vec mask = v_keep(__builtin_convertvector(hash >= dropped_below, ivec), v_splat(scale));
        vec value = v_load_first((const real *)from + k, width - k);
        v_store_first((real *)to + k, value * mask, width - k);
    }
}

#endif
