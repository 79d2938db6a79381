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
    size_t tasks, slots; /* per array of sums */
    double *sums;
} oa_split;

static inline size_t oa_boundary(const oa_split *split, size_t number) {
    size_t size = split->job->size[split->axis], at = (size_t)((uint64_t)size * number / split->tasks);
    return number < split->tasks && split->job->stride[split->axis] == 1 && size >= OA_SHORTEST_RUN
               ? at / OA_LINE * OA_LINE : at;
}

static void oa_run_task(void *data, size_t number) {
    const oa_split *split = data;
    size_t first = oa_boundary(split, number);
    oa_job part = oa_slice(split->job, split->axis, first, oa_boundary(split, number + 1) - first);
    if (split->sums) {
        double *totals = split->sums + (split->axis == OA_CHANNELS ? first : number * part.size[OA_CHANNELS]);
        oa_run_sloped(&part, totals, totals + split->slots);
    } else if (part.slope) oa_run_sloped(&part, NULL, NULL);
    else oa_run_flat(&part);
}

static inline oa_split oa_plan(const oa_job *job, const oa_threads *threads) {
    const oa_kernel *kernel = job->kernel;
    size_t outer = job->size[OA_OUTER], channels = job->size[OA_CHANNELS], inner = job->size[OA_INNER];
    size_t n = outer * channels * inner, work = n * (kernel->transcendental ? 16 : 4), wanted;
    /* A sum is split by its shape alone, so that its bits do not depend on the threads. */
    if (kernel->reduces) wanted = oa_min(OA_SUM_TASKS, n / OA_SUM_GRAIN);
    else if (threads->count < 2) wanted = 1;
    else wanted = oa_min(work / threads->grain, threads->count * oa_min(1 + work / threads->count / OA_TASK_BYTES, 8));
    size_t possible[] = {kernel->reduces ? oa_min(outer, outer * inner / 64) : outer,
                         oa_min(channels, channels * inner / OA_SHORTEST_RUN), inner / OA_SHORTEST_RUN};
    oa_split split = {job, OA_OUTER, 1, channels, NULL};
    for (int axis = OA_OUTER; axis <= OA_INNER; axis++)
        if (oa_min(wanted, possible[axis]) > split.tasks)
            split.axis = axis, split.tasks = oa_min(wanted, possible[axis]);
    if (split.axis != OA_CHANNELS) split.slots *= split.tasks;
    return split;
}

/* Returns 0, or -1 if there is no memory for the sums; then nothing has been written. */
static inline int oa_run(const oa_job *job, void *dslope, const oa_threads *threads) {
    oa_split split = oa_plan(job, threads);
    if (job->kernel->reduces && !(split.sums = calloc(2 * split.slots + 1, sizeof(double)))) return -1;
    if (split.tasks > 1 && threads->count > 1) threads->run(threads, oa_run_task, &split, split.tasks);
    else for (size_t number = 0; number < split.tasks; number++) oa_run_task(&split, number);
    if (split.sums) {
        size_t channels = job->size[OA_CHANNELS];
        double *totals = split.sums, *carries = totals + split.slots;
        for (size_t first = channels; first < split.slots; first += channels)
            for (size_t at = 0; at < channels; at++)
                oa_merge(&totals[at], &carries[at], totals[first + at], carries[first + at]);
        oa_store_sums(job->kernel, dslope, totals, carries, channels);
        free(split.sums);
    }
    return 0;
}

#endif
