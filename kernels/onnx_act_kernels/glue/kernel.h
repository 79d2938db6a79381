/* How the TVM kernels are called, and how one job maps onto them.
 *
 * A kernel's inputs are its element inputs, which are all [outer][channels][inner], and then its broadcast inputs,
 * which are all [channels]. Its outputs are its element outputs, and then its sums, which are [channels] too. */
#ifndef OA_KERNEL_H
#define OA_KERNEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define OA_PUBLIC __declspec(dllexport)
#else
#define OA_PUBLIC __attribute__((visibility("default")))
#endif

/* A loop writes the element outputs, and adds to `sums`: for each sum an array of totals, and then one of what
 * rounding has dropped from them. The arrays start `sum_stride` entries apart. */
typedef void oa_loop(const char *const *inputs, char *const *outputs, double *sums, const double *scalars,
                     size_t sum_stride, size_t outer, size_t channels, size_t inner, size_t outer_stride,
                     size_t channel_stride, size_t stream);

typedef struct {
    oa_loop *flat;    /* elements [inner], and no broadcast inputs */
    oa_loop *planar;  /* elements [outer][channels][inner], broadcast inputs [channels] */
    oa_loop *packed;  /* elements [outer][inner], broadcast inputs [inner]; the sums need OA_PAD spare entries */
    oa_loop *blocked; /* like planar, with broadcast inputs [channels][OA_PATTERN] that repeat along inner */
} oa_loops;

typedef struct { size_t elements, broadcasts, scalars, element_outputs, sums; } oa_counts;

/* host.py has the same structure. */
typedef struct {
    oa_loops loops;
    oa_counts counts;
    size_t item_size;
    size_t broadcast_size; /* of a broadcast input's value, and of a finished sum */
    size_t work;           /* per element, as the bytes that a copy moves in the same time */
} oa_kernel;

enum { OA_OUTER, OA_CHANNELS, OA_INNER };
enum { OA_MAX_TENSORS = 8, OA_MAX_SCALARS = 32 };
enum { OA_PATTERN = 16, OA_PAD = 16, OA_TILE = 512, OA_SHORT_ROW = 32, OA_LINE = 64 };
#define OA_STREAM_BYTES ((size_t)16 << 20) /* an output this large would only push its own input out of the cache */

typedef struct {
    const oa_kernel *kernel;
    const char *inputs[OA_MAX_TENSORS];
    char *outputs[OA_MAX_TENSORS];
    const double *scalars;
    size_t size[3], stride[3];
    int blocked, stream;
} oa_job;

/* Running sums in a loop's layout. `values` is NULL for a kernel that has none. */
typedef struct { double *values; size_t stride; } oa_sums;
#define OA_NO_SUMS ((oa_sums){NULL, 0})

static inline size_t oa_min(size_t a, size_t b) { return a < b ? a : b; }

/* Completes a job whose kernel, inputs, outputs and scalars are set. */
static inline void oa_set_sizes(oa_job *job, size_t outer, size_t channels, size_t inner) {
    job->size[OA_OUTER] = outer, job->size[OA_CHANNELS] = channels, job->size[OA_INNER] = inner;
    job->stride[OA_OUTER] = channels * inner, job->stride[OA_CHANNELS] = inner, job->stride[OA_INNER] = 1;
    job->blocked = 0;
    job->stream = outer * channels * inner * job->kernel->item_size >= OA_STREAM_BYTES;
    for (size_t at = 0; at < job->kernel->counts.elements; at++)
        if (job->inputs[at] == job->outputs[0]) job->stream = 0; /* in place, the output is in the cache already */
}

/* The part of a job that has `count` indices of one axis. */
static inline oa_job oa_slice(const oa_job *job, int axis, size_t first, size_t count) {
    const oa_kernel *kernel = job->kernel;
    oa_job part = *job;
    size_t bytes = first * job->stride[axis] * kernel->item_size;
    part.size[axis] = count;
    for (size_t at = 0; at < kernel->counts.elements; at++) part.inputs[at] += bytes;
    for (size_t at = 0; at < kernel->counts.element_outputs; at++) part.outputs[at] += bytes;
    if (axis == OA_CHANNELS) {
        size_t channel_bytes = kernel->broadcast_size * (job->blocked ? OA_PATTERN : 1);
        for (size_t at = 0; at < kernel->counts.broadcasts; at++)
            part.inputs[kernel->counts.elements + at] += first * channel_bytes;
    }
    return part;
}

