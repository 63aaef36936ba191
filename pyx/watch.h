/* Lets a long job be stopped: the thread that called it looks for signals, and tells the others. */
#ifndef LF_WATCH_H
#define LF_WATCH_H

#include <pthread.h>
#include <stdatomic.h>

#include "kernels.h"
#include "processor.h"

/* Each look takes the GIL, which another thread may hold for milliseconds. */
#define LF_POLL_INTERVAL (100 * LF_MILLISECOND)
/* Kernels ask after about this much work, as asking reads the clock. */
#define LF_CYCLES_BETWEEN_CHECKS 1e5

typedef struct {
    /* First, so that a pointer to it is also one to the whole. */
    lf_watch watch;
    int (*is_interrupted)(void *context);
    void *context;
    pthread_t caller;
    uint64_t host_float_mode;
    int64_t next_poll;
    atomic_int cancelled;
} lf_watcher;

static inline int lf_poll_watcher(lf_watch *watch) {
    lf_watcher *w = (lf_watcher *)watch;
    if (w->cancelled) return 1;
    if (!pthread_equal(pthread_self(), w->caller) || lf_nanoseconds() < w->next_poll) return 0;
    const uint64_t kernel_mode = lf_float_mode();
    lf_set_float_mode(w->host_float_mode);
    w->cancelled = w->is_interrupted(w->context);
    lf_set_float_mode(kernel_mode);
    w->next_poll = lf_nanoseconds() + LF_POLL_INTERVAL;
    return w->cancelled;
}

/* On the calling thread, before the job. A step of its kernel takes about `step_cycles`. */
static inline lf_watch *lf_start_watcher(lf_watcher *w, int (*is_interrupted)(void *), void *context,
                                         double step_cycles) {
    ptrdiff_t period = 1;
    while (period < 1024 && period * step_cycles < LF_CYCLES_BETWEEN_CHECKS) period *= 2;
    *w = (lf_watcher){
        .watch = {lf_poll_watcher, period - 1}, .is_interrupted = is_interrupted,
        .context = context, .caller = pthread_self(), .host_float_mode = lf_float_mode(),
        .next_poll = lf_nanoseconds() + LF_POLL_INTERVAL};
    return &w->watch;
}

#endif
