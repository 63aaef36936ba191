/* What threads need to share a model on free-threaded Python. With a GIL it all costs nothing. */
#ifndef LF_SHARING_H
#define LF_SHARING_H

#include <Python.h>

#ifdef Py_GIL_DISABLED
#define LF_FREE_THREADED 1
#else
#define LF_FREE_THREADED 0
#endif

/* Threads are numbered from 1, in the order in which they first ask. */
static inline unsigned lf_thread_number(void) {
    static unsigned threads;
    static _Thread_local unsigned number;
    if (!number) number = __atomic_add_fetch(&threads, 1, __ATOMIC_RELAXED);
    return number;
}

/* Sets the flag, and returns whether it was set already. */
static inline int lf_test_and_set(int *flag) {
    if (LF_FREE_THREADED) return __atomic_exchange_n(flag, 1, __ATOMIC_ACQUIRE);
    const int was_set = *flag;
    *flag = 1;
    return was_set;
}

static inline void lf_clear(int *flag) { __atomic_store_n(flag, 0, __ATOMIC_RELEASE); }

/* Reads a pointer that another thread may be replacing. It takes no reference. */
static inline void *lf_peek(void *place) { return __atomic_load_n((void **)place, __ATOMIC_ACQUIRE); }

#endif
