/* Records which special paths calls have taken, so that a test can assert that its path ran. */
#ifndef LF_PATHS_H
#define LF_PATHS_H

#include <stdatomic.h>

/* _runtime.pyx has their names, in this order. */
typedef enum {
    LF_TEAM, LF_TEAM_REFUSED, LF_RELAY, LF_RANGES, LF_LANES, LF_SLICES, LF_DISBANDING, LF_RERUN,
    LF_TURNS, LF_FUSED, LF_READ_IN_PLACE, LF_WRITTEN_IN_PLACE,
    LF_OVERLAP, LF_UNIT_BLOCKS, LF_BLAS_BLOCKS, LF_BLAS_ROWS, LF_LOOK_UP, LF_MIXED,
    LF_MINIMAL_FILTERING
} lf_path;

extern atomic_uint lf_paths_taken;

/* Only the first time writes, so threads do not pass the cache line back and forth. */
static inline void lf_record_path(lf_path path) {
    if (!(atomic_load_explicit(&lf_paths_taken, memory_order_relaxed) >> path & 1))
        atomic_fetch_or_explicit(&lf_paths_taken, 1u << path, memory_order_relaxed);
}

static inline unsigned lf_pop_paths(void) { return atomic_exchange(&lf_paths_taken, 0); }

#endif
