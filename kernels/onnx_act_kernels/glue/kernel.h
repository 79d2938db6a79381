/* How the TVM kernels are called, and how one job maps onto them. */
#ifndef OA_KERNEL_H
#define OA_KERNEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define OA_PUBLIC __declspec(dllexport)
#else
#define OA_PUBLIC __attribute__((visibility("default")))
#endif

typedef void oa_loop(const void *x, const void *dy, const void *slope, void *out, double *totals,
                     double *carries, const double *params, size_t outer, size_t channels, size_t inner,
                     size_t outer_stride, size_t channel_stride, size_t stream);

typedef struct {
    oa_loop *flat;    /* x[inner] */
    oa_loop *planar;  /* x[outer][channels][inner], slope[channels] */
    oa_loop *packed;  /* x[outer][inner], slope[inner]; the sums need OA_PAD spare entries */
    oa_loop *blocked; /* x[outer][channels][inner], slope[channels][OA_PATTERN] repeating along inner */
    size_t item_size, slope_size;
    int reduces, transcendental;
} oa_kernel;

enum { OA_OUTER, OA_CHANNELS, OA_INNER };
enum { OA_MAX_PARAMS = 8, OA_PATTERN = 16, OA_PAD = 16, OA_TILE = 512, OA_SHORT_ROW = 32, OA_LINE = 64 };
#define OA_STREAM_BYTES ((size_t)16 << 20) /* an output this large would only push its own input out of the cache */

typedef struct {
    const oa_kernel *kernel;
    const char *x, *dy, *slope;
    char *out;
    size_t size[3], stride[3];
    int blocked, stream;
    const double *params;
} oa_job;

static inline size_t oa_min(size_t a, size_t b) { return a < b ? a : b; }

static inline oa_job oa_make_job(const oa_kernel *kernel, const void *x, const void *dy, const void *slope, void *out,
                                 size_t outer, size_t channels, size_t inner, const double *params) {
    int stream = outer * channels * inner * kernel->item_size >= OA_STREAM_BYTES && out != x && out != dy;
    return (oa_job){kernel, x, dy, slope, out, {outer, channels, inner}, {channels * inner, inner, 1},
                    0, stream, params};
}

/* `count` indices of one axis. */
static inline oa_job oa_slice(const oa_job *job, int axis, size_t first, size_t count) {
    oa_job part = *job;
    size_t bytes = first * job->stride[axis] * job->kernel->item_size;
    part.size[axis] = count;
    part.out += bytes;
    if (part.x) part.x += bytes;
    if (part.dy) part.dy += bytes;
    if (axis == OA_CHANNELS) part.slope += first * job->kernel->slope_size * (job->blocked ? OA_PATTERN : 1);
    return part;
}

static inline void oa_call(oa_loop *loop, const oa_job *job, double *totals, double *carries) {
    if (job->size[OA_OUTER] && job->size[OA_INNER])
        loop(job->x, job->dy, job->slope, job->out, totals, carries, job->params, job->size[OA_OUTER],
             job->size[OA_CHANNELS], job->size[OA_INNER], job->stride[OA_OUTER], job->stride[OA_CHANNELS], job->stream);
}

/* Joins partial sums, keeping what rounding drops. */
static inline void oa_merge(double *total, double *carry, double other_total, double other_carry) {
    double sum = *total + other_total, taken = sum - *total;
    *carry += (*total - (sum - taken)) + (other_total - taken) + other_carry;
    *total = sum;
}

static inline void oa_store_sums(const oa_kernel *kernel, void *dslope, const double *totals, const double *carries,
                                 size_t count) {
    for (size_t at = 0; at < count; at++) {
        double sum = __builtin_isfinite(totals[at]) ? totals[at] + carries[at] : totals[at];
        if (kernel->slope_size == sizeof(double)) ((double *)dslope)[at] = sum;
        else ((float *)dslope)[at] = (float)sum;
    }
}

static inline void oa_run_flat(const oa_job *job) {
    size_t n = job->size[OA_INNER], size = job->kernel->item_size;
    if (!job->stream) return oa_call(job->kernel->flat, job, NULL, NULL);
    /* Only an aligned run of whole vectors is streamed. */
    size_t head = oa_min(n, -(uintptr_t)job->out % OA_LINE / size), body = (n - head) / OA_LINE * OA_LINE;
    size_t ends[] = {0, head, head + body, n};
    for (int at = 0; at < 3; at++) {
        oa_job part = oa_slice(job, OA_INNER, ends[at], ends[at + 1] - ends[at]);
        oa_call(job->kernel->flat, &part, NULL, NULL);
    }
}

