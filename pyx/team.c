/* The calling thread is always member 0 of its team, and OpenMP supplies the others.
 *
 * OpenMP keeps a pool of workers for each thread that has started a team, so a server's callers
 * would have one each. It also wakes that whole pool for a team, or ends the workers that the team
 * leaves out. So only a sole caller whose teams are all of full size starts its own. Otherwise one
 * relay thread holds an OpenMP region open, in which each worker waits for jobs of its own.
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
static atomic_int callers, crowd, warm_threads;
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
    _Atomic int64_t started, lost;
    /* The threads that there really are, and the counts of those beside the caller. */
    atomic_int team, arrived, finished;
    atomic_char taken_cores[LF_MAX_CORES];
} region;

static lf_team_settings settings;
static atomic_int team_taken;
static _Atomic(region *) running;
static _Thread_local int own_workers;

static void do_own_share(region *r, int member) {
    const int members = r->team;
    if (member == 0) lf_record_path(members > 1 ? LF_TEAM : LF_TEAM_REFUSED);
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

static void join_own_team(void) {
    region *r = running;
    const int member = omp_get_thread_num();
    r->team = omp_get_num_threads();
    if (member) follow(r, member);
    else lead(r);
}

/* OpenMP would end the process. The caller goes on with the workers that it has. */
static int can_add_workers(int count) {
    if (can_start_threads(count, settings.stack_bytes)) return 1;
    resting_until = lf_nanoseconds() + LONGEST_REST;
    return 0;
}

static void run_own_team(region *r, int workers) {
    if (workers > own_workers) {
        if (!can_add_workers(workers - own_workers)) workers = own_workers;
        r->started = lf_nanoseconds();
    }
    /* A team of one leaves the pool as it is. */
    if (workers) own_workers = workers;
    running = r;
    /* No region shares a variable, as OpenMP would pass it on unseen by the sanitizer. */
#pragma omp parallel num_threads(1 + workers)
    join_own_team();
}

/* Where one of the relay's workers gets its jobs. The relay itself has the first. */
typedef struct {
    _Alignas(128) _Atomic(region *) pending;
    pthread_mutex_t lock;
    pthread_cond_t posted;
} mailbox;

static mailbox mailboxes[LF_MAX_CORES];
static region no_more_regions;
static struct relay {
    pthread_t thread;
    /* The workers that OpenMP was asked for, and those that it gave. Both count the relay. */
    atomic_int asked, workers;
    int ready_mailboxes;
} relay;

static void post(mailbox *box, region *r) {
    pthread_mutex_lock(&box->lock);
    box->pending = r;
    pthread_mutex_unlock(&box->lock);
    pthread_cond_signal(&box->posted);
}

/* As under OpenMP, a worker stays awake for a while after a job. */
static region *next_posted(mailbox *box) {
    const int64_t awake_until = settings.waits_passively ? 0 : lf_nanoseconds() + WARM_FOR;
    while (!box->pending && lf_nanoseconds() < awake_until) sched_yield();
    if (!box->pending) {
        pthread_mutex_lock(&box->lock);
        while (!box->pending) pthread_cond_wait(&box->posted, &box->lock);
        pthread_mutex_unlock(&box->lock);
    }
    return atomic_exchange(&box->pending, NULL);
}

static void serve_mailbox(void) {
    const int worker = omp_get_thread_num();
    if (worker == 0) {
        /* OpenMP binds the relay to its first place, where the caller is bound too. */
        unbind();
        relay.workers = omp_get_num_threads();
    }
    for (region *r; (r = next_posted(&mailboxes[worker])) != &no_more_regions;)
        follow(r, 1 + worker);
}

static void *hold_region(void *unused) {
    if (relay.asked > 1 && !can_add_workers(relay.asked - 1)) relay.asked = 1;
#pragma omp parallel num_threads(atomic_load(&relay.asked))
    serve_mailbox();
    return unused;
}

/* Its workers end with it. */
static void stop_relay(void) {
    if (!relay.workers) return;
    for (int worker = 0; worker < relay.workers; worker++)
        post(&mailboxes[worker], &no_more_regions);
    pthread_join(relay.thread, NULL);
    relay.asked = relay.workers = 0;
}

/* It starts anew only for a team that is larger than any before. */
static int start_relay(region *r, int workers) {
    if (workers <= relay.asked) return 1;
    stop_relay();
    for (; relay.ready_mailboxes < workers; relay.ready_mailboxes++)
        mailboxes[relay.ready_mailboxes] =
            (mailbox){.lock = PTHREAD_MUTEX_INITIALIZER, .posted = PTHREAD_COND_INITIALIZER};
    relay.asked = workers;
    /* The room to spare is for what OpenMP allocates for it. */
    if (can_start_threads(1, 0) && !pthread_create(&relay.thread, NULL, hold_region, NULL))
        await_count(r, &relay.workers, 1, 0);
    else relay.asked = 0;
    r->started = lf_nanoseconds();
    return relay.workers > 0;
}

static void run_relayed_team(region *r, int workers) {
    lf_record_path(LF_RELAY);
    if (workers > relay.workers) workers = relay.workers;
    r->team = 1 + workers;
    for (int worker = 0; worker < workers; worker++) post(&mailboxes[worker], r);
    lead(r);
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
static int settle_pool(int size, int full_size) {
    /* Calls of several widths tend to alternate, so one narrow team decides it for good. */
    static int had_narrow_team;
    /* The thread that forked keeps libgomp's pool without its workers, whichever library started
     * them, and would wait for them for ever. */
    if (settings.was_forked) return 0;
    had_narrow_team |= size < full_size;
    const int is_sole = is_sole_caller(), may_be_narrow = had_narrow_team && full_size > 2;
    if (pthread_getspecific(owns_pool)) {
        if (is_sole && !may_be_narrow) return 1;
        if (!end_own_workers() && !may_be_narrow) return 1;
        pthread_setspecific(owns_pool, NULL);
        pool_has_owner = own_workers = 0;
        return 0;
    }
    if (!is_sole || may_be_narrow || pool_has_owner) return 0;
    if (pthread_setspecific(owns_pool, &owns_pool)) return 0;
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
    int full_size = lf_thread_limit();
    if (full_size > omp_get_thread_limit()) full_size = omp_get_thread_limit();
    if (full_size > LF_MAX_CORES) full_size = LF_MAX_CORES;
    /* Another thread may have lowered the limit just now. */
    const int size = granted < full_size ? granted : full_size;
    if (size < 2 || atomic_exchange(&team_taken, 1)) return 0;
    const int is_direct = settle_pool(size, full_size);
    region r = {task, job, while_waiting, .started = lf_nanoseconds()};
    const int can_run = is_direct || start_relay(&r, size - 1);
    if (can_run) {
        take_own_core(r.taken_cores);
        (is_direct ? run_own_team : run_relayed_team)(&r, size - 1);
        rest_after_losses(&r);
    } else {
        resting_until = lf_nanoseconds() + LONGEST_REST;
    }
    team_taken = 0;
    return can_run;
}

static void start_afresh_in_child(void) {
    callers = team_taken = 0;
    settings.was_forked = 1;
    relay = (struct relay){0};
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
    /* A job without work only measures the team, and gets the threads that are awake. */
    if (cycles == 0 && wanted > warm_threads) wanted = warm_threads;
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
    /* A job without work is no reason to keep the team awake. */
    if (wanted > 1 && cycles > 0) {
        warm_threads = wanted;
        warm_until = lf_nanoseconds() + WARM_FOR;
    }
    callers--;
}
