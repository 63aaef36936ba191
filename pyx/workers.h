/* What a team needs of the system and of OpenMP: room for its threads, and cores to run them on. */
#ifndef LF_WORKERS_H
#define LF_WORKERS_H

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "team.h"

static void *pass_gate(void *gate) {
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

/* OpenMP ends the process if it cannot start a thread, so try as many first, with room to spare for
 * what they allocate. Their stacks have the default size if `stack_bytes` is 0. */
static int can_start_threads(int count, size_t stack_bytes) {
    const size_t spare = (size_t)(count + 16) << 16;
    void *room = mmap(NULL, spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return 0;
    pthread_attr_t stack;
    pthread_attr_init(&stack);
    if (stack_bytes) pthread_attr_setstacksize(&stack, stack_bytes);
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    pthread_t threads[count];
    int started = 0;
    pthread_mutex_lock(&gate);
    while (started < count && !pthread_create(&threads[started], &stack, pass_gate, &gate)) started++;
    pthread_mutex_unlock(&gate);
    for (int index = 0; index < started; index++) pthread_join(threads[index], NULL);
    pthread_attr_destroy(&stack);
    munmap(room, spare);
    return started == count;
}

/* Ends the workers that OpenMP keeps for the calling thread. The function is looked up, because
 * another library may have loaded a libgomp from before OpenMP 5. */
static int end_own_workers(void) {
    const int soft = 1;
    int (*pause_all)(int) = (int (*)(int))dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
    return pause_all && pause_all(soft) == 0;
}

int lf_bound_cores(int cores[LF_MAX_CORES]) {
    const omp_proc_bind_t binding = omp_get_proc_bind();
    const int on_the_first_place = 2; /* OpenMP 5.1 renamed this constant. */
    int places = binding == omp_proc_bind_false ? 0 : omp_get_num_places(), count = 0;
    if (places && (int)binding == on_the_first_place) places = 1;
    for (int place = 0; place < places; place++) {
        const int size = omp_get_place_num_procs(place);
        if (count + size > LF_MAX_CORES) break;
        omp_get_place_proc_ids(place, cores + count);
        count += size;
    }
    return count;
}

/* Lets the calling thread run on any of OpenMP's places, if it has been bound to one. */
static void unbind(void) {
#ifdef __linux__
    int cores[LF_MAX_CORES], count = lf_bound_cores(cores);
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (int index = 0; index < count; index++) CPU_SET(cores[index], &allowed);
    if (count) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

/* Linux often wakes a worker on the core of the thread that woke it, and leaves the two there for
 * milliseconds while another core idles. Such a worker moves; its affinity ends as it began. */
static void take_own_core(atomic_char taken[LF_MAX_CORES]) {
#ifdef __linux__
    int core = sched_getcpu();
    cpu_set_t allowed, vacant;
    if (core < 0 || core >= LF_MAX_CORES) return;
    if (!atomic_exchange(&taken[core], 1)) return;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    vacant = allowed;
    for (core = 0; core < LF_MAX_CORES; core++)
        if (taken[core]) CPU_CLR(core, &vacant);
    if (CPU_COUNT(&vacant) && !sched_setaffinity(0, sizeof vacant, &vacant))
        sched_setaffinity(0, sizeof allowed, &allowed);
#else
    (void)taken;
#endif
}

#endif
