#define _GNU_SOURCE
#include "team.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "paths.h"
#include "processor.h"

/* How long other callers are assumed to be around after they were last seen. */
#define CROWD_MEMORY (50 * LF_MILLISECOND)
/* A team that has had no work for this long may be asleep, and only a large job wakes it. */
#define WARM_FOR (2 * LF_MILLISECOND)
#define CYCLES_WORTH_WAKING 2e6
#define CYCLES_WORTH_RELAYING 4e5
#define LONGEST_REST LF_SECOND
#define WAITING_SLICE (50 * LF_MILLISECOND)

typedef struct {
    lf_task task;
    void *job;
    lf_waiting_task while_waiting;
    int size, granted;
    int64_t started;
    atomic_int arrived;
    atomic_char taken_cores[1024];
} region;

atomic_uint lf_paths_taken;

static atomic_int thread_limit = 1;
static atomic_int callers, crowd, team_taken;
static _Atomic int64_t crowded_until, resting_until, warm_until;
static int was_forked;
static _Thread_local uint64_t host_float_mode;
static _Thread_local int is_relay, own_cap;

static void run_member(lf_task task, void *job, int member, int members) {
    uint64_t mode = host_float_mode = lf_float_mode();
    lf_set_float_mode(LF_KERNEL_MODE(mode));
    task(job, member, members);
    lf_set_float_mode(mode);
}

#ifdef _OPENMP
#include <omp.h>
const int lf_has_openmp = 1;

/* Linux often wakes a worker on the core of the thread that woke it, and leaves the two there for
 * milliseconds while another core idles. Such a worker moves; its affinity ends as it began. */
static void take_own_core(region *r) {
#ifdef __linux__
    int core = sched_getcpu();
    cpu_set_t allowed, vacant;
    if (core < 0 || core >= (int)sizeof r->taken_cores) return;
    if (!atomic_exchange(&r->taken_cores[core], 1)) return;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    vacant = allowed;
    for (core = 0; core < (int)sizeof r->taken_cores; core++)
        if (r->taken_cores[core]) CPU_CLR(core, &vacant);
    if (CPU_COUNT(&vacant) && !sched_setaffinity(0, sizeof vacant, &vacant))
        sched_setaffinity(0, sizeof allowed, &allowed);
#else
    (void)r;
#endif
}

/* The leader makes way for any worker that is queued behind it. */
static void await_workers(region *r, int team) {
    while (r->arrived < team - 1) {
        int64_t waited = lf_nanoseconds() - r->started;
        if (waited > LF_MILLISECOND) return;
        if (waited > 3 * LF_MICROSECOND) sched_yield();
    }
}