static inline oa_sums oa_sums_from(oa_sums sums, size_t first) {
    if (sums.values) sums.values += first;
    return sums;
}

static inline void oa_call(oa_loop *loop, const oa_job *job, oa_sums sums) {
    if (job->size[OA_OUTER] && job->size[OA_INNER])
        loop(job->inputs, job->outputs, sums.values, job->scalars, sums.stride, job->size[OA_OUTER],
             job->size[OA_CHANNELS], job->size[OA_INNER], job->stride[OA_OUTER], job->stride[OA_CHANNELS], job->stream);
}

/* Adds a partial sum to a total, keeping in `carry` what rounding drops. */
static inline void oa_merge(double *total, double *carry, double other_total, double other_carry) {
    double sum = *total + other_total, taken = sum - *total;
    *carry += (*total - (sum - taken)) + (other_total - taken) + other_carry;
    *total = sum;
}

static inline double *oa_totals(oa_sums sums, size_t number) { return sums.values + 2 * number * sums.stride; }
static inline double *oa_carries(oa_sums sums, size_t number) { return oa_totals(sums, number) + sums.stride; }

/* Rounds `count` entries of one sum into `output`. */
static inline void oa_store_sum(const oa_kernel *kernel, void *output, oa_sums sums, size_t number, size_t count) {
    const double *totals = oa_totals(sums, number), *carries = oa_carries(sums, number);
    for (size_t at = 0; at < count; at++) {
        double sum = __builtin_isfinite(totals[at]) ? totals[at] + carries[at] : totals[at];
        if (kernel->broadcast_size == sizeof(double)) ((double *)output)[at] = sum;
        else ((float *)output)[at] = (float)sum;
    }
}

/* Rounds every sum into the job's outputs, for `count` channels from `first`. */
static inline void oa_store_sums(const oa_job *job, oa_sums sums, size_t first, size_t count) {
    const oa_kernel *kernel = job->kernel;
    for (size_t number = 0; number < kernel->counts.sums; number++) {
        char *output = job->outputs[kernel->counts.element_outputs + number];
        oa_store_sum(kernel, output + first * kernel->broadcast_size, sums, number, count);
    }
}

static inline void oa_clear_sums(const oa_kernel *kernel, oa_sums sums) {
    for (size_t at = 0; at < 2 * kernel->counts.sums * sums.stride; at++) sums.values[at] = 0;
}

static inline void oa_run_flat(const oa_job *job) {
    oa_loop *loop = job->kernel->loops.flat;
    if (!job->stream) return oa_call(loop, job, OA_NO_SUMS);
    /* Only an aligned run of whole vectors is streamed. */
    size_t n = job->size[OA_INNER], bytes_to_line = -(uintptr_t)job->outputs[0] % OA_LINE;
    size_t head = oa_min(n, bytes_to_line / job->kernel->item_size), body = (n - head) / OA_LINE * OA_LINE;
    size_t ends[] = {0, head, head + body, n};
    for (int at = 0; at < 3; at++) {
        oa_job part = oa_slice(job, OA_INNER, ends[at], ends[at + 1] - ends[at]);
        oa_call(loop, &part, OA_NO_SUMS);
    }
}

/* Writes a broadcast input's value for each of `width` consecutive elements. */
static inline void oa_spell_out(const oa_job *job, const void *values, void *tile, size_t width) {
    size_t channels = job->size[OA_CHANNELS], inner = job->size[OA_INNER];
    for (size_t at = 0; at < width;)
        for (size_t channel = 0; channel < channels; channel++)
            for (size_t end = at + inner; at < end; at++) {
                if (job->kernel->broadcast_size == sizeof(double)) ((double *)tile)[at] = ((double *)values)[channel];
                else ((float *)tile)[at] = ((float *)values)[channel];
            }
}

