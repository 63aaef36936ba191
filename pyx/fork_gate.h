/* Keeps a fork from happening inside a BLAS call. OpenBLAS takes a lock in each, and a child that
 * inherited it locked would wait for ever. A fork waits only for the products under way. */
#ifndef LF_FORK_GATE_H
#define LF_FORK_GATE_H

#include <pthread.h>
#include <stdatomic.h>

#include "processor.h"

/* Threads count themselves in different cache lines. */
#define LF_GATES 64
static struct {
    _Alignas(128) atomic_int inside;
} lf_gates[LF_GATES];
static atomic_int lf_forks;

static void lf_doze(void) { nanosleep(&(struct timespec){0, 50 * LF_MICROSECOND}, NULL); }

/* Returns what to pass to lf_allow_fork. */
static unsigned lf_delay_fork(void) {
    static atomic_uint threads;
    static _Thread_local unsigned number;
    if (!number) number = ++threads;
    const unsigned gate = number % LF_GATES;
    for (;;) {
        lf_gates[gate].inside++;
        if (!lf_forks) return gate;
        lf_gates[gate].inside--;
        lf_doze();
    }
}

static void lf_allow_fork(unsigned gate) { lf_gates[gate].inside--; }

static void lf_close_gates(void) {
    lf_forks++;
    for (int gate = 0; gate < LF_GATES; gate++)
        while (lf_gates[gate].inside) lf_doze();
}

static void lf_open_gates(void) { lf_forks--; }

static void lf_renew_gates(void) {
    lf_forks = 0;
    for (int gate = 0; gate < LF_GATES; gate++) lf_gates[gate].inside = 0;
}

/* Call it after BLAS has loaded, so that the gates close before its own handler runs. */
static int lf_guard_forks(void) {
    return pthread_atfork(lf_close_gates, lf_open_gates, lf_renew_gates);
}

#endif
