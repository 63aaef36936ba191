/* Who runs a job: the calling thread alone, or one OpenMP team. */
#ifndef LF_TEAM_H
#define LF_TEAM_H

#include <stdint.h>

/* Called once by each of the `members` threads that were really granted. */
typedef void (*lf_task)(void *job, int member, int members);
typedef void (*lf_waiting_task)(void *job);

extern const int lf_has_openmp;

void lf_team_setup(int inherited_by_fork);
void lf_set_thread_limit(int threads);
/* Lower the limit for the calling thread alone, or with 0 lift that. Returns the cap before. */
int lf_cap_own_threads(int threads);
int lf_thread_limit(void);

/* Run `task`, about `cycles` of work in all, on at most `wanted` threads with denormals flushed.
 * With infinite `cycles` it gets them however busy the machine is, unless another call has the team.
 * A caller that is not itself a member calls `while_waiting`, if given, every so often. */
void lf_run_team(lf_task task, void *job, int wanted, double cycles, lf_waiting_task while_waiting);

/* For member 0 of a task: whether it is the thread that asked for the task. */
int lf_is_calling_thread(void);

/* Inside a task: the float mode that this thread had before. */
uint64_t lf_host_float_mode(void);

#endif
