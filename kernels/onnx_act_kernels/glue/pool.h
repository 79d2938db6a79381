/* Our own thread pool, and the way into an OpenMP runtime that is already loaded. */
#ifndef OA_POOL_H
#define OA_POOL_H

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "parallel.h"

/* A worker stays awake this long after a job, because waking it costs as much as a mid-sized call. */
#define OA_SPIN_NANOSECONDS 200000

typedef struct {
    oa_task *task;
    void *data;
    _Atomic uint64_t ticket; /* tasks << 32 | next; one word, so that a late worker cannot claim a stale task */
    _Atomic size_t done;
} oa_batch;

static struct {
    pthread_mutex_t busy, lock;
    pthread_cond_t wake;
    size_t started;
    _Atomic size_t wanted, asleep;
    oa_batch batch;
} oa_pool;

static inline int oa_has_work(uint64_t ticket) { return (uint32_t)ticket < ticket >> 32; }

static void oa_drain(void *data) {
    oa_batch *batch = data;
    for (uint64_t ticket = batch->ticket; oa_has_work(ticket);)
        if (atomic_compare_exchange_weak(&batch->ticket, &ticket, ticket + 1)) {
            batch->task(batch->data, (uint32_t)ticket);
            batch->done++;
            ticket = batch->ticket;
        }
}

static inline int64_t oa_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static inline int oa_called_for(size_t worker) { return worker < oa_pool.wanted && oa_has_work(oa_pool.batch.ticket); }

static void *oa_work(void *argument) {
    size_t worker = (size_t)argument;
    for (;;) {
        for (int64_t until = oa_now() + OA_SPIN_NANOSECONDS; !oa_called_for(worker) && oa_now() < until;) sched_yield();
        if (!oa_called_for(worker)) {
            pthread_mutex_lock(&oa_pool.lock);
            oa_pool.asleep++;
            if (!oa_called_for(worker)) pthread_cond_wait(&oa_pool.wake, &oa_pool.lock);
            oa_pool.asleep--;
            pthread_mutex_unlock(&oa_pool.lock);
        }
        if (worker < oa_pool.wanted) oa_drain(&oa_pool.batch);
    }
}

/* Also runs in a forked child, which has none of the workers. */
static void oa_reset_pool(void) {
    pthread_mutex_init(&oa_pool.busy, NULL);
    pthread_mutex_init(&oa_pool.lock, NULL);
    pthread_cond_init(&oa_pool.wake, NULL);
    oa_pool.started = oa_pool.asleep = oa_pool.batch.ticket = 0;
}

__attribute__((constructor)) static void oa_set_up_pool(void) {
    oa_reset_pool();
    pthread_atfork(NULL, NULL, oa_reset_pool);
}

static void oa_start_workers(size_t count) {
    sigset_t all, before; /* signals must reach Python's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; oa_pool.started < count && !pthread_create(&thread, NULL, oa_work, (void *)oa_pool.started);)
        pthread_detach(thread), oa_pool.started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void oa_run_on_pool(const oa_threads *threads, oa_task *task, void *data, size_t tasks) {
    if (pthread_mutex_trylock(&oa_pool.busy)) { /* another caller has the workers */
        for (size_t number = 0; number < tasks; number++) task(data, number);
        return;
    }
    oa_batch *batch = &oa_pool.batch;
    oa_pool.wanted = oa_min(threads->count, tasks) - 1;
    if (oa_pool.started < oa_pool.wanted) oa_start_workers(oa_pool.wanted);
    batch->task = task, batch->data = data, batch->done = 0;
    batch->ticket = (uint64_t)tasks << 32;
    if (oa_pool.asleep) {
        pthread_mutex_lock(&oa_pool.lock);
        pthread_mutex_unlock(&oa_pool.lock);
        pthread_cond_broadcast(&oa_pool.wake);
    }
    oa_drain(batch);
    while (batch->done < tasks) sched_yield();
    pthread_mutex_unlock(&oa_pool.busy);
}

/* The context is GOMP_parallel, which the GNU, LLVM and Intel runtimes all export. */
static void oa_run_on_openmp(const oa_threads *threads, oa_task *task, void *data, size_t tasks) {
    oa_batch batch = {task, data, (uint64_t)tasks << 32, 0};
    ((void (*)(void (*)(void *), void *, unsigned, unsigned))threads->context)(oa_drain, &batch, threads->count, 0);
}

#endif