/* Short rows waste vectors, so several are joined into one, with the broadcast inputs spelled out along it. */
static void oa_run_tile(const oa_job *job, oa_sums sums) {
    const oa_counts counts = job->kernel->counts;
    size_t outer = job->size[OA_OUTER], channels = job->size[OA_CHANNELS], inner = job->size[OA_INNER];
    size_t period = channels * inner, repeats = 1;
    if (job->stride[OA_OUTER] == period) repeats = oa_min(OA_TILE / period, outer / 16);
    if (repeats >= 16) repeats = repeats / 16 * 16; /* a whole number of vectors */
    if (repeats == 0) repeats = 1;
    size_t width = period * repeats;

    union { float single[OA_TILE]; double wide[OA_TILE]; } tiles[counts.broadcasts];
    double tile_values[2 * counts.sums * (OA_TILE + OA_PAD) + 1];
    oa_sums tile_sums = {tile_values, width + OA_PAD};
    oa_clear_sums(job->kernel, tile_sums);
    oa_job rows = *job;
    if (width > channels)
        for (size_t at = 0; at < counts.broadcasts; at++) {
            oa_spell_out(job, job->inputs[counts.elements + at], &tiles[at], width);
            rows.inputs[counts.elements + at] = (const char *)&tiles[at];
        }

    rows.size[OA_INNER] = width;
    rows.size[OA_OUTER] = outer / repeats;
    rows.stride[OA_OUTER] *= repeats;
    oa_call(job->kernel->loops.packed, &rows, tile_sums);
    oa_job rest = oa_slice(&rows, OA_OUTER, outer / repeats, 1);
    rest.size[OA_INNER] = outer % repeats * period;
    oa_call(job->kernel->loops.packed, &rest, tile_sums);

    for (size_t number = 0; number < counts.sums; number++) {
        double *totals = oa_totals(sums, number), *carries = oa_carries(sums, number);
        const double *tile_totals = oa_totals(tile_sums, number), *tile_carries = oa_carries(tile_sums, number);
        for (size_t at = 0; at < width;)
            for (size_t channel = 0; channel < channels; channel++)
                for (size_t end = at + inner; at < end; at++)
                    oa_merge(&totals[channel], &carries[channel], tile_totals[at], tile_carries[at]);
    }
}

static inline void oa_run_channels(const oa_job *job, oa_sums sums) {
    const oa_kernel *kernel = job->kernel;
    size_t channels = job->size[OA_CHANNELS], inner = job->size[OA_INNER];
    if (!inner || !channels) return;
    if (job->blocked) return oa_call(kernel->loops.blocked, job, sums);
    int has_short_rows = inner == 1 || (inner < OA_SHORT_ROW && job->size[OA_OUTER] >= 4);
    if (!has_short_rows || job->stride[OA_CHANNELS] != inner) return oa_call(kernel->loops.planar, job, sums);
    size_t step = inner == 1 && !kernel->counts.sums ? channels : OA_TILE / inner;
    for (size_t first = 0; first < channels; first += step) {
        oa_job tile = oa_slice(job, OA_CHANNELS, first, oa_min(step, channels - first));
        oa_run_tile(&tile, oa_sums_from(sums, first));
    }
}

/* Runs a job on this thread, and adds its terms to `sums`. */
static inline void oa_run_part(const oa_job *job, oa_sums sums) {
    if (job->kernel->counts.broadcasts) oa_run_channels(job, sums);
    else oa_run_flat(job);
}

/* Runs a whole job that has sums on this thread, with those on the stack. */
static inline void oa_run_alone(const oa_job *job) {
    double values[2 * job->kernel->counts.sums * OA_TILE];
    for (size_t first = 0; first < job->size[OA_CHANNELS]; first += OA_TILE) {
        size_t count = oa_min(OA_TILE, job->size[OA_CHANNELS] - first);
        oa_sums sums = {values, count};
        oa_clear_sums(job->kernel, sums);
        oa_job part = oa_slice(job, OA_CHANNELS, first, count);
        oa_run_channels(&part, sums);
        oa_store_sums(job, sums, first, count);
    }
}

#endif