/* Short rows waste vectors, so the slopes are spelled out for a long run of elements. */
static void oa_run_tile(const oa_job *job, double *totals, double *carries) {
    const oa_kernel *kernel = job->kernel;
    size_t outer = job->size[OA_OUTER], channels = job->size[OA_CHANNELS], inner = job->size[OA_INNER];
    size_t period = channels * inner;
    size_t repeats = job->stride[OA_OUTER] == period ? oa_min(OA_TILE / period, outer / 16) : 1;
    repeats = repeats >= 16 ? repeats / 16 * 16 : repeats ? repeats : 1;
    size_t width = period * repeats;

    union { float single[OA_TILE]; double wide[OA_TILE]; } slopes;
    double sums[2][OA_TILE + OA_PAD];
    oa_job rows = *job;
    if (width > channels) {
        for (size_t at = 0; at < width;)
            for (size_t channel = 0; channel < channels; channel++)
                for (size_t end = at + inner; at < end; at++) {
                    if (kernel->slope_size == sizeof(double)) slopes.wide[at] = ((const double *)job->slope)[channel];
                    else slopes.single[at] = ((const float *)job->slope)[channel];
                }
        rows.slope = (const char *)&slopes;
    }
    for (size_t at = 0; kernel->reduces && at < width + OA_PAD; at++) sums[0][at] = sums[1][at] = 0;

    rows.size[OA_INNER] = width;
    rows.size[OA_OUTER] = outer / repeats;
    rows.stride[OA_OUTER] *= repeats;
    oa_call(kernel->packed, &rows, sums[0], sums[1]);
    oa_job rest = oa_slice(&rows, OA_OUTER, outer / repeats, 1);
    rest.size[OA_INNER] = outer % repeats * period;
    oa_call(kernel->packed, &rest, sums[0], sums[1]);

    for (size_t at = 0; kernel->reduces && at < width;)
        for (size_t channel = 0; channel < channels; channel++)
            for (size_t end = at + inner; at < end; at++)
                oa_merge(&totals[channel], &carries[channel], sums[0][at], sums[1][at]);
}

/* Runs a job that has slopes on this thread, and adds its slope gradients to `totals` and `carries`. */
static inline void oa_run_sloped(const oa_job *job, double *totals, double *carries) {
    size_t channels = job->size[OA_CHANNELS], inner = job->size[OA_INNER];
    if (!inner || !channels) return;
    if (job->blocked) return oa_call(job->kernel->blocked, job, NULL, NULL);
    int tiles = inner == 1 || (inner < OA_SHORT_ROW && job->size[OA_OUTER] >= 4);
    if (!tiles || job->stride[OA_CHANNELS] != inner) return oa_call(job->kernel->planar, job, totals, carries);
    size_t step = inner == 1 && !job->kernel->reduces ? channels : OA_TILE / inner;
    for (size_t first = 0; first < channels; first += step) {
        oa_job tile = oa_slice(job, OA_CHANNELS, first, oa_min(step, channels - first));
        if (job->kernel->reduces) oa_run_tile(&tile, totals + first, carries + first);
        else oa_run_tile(&tile, NULL, NULL);
    }
}

/* A whole job on this thread, with the sums on the stack. */
static inline void oa_run_alone(const oa_job *job, void *dslope) {
    if (!job->kernel->planar) return oa_run_flat(job);
    if (!job->kernel->reduces) return oa_run_sloped(job, NULL, NULL);
    for (size_t first = 0; first < job->size[OA_CHANNELS]; first += OA_TILE) {
        double totals[OA_TILE], carries[OA_TILE];
        size_t count = oa_min(OA_TILE, job->size[OA_CHANNELS] - first);
        for (size_t at = 0; at < count; at++) totals[at] = carries[at] = 0;
        oa_job part = oa_slice(job, OA_CHANNELS, first, count);
        oa_run_sloped(&part, totals, carries);
        oa_store_sums(job->kernel, (char *)dslope + first * job->kernel->slope_size, totals, carries, count);
    }
}

#endif
