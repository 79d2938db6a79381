/* Turns ONNX Runtime's tensors into a kernel's job, and runs that on the session's threads. */
#pragma once
#include <stdio.h>
#include <string.h>

#include "parallel.h"
#include "registration.h"

/* The axes of x from `first` up to `end` are the channels: all that some broadcast input varies along. */
typedef struct { size_t first, end; } span;

enum { GRAIN = 1 << 16, ASSUMED_THREADS = 8 };

static void keep_indices(int *inputs, int *outputs) {}

static size_t first_input_in_place(int **inputs, int **outputs) {
    static int first = 0;
    *inputs = *outputs = &first;
    return 1;
}

static char *write_shape(char *end, const tensor *shown) {
    end += sprintf(end, " of shape (");
    for (size_t axis = 0; axis < shown->rank; axis++)
        end += sprintf(end, axis ? ", %lld" : "%lld", (long long)shown->dims[axis]);
    return end + sprintf(end, ")");
}

static void *refuse_shapes(const char *name, const tensor *given, const tensor *x) {
    char message[2 * MAX_RANK * 22 + 160], *end = message;
    end = write_shape(end + sprintf(end, "%.80s", name), given);
    write_shape(end + sprintf(end, " does not fit x"), x);
    return ort.CreateStatus(OA_INVALID_ARGUMENT, message);
}

/* A broadcast input's size along one of x's axes. */
static int64_t dim_along(const tensor *input, const tensor *x, size_t axis) {
    return axis + input->rank < x->rank ? 1 : input->dims[axis + input->rank - x->rank];
}

/* Widens the span to the axes that the input varies along. Returns 0 if it does not broadcast to x. */
static int include_axes(span *channels, const tensor *input, const tensor *x) {
    if (input->rank > x->rank) return 0;
    for (size_t axis = 0; axis < x->rank; axis++) {
        int64_t dim = dim_along(input, x, axis);
        if (dim == 1) continue;
        if (dim != x->dims[axis]) return 0;
        if (!channels->end || axis < channels->first) channels->first = axis;
        if (axis >= channels->end) channels->end = axis + 1;
    }
    return 1;
}

static size_t product(const tensor *x, size_t first, size_t end) {
    size_t size = 1;
    for (size_t axis = first; axis < end; axis++) size *= x->dims[axis];
    return size;
}

static size_t index_of_channel(const tensor *input, const tensor *x, span channels, size_t channel) {
    size_t index = 0, stride = 1;
    for (size_t axis = channels.end; axis-- > channels.first; channel /= x->dims[axis])
        if (dim_along(input, x, axis) != 1) index += channel % x->dims[axis] * stride, stride *= x->dims[axis];
    return index;
}

static void run_on_session_threads(const oa_threads *threads, oa_task *task, void *data, size_t tasks) {
    ort.ReleaseStatus(ort.KernelContext_ParallelFor(threads->context, task, tasks, 0, data));
}

/* For broadcast inputs that lack some of the channels' axes: each is spelled out, and its gradient summed back. */
static int run_expanded(const oa_job *job, const oa_threads *threads, const tensor *broadcasts, const tensor *x,
                        span axes) {
    const oa_counts counts = job->kernel->counts;
    size_t channels = job->size[OA_CHANNELS], size = job->kernel->broadcast_size;
    size_t running_sums = counts.sums ? 2 * channels : 0;
    double *memory = malloc(running_sums * sizeof(double) + (counts.broadcasts + counts.sums) * channels * size);
    if (!memory) return -1;
    char *next = (char *)(memory + running_sums);
    oa_job expanded = *job;
    for (size_t number = 0; number < counts.broadcasts; number++) {
        const char *values = broadcasts[number].data;
        expanded.inputs[counts.elements + number] = next;
        for (size_t at = 0; at < channels; at++, next += size)
            memcpy(next, values + index_of_channel(&broadcasts[number], x, axes, at) * size, size);
    }
    for (size_t number = 0; number < counts.sums; number++, next += channels * size)
        expanded.outputs[counts.element_outputs + number] = next;
    int failed = oa_run(&expanded, threads);
    for (size_t number = 0; !failed && number < counts.sums; number++) {
        const void *parts = expanded.outputs[counts.element_outputs + number];
        oa_sums sums = {memset(memory, 0, running_sums * sizeof(double)), channels};
        for (size_t at = 0; at < channels; at++) {
            size_t to = index_of_channel(&broadcasts[number], x, axes, at);
            double part = size == sizeof(double) ? ((const double *)parts)[at] : ((const float *)parts)[at];
            oa_merge(&oa_totals(sums, 0)[to], &oa_carries(sums, 0)[to], part, 0);
        }
        oa_store_sum(job->kernel, job->outputs[counts.element_outputs + number], sums, 0, broadcasts[number].size);
    }
    free(memory);
    return failed;
}

static inline void *refuse(const char *message) { return ort.CreateStatus(OA_INVALID_ARGUMENT, message); }
static void *out_of_memory(void) { return ort.CreateStatus(OA_FAIL, "out of memory"); }

static oa_threads threads_of(void *context) {
    return (oa_threads){run_on_session_threads, context, ASSUMED_THREADS, GRAIN};
}

/* Completes a job that has its inputs and outputs, and runs it. x is not empty, and `channels` spans the broadcasts. */
static void *run_job(oa_job *job, void *context, const tensor *broadcasts, const tensor *x, span channels) {
    oa_set_sizes(job, product(x, 0, channels.first), product(x, channels.first, channels.end),
                 product(x, channels.end, x->rank));
    int expands = 0;
    for (size_t at = 0; at < job->kernel->counts.broadcasts; at++)
        if (broadcasts[at].size != job->size[OA_CHANNELS]) expands = 1;
    oa_threads threads = threads_of(context);
    int failed = expands ? run_expanded(job, &threads, broadcasts, x, channels) : oa_run(job, &threads);
    return failed ? out_of_memory() : NULL;
}
