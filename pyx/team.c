/* The calling thread is always member 0 of its team, and OpenMP supplies the others.
 *
 * OpenMP keeps a pool of workers for each thread that has started a team, so a server's callers
 * would have one each. Only a sole caller starts its own teams. While several threads call, one
 * relay thread starts all of them, and is itself member 1.
 *
 * Members hand a job over and back through atomics, which ThreadSanitizer can follow, and rely on
 * none of OpenMP's barriers for that. */
#define _GNU_SOURCE
#include "team.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>

#include "paths.h"
#include "processor.h"

/* How long other callers are assumed to be around after they were last seen. */
#define CROWD_MEMORY (50 * LF_MILLISECOND)
/* A team that has had no work for this long may be asleep, and only a large job wakes it. */
#define WARM_FOR (2 * LF_MILLISECOND)
#define CYCLES_WORTH_WAKING 2e6
#define LONGEST_REST LF_SECOND
/* A thread that has had this many teams in a row counts as the sole caller again. */
#define SOLE_CALLER_STREAK 256

atomic_uint lf_paths_taken;

static atomic_int thread_limit = 1;
static atomic_int callers, crowd;
static _Atomic int64_t crowded_until, resting_until, warm_until;
static _Thread_local int own_cap;

static void run_member(lf_task task, void *job, int member, int members) {
    uint64_t mode = lf_float_mode();
    lf_set_float_mode(LF_KERNEL_MODE(mode));
    task(job, member, members);
    lf_set_float_mode(mode);
}

#ifdef _OPENMP
#include "workers.h"
const int lf_has_openmp = 1;

typedef struct {
    lf_task task;
    void *job;
    lf_waiting_task while_waiting;
    /* The threads to start, the caller among them, and the most that may work. */
    int size, granted;
    _Atomic int64_t started, lost;
    /* The threads that there really are, and the counts of those beside the caller. */
    atomic_int team, arrived, finished;
    atomic_char taken_cores[LF_MAX_CORES];
} region;

static lf_team_settings settings;
static atomic_int team_taken;
static _Atomic(region *) running;
static _Thread_local int is_relay, own_workers;

static void do_own_share(region *r, int member) {
    const int members = r->team < r->granted ? r->team : r->granted;
    if (member == 0) lf_record_path(members > 1 ? LF_TEAM : LF_TEAM_REFUSED);
    if (member >= members) return;
    int64_t used = lf_read_clock(CLOCK_THREAD_CPUTIME_ID);
    run_member(r->task, r->job, member, members);
    used = lf_read_clock(CLOCK_THREAD_CPUTIME_ID) - used;
    int64_t lost = lf_nanoseconds() - r->started - used, most = r->lost;
    while (lost > most && !atomic_compare_exchange_weak(&r->lost, &most, lost)) continue;
}

/* Waits until `count` reaches `goal`, or for `limit` if that is not 0. It spins, then makes way for
 * any worker that is queued behind it, and then sleeps for a small part of the time so far. */
static void await_count(region *r, atomic_int *count, int goal, int64_t limit) {
    const int64_t began = *count < goal ? lf_nanoseconds() : 0;
    while (*count < goal) {
        const int64_t waited = lf_nanoseconds() - began;
        if (limit && waited > limit) return;
        if (waited < 3 * LF_MICROSECOND) {
            lf_relax();
        } else if (waited < LF_MILLISECOND) {
            sched_yield();
        } else {
            const int64_t nap = waited < 64 * LF_MILLISECOND ? waited / 64 : LF_MILLISECOND;
            nanosleep(&(struct timespec){0, nap}, NULL);
            if (r->while_waiting) r->while_waiting(r->job);
        }
    }
}

static void lead(region *r) {
    await_count(r, &r->team, 1, 0);
    await_count(r, &r->arrived, r->team - 1, LF_MILLISECOND);
    do_own_share(r, 0);
    await_count(r, &r->finished, r->team - 1, 0);
}

/* The region may be gone as soon as the last one has counted itself as finished. */
static void follow(region *r, int member) {
    take_own_core(r->taken_cores);
    r->arrived++;
    do_own_share(r, member);
    r->finished++;
}