static void *pass_gate(void *gate) {
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

/* OpenMP ends the process if it cannot start a thread, so try as many first, with room to spare for
 * what they allocate. */
static int can_start_threads(int count) {
    const size_t spare = (size_t)(count + 16) << 16;
    void *room = mmap(NULL, spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return 0;
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    pthread_t threads[count];
    int started = 0;
    pthread_mutex_lock(&gate);
    while (started < count && !pthread_create(&threads[started], NULL, pass_gate, &gate)) started++;
    pthread_mutex_unlock(&gate);
    for (int index = 0; index < started; index++) pthread_join(threads[index], NULL);
    munmap(room, spare);
    return started == count;
}

static void run_region(region *r) {
    static int setbacks;
    /* OpenMP keeps the workers of each leader's last team. */
    static _Thread_local int workers;
    if (r->size - 1 > workers) {
        if (!can_start_threads(r->size - 1 - workers)) {
            resting_until = lf_nanoseconds() + LONGEST_REST;
            run_member(r->task, r->job, 0, 1);
            return;
        }
        r->started = lf_nanoseconds();
    }
    workers = r->size - 1;
    int64_t lost = 0;
    take_own_core(r);
    /* Always the caller's full size: libgomp destroys threads when a team shrinks. */
#pragma omp parallel num_threads(r->size) reduction(max : lost)
    {
        int team = omp_get_num_threads(), member = omp_get_thread_num();
        int members = team < r->granted ? team : r->granted;
        if (member) take_own_core(r), r->arrived++;
        else await_workers(r, team);
        if (member == 0) lf_record_path(members > 1 ? LF_TEAM : LF_TEAM_REFUSED);
        if (member < members) {
            int64_t used = lf_read_clock(CLOCK_THREAD_CPUTIME_ID);
            run_member(r->task, r->job, member, members);
            used = lf_read_clock(CLOCK_THREAD_CPUTIME_ID) - used;
            lost = lf_nanoseconds() - r->started - used;
        }
    }
    /* Where members keep losing their cores, one thread is faster than a team: go without for a
     * while. Eight calm regions make up for a setback, and a single one is forgiven. */
    int64_t now = lf_nanoseconds();
    if (lost > LF_MILLISECOND && 4 * lost > now - r->started) {
        int64_t rest = lost * setbacks / 2;
        resting_until = now + (rest < LONGEST_REST ? rest : LONGEST_REST);
        if (setbacks < 64) setbacks += 8;
    } else if (setbacks) {
        setbacks--;
    }
}
#else
const int lf_has_openmp = 0;
static void run_region(region *r) { run_member(r->task, r->job, 0, 1); }
#endif

/* The thread that forked keeps libgomp's pool without its workers, whichever library started them,
 * and would wait for them for ever. So in a child a new thread leads the teams. */
static struct relay {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    region *pending;
    int started;
} relay;

static void *lead_teams(void *unused) {
    is_relay = 1;
    pthread_mutex_lock(&relay.lock);
    for (;;) {
        while (!relay.pending) pthread_cond_wait(&relay.changed, &relay.lock);
        pthread_mutex_unlock(&relay.lock);
        run_region(relay.pending);
        pthread_mutex_lock(&relay.lock);
        relay.pending = NULL;
        pthread_cond_signal(&relay.changed);
    }
    return unused;
}

static void relay_region(region *r) {
    pthread_t leader;
    if (!relay.started && pthread_create(&leader, NULL, lead_teams, NULL)) {
        run_member(r->task, r->job, 0, 1);
        return;
    }
    relay.started = 1;
    lf_record_path(LF_RELAY);
    host_float_mode = lf_float_mode();
    pthread_mutex_lock(&relay.lock);
    relay.pending = r;
    pthread_cond_signal(&relay.changed);
    while (relay.pending) {
        int64_t until = lf_read_clock(CLOCK_REALTIME) + WAITING_SLICE;
        struct timespec deadline = {until / LF_SECOND, until % LF_SECOND};
        if (pthread_cond_timedwait(&relay.changed, &relay.lock, &deadline) && r->while_waiting) {
            pthread_mutex_unlock(&relay.lock);
            r->while_waiting(r->job);
            pthread_mutex_lock(&relay.lock);
        }
    }
    pthread_mutex_unlock(&relay.lock);
}

static void start_afresh_in_child(void) {
    callers = team_taken = 0;
    was_forked = 1;
    relay = (struct relay){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, 0};
}

void lf_team_setup(int inherited_by_fork) {
    if (inherited_by_fork) start_afresh_in_child();
    pthread_atfork(NULL, NULL, start_afresh_in_child);
}

void lf_set_thread_limit(int threads) { thread_limit = lf_has_openmp ? threads : 1; }
int lf_thread_limit(void) { return own_cap && own_cap < thread_limit ? own_cap : thread_limit; }

int lf_cap_own_threads(int threads) {
    int before = own_cap;
    own_cap = threads;
    return before;
}

int lf_is_calling_thread(void) { return !is_relay; }
uint64_t lf_host_float_mode(void) { return host_float_mode; }

static int threads_to_grant(int wanted, double cycles, int64_t now) {
    if (cycles == INFINITY) return wanted;
    if (now < resting_until || (now > warm_until && cycles < CYCLES_WORTH_WAKING)) return 1;
    if (was_forked && cycles < CYCLES_WORTH_RELAYING) return 1;
    int spare = thread_limit - (now < crowded_until ? crowd : 0);
    return wanted < spare ? wanted : spare;
}

void lf_run_team(lf_task task, void *job, int wanted, double cycles, lf_waiting_task while_waiting) {
    int others = callers++;
    if (others) {
        crowd = others;
        crowded_until = lf_nanoseconds() + CROWD_MEMORY;
    }
    int64_t now = wanted > 1 ? lf_nanoseconds() : 0;
    int granted = wanted > 1 ? threads_to_grant(wanted, cycles, now) : 1;
    if (granted > 1 && !atomic_exchange(&team_taken, 1)) {
        region r = {task, job, while_waiting, lf_thread_limit(), granted, .started = now};
        (was_forked ? relay_region : run_region)(&r);
        team_taken = 0;
    } else {
        if (wanted > 1) lf_record_path(LF_TEAM_REFUSED);
        run_member(task, job, 0, 1);
    }
    /* A job without work, which only measures the team, is no reason to keep it awake. */
    if (wanted > 1 && cycles > 0) warm_until = lf_nanoseconds() + WARM_FOR;
    callers--;
}
