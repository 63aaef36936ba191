/* Who runs a job: the calling thread alone, or one OpenMP team. */
#ifndef LF_TEAM_H
#define LF_TEAM_H

#include <stdatomic.h>
#include <stdint.h>

/* Called once by each of the `members` threads that were really granted. */
typedef void (*lf_task)(void *job, int member, int members);

extern const int lf_has_openmp;

void lf_team_setup(int inherited_by_fork);
void lf_set_thread_limit(int threads);
int lf_thread_limit(void);

/* Run `task` on at most `wanted` threads, with denormals flushed. Member 0 is the caller. */
void lf_run_team(lf_task task, void *job, int wanted);

uint64_t lf_flush_denormals(void);
/* The mode that the calling thread had before it joined its team. */
uint64_t lf_host_float_mode(void);
void lf_restore_float_mode(uint64_t mode);
int64_t lf_nanoseconds(void);

/* Starts as zeros. */
typedef struct {
    _Alignas(128) atomic_long arrivals;
    _Alignas(128) atomic_long stalled_nanoseconds;
    /* The round from which member 0 works alone; 0 while the members keep up with each other. */
    atomic_long last_round;
    atomic_int abandoned;
} lf_barrier;

/* One thread's place at a barrier. */
typedef struct {
    lf_barrier *barrier;
    int member, members;
    long round;
    int64_t started;
} lf_seat;

/* Wait for the other members. Where they keep losing their cores, they disband: `members`
 * becomes 1, and all but member 0 should do no more work. */
void lf_meet(lf_seat *seat);
/* Leave early without making the others wait. */
void lf_abandon(lf_seat *seat);

#endif