static void join_team(const int first_member) {
    static _Thread_local int is_unbound;
    region *r = running;
    const int member = first_member + omp_get_thread_num();
    /* OpenMP binds the relay to its first place, where the caller is bound too. */
    if (is_relay && !is_unbound) {
        unbind();
        is_unbound = 1;
    }
    r->team = first_member + omp_get_num_threads();
    if (member) follow(r, member);
    else lead(r);
}

static void start_team(region *r) {
    /* Always the caller's full size: libgomp destroys threads when a team shrinks. */
    int workers = r->size - 1 - is_relay;
    if (workers > own_workers) {
        if (!can_start_threads(workers - own_workers, settings.stack_bytes)) {
            resting_until = lf_nanoseconds() + LONGEST_REST;
            workers = own_workers;
        }
        r->started = lf_nanoseconds();
    }
    /* A team of one leaves the pool as it is. */
    if (workers) own_workers = workers;
    running = r;
    /* Neither region shares a variable, as OpenMP would pass it on unseen by the sanitizer. */
    if (is_relay) {
#pragma omp parallel num_threads(1 + workers)
        join_team(1);
    } else {
#pragma omp parallel num_threads(1 + workers)
        join_team(0);
    }
}

static struct relay {
    pthread_mutex_t lock;
    pthread_cond_t posted;
    _Atomic(region *) pending;
    pthread_t thread;
    int is_started;
} relay = {.lock = PTHREAD_MUTEX_INITIALIZER, .posted = PTHREAD_COND_INITIALIZER};
static region no_more_regions;

static void post_to_relay(region *r) {
    pthread_mutex_lock(&relay.lock);
    relay.pending = r;
    pthread_mutex_unlock(&relay.lock);
    pthread_cond_signal(&relay.posted);
}

/* Like OpenMP's workers, the relay stays awake for a while after a job. */
static region *next_posted(void) {
    const int64_t awake_until = settings.waits_passively ? 0 : lf_nanoseconds() + WARM_FOR;
    while (!relay.pending && lf_nanoseconds() < awake_until) sched_yield();
    if (!relay.pending) {
        pthread_mutex_lock(&relay.lock);
        while (!relay.pending) pthread_cond_wait(&relay.posted, &relay.lock);
        pthread_mutex_unlock(&relay.lock);
    }
    return atomic_exchange(&relay.pending, NULL);
}

static void *relay_teams(void *unused) {
    is_relay = 1;
    for (region *r; (r = next_posted()) != &no_more_regions;) start_team(r);
    return unused;
}

static int start_relay(region *r) {
    if (relay.is_started) return 1;
    /* The room to spare is for what OpenMP allocates for it. */
    relay.is_started =
        can_start_threads(1, 0) && !pthread_create(&relay.thread, NULL, relay_teams, NULL);
    r->started = lf_nanoseconds();
    return relay.is_started;
}

/* Its workers end with it. */
static void stop_relay(void) {
    if (!relay.is_started) return;
    post_to_relay(&no_more_regions);
    pthread_join(relay.thread, NULL);
    relay.is_started = 0;
}

/* At most one caller has workers of its own. Only it can end them: by calling again, or by ending. */
static pthread_key_t owns_pool;
static atomic_int pool_has_owner;

static void disown_pool(void *unused) {
    (void)unused;
    pool_has_owner = 0;
}

static int is_sole_caller(void) {
    static int64_t teams;
    static _Thread_local int64_t own_last_team, streak;
    streak = own_last_team == teams ? streak + 1 : 1;
    own_last_team = ++teams;
    return streak == teams || streak >= SOLE_CALLER_STREAK;
}

/* Whether the caller starts this team itself. The pool that is not used is ended, where it can be. */
static int settle_pool(void) {
    /* The thread that forked keeps libgomp's pool without its workers, whichever library started
     * them, and would wait for them for ever. */
    if (settings.was_forked) return 0;
    const int is_sole = is_sole_caller();
    if (pthread_getspecific(owns_pool)) {
        if (is_sole || !end_own_workers()) return 1;
        pthread_setspecific(owns_pool, NULL);
        pool_has_owner = own_workers = 0;
        return 0;
    }
    if (!is_sole || pool_has_owner || pthread_setspecific(owns_pool, &owns_pool)) return 0;
    pool_has_owner = 1;
    stop_relay();
    return 1;
}

