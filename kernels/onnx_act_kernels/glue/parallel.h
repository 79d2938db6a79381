/* Splits a job into tasks for somebody's thread pool: ours, OpenMP's or ONNX Runtime's. */
#ifndef OA_PARALLEL_H
#define OA_PARALLEL_H

#include <stdlib.h>

#include "kernel.h"

typedef void oa_task(void *data, size_t number);

typedef struct oa_threads {
    void (*run)(const struct oa_threads *threads, oa_task *task, void *data, size_t tasks);
    const void *context;
    size_t count;
    size_t grain; /* the fewest bytes of cheap output that pay for a task */
} oa_threads;

enum { OA_SUM_TASKS = 32, OA_SUM_GRAIN = 32768, OA_SHORTEST_RUN = 1024, OA_TASK_BYTES = 1 << 21 };

typedef struct {
    const oa_job *job;
    int axis;
    size_t tasks;
    oa_sums sums; /* [channels] if the tasks split that axis, and otherwise [tasks][channels] */
} oa_split;

/* Where task `number` begins. Long contiguous runs are cut between cache lines. */
static inline size_t oa_boundary(const oa_split *split, size_t number) {
    size_t size = split->job->size[split->axis], at = (size_t)((uint64_t)size * number / split->tasks);
    int is_long_run = split->job->stride[split->axis] == 1 && size >= OA_SHORTEST_RUN;
    return is_long_run && number < split->tasks ? at / OA_LINE * OA_LINE : at;
}

static void oa_run_task(void *data, size_t number) {
    const oa_split *split = data;
    size_t first = oa_boundary(split, number);
    oa_job part = oa_slice(split->job, split->axis, first, oa_boundary(split, number + 1) - first);
    size_t first_sum = split->axis == OA_CHANNELS ? first : number * part.size[OA_CHANNELS];
    oa_run_part(&part, oa_sums_from(split->sums, first_sum));
}

static inline size_t oa_tasks_wanted(const oa_job *job, const oa_threads *threads) {
    size_t n = job->size[OA_OUTER] * job->size[OA_CHANNELS] * job->size[OA_INNER], work = n * job->kernel->work;
    /* A sum is split by its shape alone, so that its bits do not depend on the threads. */
    if (job->kernel->counts.sums) return oa_min(OA_SUM_TASKS, n / OA_SUM_GRAIN);
    if (threads->count < 2 || work < 2 * threads->grain) return 1;
    size_t tasks_per_thread = oa_min(1 + work / threads->count / OA_TASK_BYTES, 8);
    return oa_min(work / threads->grain, threads->count * tasks_per_thread);
}

/* Chooses the axis that gives the most tasks, up to those wanted. */
static inline oa_split oa_plan(const oa_job *job, const oa_threads *threads) {
    size_t outer = job->size[OA_OUTER], channels = job->size[OA_CHANNELS], inner = job->size[OA_INNER];
    size_t wanted = oa_tasks_wanted(job, threads);
    size_t possible[] = {job->kernel->counts.sums ? oa_min(outer, outer * inner / 64) : outer,
                         oa_min(channels, channels * inner / OA_SHORTEST_RUN), inner / OA_SHORTEST_RUN};
    oa_split split = {job, OA_OUTER, 1, {NULL, channels}};
    for (int axis = OA_OUTER; axis <= OA_INNER; axis++)
        if (oa_min(wanted, possible[axis]) > split.tasks)
            split.axis = axis, split.tasks = oa_min(wanted, possible[axis]);
    if (split.axis != OA_CHANNELS) split.sums.stride *= split.tasks;
    return split;
}

/* Adds every task's sums to the first one's. */
static inline void oa_join_sums(const oa_split *split) {
    size_t channels = split->job->size[OA_CHANNELS];
    for (size_t number = 0; number < split->job->kernel->counts.sums; number++) {
        double *totals = oa_totals(split->sums, number), *carries = oa_carries(split->sums, number);
        for (size_t first = channels; first < split->sums.stride; first += channels)
            for (size_t at = 0; at < channels; at++)
                oa_merge(&totals[at], &carries[at], totals[first + at], carries[first + at]);
    }
}

/* Returns 0, or -1 if there is no memory for the sums; then nothing has been written. */
static inline int oa_run(const oa_job *job, const oa_threads *threads) {
    oa_split split = oa_plan(job, threads);
    size_t sums = job->kernel->counts.sums;
    if (sums) {
        split.sums.values = calloc(2 * sums * split.sums.stride + 1, sizeof(double));
        if (!split.sums.values) return -1;
    }
    if (split.tasks == 1) oa_run_part(job, split.sums);
    else if (threads->count > 1) threads->run(threads, oa_run_task, &split, split.tasks);
    else for (size_t number = 0; number < split.tasks; number++) oa_run_task(&split, number);
    if (sums) {
        oa_join_sums(&split);
        oa_store_sums(job, split.sums, 0, job->size[OA_CHANNELS]);
        free(split.sums.values);
    }
    return 0;
}

#endif
