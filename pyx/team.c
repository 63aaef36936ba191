#include "team.h"

#include <pthread.h>
#include <time.h>

#ifdef _OPENMP
#include <omp.h>
const int lf_has_openmp = 1;
#else
const int lf_has_openmp = 0;
#endif

#if defined(__SSE2__)
#include <xmmintrin.h>
#define FLUSH_BITS 0x8040
static uint64_t float_mode(void) { return _mm_getcsr(); }
void lf_restore_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static void relax(void) { _mm_pause(); }
#elif defined(__aarch64__)
#define FLUSH_BITS (1u << 24)
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void lf_restore_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static void relax(void) { __asm__ volatile("yield"); }
#else
#define FLUSH_BITS 0
static uint64_t float_mode(void) { return 0; }
void lf_restore_float_mode(uint64_t mode) { (void)mode; }
static void relax(void) {}
#endif

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
/* A wait this long means that the other thread is not running. */
#define STALL (300 * MICROSECOND)
/* How long other callers are assumed to be around after they were last seen. */
#define CROWD_MEMORY (50 * MILLISECOND)
#define LONGEST_REST (1000 * MILLISECOND)

static atomic_int thread_limit = 1;
static atomic_int callers, crowd, team_taken;
static _Atomic int64_t crowded_until, resting_until;
static int pool_may_be_dead;
static _Thread_local uint64_t host_float_mode;

static int64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000 * MILLISECOND + now.tv_nsec;
}

int64_t lf_nanoseconds(void) { return read_clock(CLOCK_MONOTONIC); }

uint64_t lf_flush_denormals(void) {
    uint64_t mode = float_mode();
    lf_restore_float_mode(mode | FLUSH_BITS);
    return mode;
}

uint64_t lf_host_float_mode(void) { return host_float_mode; }

static void start_afresh_in_child(void) {
    callers = team_taken = 0;
    pool_may_be_dead = 1;
}

void lf_team_setup(int inherited_by_fork) {
    pool_may_be_dead = inherited_by_fork;
    pthread_atfork(NULL, NULL, start_afresh_in_child);
}

void lf_set_thread_limit(int threads) { thread_limit = lf_has_openmp ? threads : 1; }
int lf_thread_limit(void) { return thread_limit; }

static void run_member(lf_task task, void *job, int member, int members) {
    uint64_t mode = host_float_mode = lf_flush_denormals();
    task(job, member, members);
    lf_restore_float_mode(mode);
}

#ifdef _OPENMP
/* Returns the longest time for which a member had no core. */
static int64_t run_region(lf_task task, void *job, int granted, int64_t started) {
    int64_t lost = 0;
    /* Always the full size: libgomp destroys threads when a team shrinks. */
#pragma omp parallel num_threads(pool_may_be_dead ? granted : thread_limit) reduction(max : lost)
    {
        int members = omp_get_num_threads() < granted ? omp_get_num_threads() : granted;
        if (omp_get_thread_num() < members) {
            int64_t used = read_clock(CLOCK_THREAD_CPUTIME_ID);
            run_member(task, job, omp_get_thread_num(), members);
            used = read_clock(CLOCK_THREAD_CPUTIME_ID) - used;
            lost = lf_nanoseconds() - started - used;
        }
    }
    return lost;
}

static void run_together(lf_task task, void *job, int granted, int64_t started) {
    int64_t lost = 0;
    if (pool_may_be_dead) {
        /* A forked child inherits libgomp's pool without its threads, and would wait for them
         * for ever. A nested region starts threads of its own. */
#pragma omp parallel num_threads(1)
        lost = run_region(task, job, granted, started);
    } else {
        lost = run_region(task, job, granted, started);
    }
    /* On a busy machine a team is slower than one thread, so go without for a while. */
    int64_t now = lf_nanoseconds();
    if (lost > MILLISECOND && 4 * lost > now - started)
        resting_until = now + (20 * lost < LONGEST_REST ? 20 * lost : LONGEST_REST);
}
#else
static void run_together(lf_task task, void *job, int granted, int64_t started) {
    (void)granted, (void)started;
    run_member(task, job, 0, 1);
}
#endif

void lf_run_team(lf_task task, void *job, int wanted) {
    int others = callers++;
    if (others) {
        crowd = others;
        crowded_until = lf_nanoseconds() + CROWD_MEMORY;
    }
    int granted = 1;
    int64_t now = wanted > 1 ? lf_nanoseconds() : 0;
    if (wanted > 1 && now >= resting_until) {
        int spare = thread_limit - (now < crowded_until ? crowd : 0);
        granted = wanted < spare ? wanted : spare;
    }
    if (granted > 1 && !atomic_exchange(&team_taken, 1)) {
        run_together(task, job, granted, now);
        team_taken = 0;
    } else {
        run_member(task, job, 0, 1);
    }
    callers--;
}

static int is_waiting(lf_barrier *barrier, long arrivals) {
    return atomic_load_explicit(&barrier->arrivals, memory_order_acquire) < arrivals;
}

static void wait_out_stall(lf_seat *seat, long arrivals) {
    lf_barrier *barrier = seat->barrier;
    int64_t began = lf_nanoseconds(), now = began;
    while (is_waiting(barrier, arrivals) && !barrier->abandoned) {
        relax();
        now = lf_nanoseconds();
        if (now - began > STALL) nanosleep(&(struct timespec){0, 50 * MICROSECOND}, NULL);
    }
    if (now - began < STALL) return;
    int64_t stalled = barrier->stalled_nanoseconds += (now - began) / (seat->members - 1);
    /* Nobody passes the next round before this thread arrives there, so all will see this. */
    long none = 0;
    if (stalled > 2 * MILLISECOND && 3 * stalled > now - seat->started)
        atomic_compare_exchange_strong(&barrier->last_round, &none, seat->round + 1);
}

void lf_meet(lf_seat *seat) {
    if (seat->members == 1) return;
    lf_barrier *barrier = seat->barrier;
    long arrivals = ++seat->round * seat->members;
    if (++barrier->arrivals < arrivals) {
        for (int spins = 0; spins < 256 && is_waiting(barrier, arrivals); spins++) relax();
        if (is_waiting(barrier, arrivals)) wait_out_stall(seat, arrivals);
    }
    if (barrier->last_round == seat->round) seat->members = 1;
}

void lf_abandon(lf_seat *seat) { seat->barrier->abandoned = 1; }