/* Where members keep losing their cores, one thread is faster than a team: go without for a while.
 * Eight calm regions make up for a setback, and a single one is forgiven. */
static void rest_after_losses(region *r) {
    static int setbacks;
    const int64_t now = lf_nanoseconds(), lost = r->lost;
    if (lost > LF_MILLISECOND && 4 * lost > now - r->started) {
        int64_t rest = lost * setbacks / 2;
        resting_until = now + (rest < LONGEST_REST ? rest : LONGEST_REST);
        if (setbacks < 64) setbacks += 8;
    } else if (setbacks) {
        setbacks--;
    }
}

/* False if the job is still to be run. */
static int run_on_team(lf_task task, void *job, int granted, lf_waiting_task while_waiting) {
    const int limit = lf_thread_limit(), allowed = omp_get_thread_limit();
    if (allowed < 2 || atomic_exchange(&team_taken, 1)) return 0;
    const int is_direct = settle_pool();
    region r = {task, job, while_waiting, limit < allowed ? limit : allowed, granted,
                .started = lf_nanoseconds()};
    /* Another thread may have lowered the limit just now. */
    const int can_run = r.size > 1 && (is_direct || start_relay(&r));
    if (can_run) {
        take_own_core(r.taken_cores);
        if (is_direct) {
            start_team(&r);
        } else {
            lf_record_path(LF_RELAY);
            post_to_relay(&r);
            lead(&r);
        }
        rest_after_losses(&r);
    } else if (r.size > 1) {
        resting_until = lf_nanoseconds() + LONGEST_REST;
    }
    team_taken = 0;
    return can_run;
}

static void start_afresh_in_child(void) {
    callers = team_taken = 0;
    settings.was_forked = 1;
    relay = (struct relay){.lock = PTHREAD_MUTEX_INITIALIZER, .posted = PTHREAD_COND_INITIALIZER};
}

int lf_team_setup(lf_team_settings given) {
    settings = given;
    return pthread_key_create(&owns_pool, disown_pool) ||
           pthread_atfork(NULL, NULL, start_afresh_in_child);
}
#else
const int lf_has_openmp = 0;

static int run_on_team(lf_task task, void *job, int granted, lf_waiting_task while_waiting) {
    (void)task, (void)job, (void)granted, (void)while_waiting;
    return 0;
}

int lf_team_setup(lf_team_settings given) {
    (void)given;
    return 0;
}

int lf_bound_cores(int cores[LF_MAX_CORES]) {
    (void)cores;
    return 0;
}
#endif

void lf_set_thread_limit(int threads) { thread_limit = lf_has_openmp ? threads : 1; }
int lf_thread_limit(void) { return own_cap && own_cap < thread_limit ? own_cap : thread_limit; }

int lf_cap_own_threads(int threads) {
    int before = own_cap;
    own_cap = threads;
    return before;
}

static int threads_to_grant(int wanted, double cycles, int64_t now) {
    if (cycles == INFINITY) return wanted;
    if (now < resting_until || (now > warm_until && cycles < CYCLES_WORTH_WAKING)) return 1;
    int spare = thread_limit - (now < crowded_until ? crowd : 0);
    return wanted < spare ? wanted : spare;
}

void lf_run_team(lf_task task, void *job, int wanted, double cycles, lf_waiting_task while_waiting) {
    if (!wanted) {
        run_member(task, job, 0, 1);
        return;
    }
    int others = callers++;
    if (others) {
        crowd = others;
        crowded_until = lf_nanoseconds() + CROWD_MEMORY;
    }
    int granted = wanted > 1 ? threads_to_grant(wanted, cycles, lf_nanoseconds()) : 1;
    if (granted < 2 || !run_on_team(task, job, granted, while_waiting)) {
        if (wanted > 1) lf_record_path(LF_TEAM_REFUSED);
        run_member(task, job, 0, 1);
    }
    /* A job without work, which only measures the team, is no reason to keep it awake. */
    if (wanted > 1 && cycles > 0) warm_until = lf_nanoseconds() + WARM_FOR;
    callers--;
}
