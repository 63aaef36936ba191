/* Who runs a job: the calling thread alone, or one OpenMP team. */
#ifndef LF_TEAM_H
#define LF_TEAM_H

#include <stddef.h>

#define LF_MAX_CORES 1024

/* Called once by each of the `members` threads that were really granted. */
typedef void (*lf_task)(void *job, int member, int members);
typedef void (*lf_waiting_task)(void *job);

extern const int lf_has_openmp;

typedef struct {
    int was_forked, waits_passively;
    /* Of each thread that OpenMP starts, or 0 for the system's default. */
    size_t stack_bytes;
} lf_team_settings;

/* Returns 0 unless the system is out of resources. */
int lf_team_setup(lf_team_settings settings);
/* Lists the cores to which OpenMP binds threads, and returns their count: 0 if it binds none. */
int lf_bound_cores(int cores[LF_MAX_CORES]);
void lf_set_thread_limit(int threads);
/* Lower the limit for the calling thread alone, or with 0 lift that. Returns the cap before. */
int lf_cap_own_threads(int threads);
int lf_thread_limit(void);

/* Run `task`, about `cycles` of work in all, on at most `wanted` threads with denormals flushed.
 * With infinite `cycles` it gets them however busy the machine is, unless another call has the team.
 * The caller is member 0. Once its share is done it calls `while_waiting`, if given, every so often.
 * A job of microseconds asks for 0 threads. It then runs on the caller, which is not counted among
 * the busy ones, since all threads would fight over that count. */
void lf_run_team(lf_task task, void *job, int wanted, double cycles, lf_waiting_task while_waiting);

#endif
