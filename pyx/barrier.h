/* A spinning barrier for part of a team, which gives up on a machine that is too busy for it. */
#ifndef LF_BARRIER_H
#define LF_BARRIER_H

#include <stdatomic.h>

#include "processor.h"

/* A wait this long means that the other thread is not running. */
#define LF_STALL (300 * LF_MICROSECOND)

/* Starts as zeros. */
typedef struct {
    _Alignas(128) atomic_long arrivals;
    _Alignas(128) atomic_long stalled_nanoseconds;
    /* The round from which member 0 works alone; 0 while the members keep up with each other.
     * A test may fix it beforehand, and then stalls change nothing. */
    atomic_long last_round;
} lf_barrier;

/* One thread's place at a barrier. */
typedef struct {
    lf_barrier *barrier;
    int member, members;
    long round;
    int64_t started;
} lf_seat;

static inline int lf_is_waiting(lf_barrier *barrier, long arrivals) {
    return atomic_load_explicit(&barrier->arrivals, memory_order_acquire) < arrivals;
}

static inline void lf_wait_out_stall(lf_seat *seat, long arrivals) {
    lf_barrier *barrier = seat->barrier;
    int64_t began = lf_nanoseconds(), now = began;
    /* Members that cannot disband may outnumber the cores, so they give theirs up sooner. */
    const int64_t patience = barrier->last_round ? LF_STALL / 30 : LF_STALL;
    while (lf_is_waiting(barrier, arrivals)) {
        lf_relax();
        now = lf_nanoseconds();
        if (now - began > patience) nanosleep(&(struct timespec){0, 50 * LF_MICROSECOND}, NULL);
    }
    if (now - began < LF_STALL) return;
    int64_t share = (now - began) / (seat->members - 1);
    int64_t stalled = atomic_fetch_add(&barrier->stalled_nanoseconds, share) + share;
    /* Nobody passes the next round before this thread arrives there, so all will see this. */
    long none = 0;
    if (stalled > 2 * LF_MILLISECOND && 3 * stalled > now - seat->started)
        atomic_compare_exchange_strong(&barrier->last_round, &none, seat->round + 1);
}

/* Returns how many came before. */
static inline long lf_count_arrival(lf_barrier *barrier) { return barrier->arrivals++; }

static inline void lf_wait_for_arrivals(lf_seat *seat, long arrivals) {
    for (int spins = 0; spins < 256 && lf_is_waiting(seat->barrier, arrivals); spins++) lf_relax();
    if (lf_is_waiting(seat->barrier, arrivals)) lf_wait_out_stall(seat, arrivals);
}

/* For threads that never meet in rounds: whether this one should leave the rest to member 0. */
static inline int lf_is_dismissed(const lf_seat *seat) {
    return seat->member && seat->barrier->last_round > 0;
}

/* Wait for the other members. Where they keep losing their cores, they disband: `members`
 * becomes 1, and all but member 0 should do no more work. */
static inline void lf_meet(lf_seat *seat) {
    if (seat->members == 1) return;
    lf_barrier *barrier = seat->barrier;
    long arrivals = ++seat->round * seat->members;
    if (lf_count_arrival(barrier) + 1 < arrivals) lf_wait_for_arrivals(seat, arrivals);
    if (barrier->last_round == seat->round) seat->members = 1;
}

static inline void lf_fix_last_round(lf_barrier *barrier, long round) {
    barrier->last_round = round;
}

/* Disband at the next meeting. */
static inline void lf_disband(lf_seat *seat) { seat->barrier->last_round = seat->round + 1; }

#endif
