/* The ONNX Runtime custom operators: glue between its tensors and the TVM kernels. */
#include <stdio.h>
#include <string.h>

#include "kernels.h"
#include "cpu_features.h"
#include "parallel.h"
#define OA_DOMAIN "onnx_act"
#include "registration.h"

typedef struct {
    oa_custom_op base;
    const char *name;
    const oa_kernel *kernel;
    int type, broadcast_type;
    size_t x_position;
    const char *inputs[OA_MAX_TENSORS], *scalars[OA_MAX_SCALARS + 1];
} operator;

#include "operator_table.h"

typedef struct {
    const operator *op;
    double scalars[OA_MAX_SCALARS];
    int64_t block, channels; /* if x is in ONNX Runtime's NCHWc layout: channels per block, and real channels */
} node;

/* The axes of x from `first` up to `end` are the channels: all that some broadcast input varies along. */
typedef struct { size_t first, end; } span;

enum { FLOAT = 1, GRAIN = 1 << 16, ASSUMED_THREADS = 8 };

static const char *get_name(const operator *op) { return op->name; }
static size_t input_count(const operator *op) { return op->kernel->counts.elements + op->kernel->counts.broadcasts; }
static size_t output_count(const operator *op) { return op->kernel->counts.element_outputs + op->kernel->counts.sums; }
static int input_type(const operator *op, size_t at) {
    return at < op->kernel->counts.elements ? op->type : op->broadcast_type;
}
static int output_type(const operator *op, size_t at) {
    return at < op->kernel->counts.element_outputs ? op->type : op->broadcast_type;
}
/* The input whose shape an output has. */
static size_t shape_source(const operator *op, size_t output) {
    const oa_counts counts = op->kernel->counts;
    return output < counts.element_outputs ? 0 : counts.elements + output - counts.element_outputs;
}
static void keep_indices(int *inputs, int *outputs) {}

static size_t first_input_in_place(int **inputs, int **outputs) {
    static int first = 0;
    *inputs = *outputs = &first;
    return 1;
}

static void *infer_shapes(const operator *op, const void *context) {
    for (size_t output = 0; output < output_count(op); output++) {
        void *info;
        size_t rank;
        int64_t dims[MAX_RANK];
        const char *names[MAX_RANK];
        TRY(ort.ShapeInferContext_GetInputTypeShape(context, shape_source(op, output), &info));
        TRY(ort.GetDimensionsCount(info, &rank));
        /* An unknown rank reads as 0, and must not be passed on as a scalar. A nameless dimension would be passed on
         * as "", and buffers would then be shared between tensors of different sizes. */
        int known = rank && rank <= MAX_RANK;
        if (known) TRY(ort.GetDimensions(info, dims, rank));
        if (known) TRY(ort.GetSymbolicDimensions(info, names, rank));
        for (size_t axis = 0; known && axis < rank; axis++) known = dims[axis] > 0 || *names[axis];
        if (known) TRY(ort.ShapeInferContext_SetOutputTypeShape(context, output, info));
    }
    return NULL;
}

static void *create(const operator *op, const void *api, const void *info, node **created) {
    node settings = {op, {0}, 0, 0};
    for (size_t at = 0; op->scalars[at]; at++) {
        float value;
        TRY(ort.KernelInfoGetAttribute_float(info, op->scalars[at], &value));
        settings.scalars[at] = value;
    }
    ort.ReleaseStatus(ort.KernelInfoGetAttribute_int64(info, "block", &settings.block));
    ort.ReleaseStatus(ort.KernelInfoGetAttribute_int64(info, "channels", &settings.channels));
    if (!(*created = malloc(sizeof settings))) return ort.CreateStatus(OA_FAIL, "out of memory");
    **created = settings;
    return NULL;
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

static int have_one_shape(const tensor *a, const tensor *b) {
    return a->rank == b->rank && !memcmp(a->dims, b->dims, a->rank * sizeof *a->dims);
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

/* A convolution turns an infinity into NaN in the padding channels, which the next one would spread to real ones. */
static void clear_padding(float *out, const tensor *x, size_t block, size_t padding) {
    size_t image = x->size / x->dims[0], plane = x->dims[2] * x->dims[3] * block;
    for (size_t end = image; end <= x->size; end += image)
        for (size_t lane = block - padding; lane < block; lane++)
            for (size_t at = end - plane + lane; at < end; at += block) out[at] = 0;
}

static int is_blocked_as_described(const node *settings, const tensor *x) {
    size_t block = settings->block;
    return settings->op->type == FLOAT && output_count(settings->op) == 1 && OA_PATTERN % block == 0 && x->rank == 4 &&
           x->dims[1] % block == 0 && (uint64_t)x->dims[1] - settings->channels < block;
}

/* Completes the job with its sizes, if the inputs' shapes fit each other. */
static void *set_sizes(oa_job *job, span *channels, const node *settings, const tensor *inputs) {
    const operator *op = settings->op;
    const oa_counts counts = op->kernel->counts;
    const tensor *x = &inputs[op->x_position];
    size_t block = settings->block;
    if (block && !is_blocked_as_described(settings, x))
        return ort.CreateStatus(OA_INVALID_ARGUMENT, "x is not in the blocked layout that the attributes describe");
    int is_blocked = block && op->kernel->loops.blocked && inputs[counts.elements].size > 1;
    for (size_t at = 0; at < input_count(op); at++) {
        const tensor *input = &inputs[at];
        int fits;
        if (at < counts.elements) fits = have_one_shape(input, x);
        else if (is_blocked) fits = input->size == x->dims[1] / block * OA_PATTERN;
        else fits = include_axes(channels, input, x);
        if (!fits) return refuse_shapes(op->inputs[at], input, x);
    }
    if (is_blocked) oa_set_sizes(job, x->dims[0], x->dims[1] / block, x->dims[2] * x->dims[3] * block);
    else oa_set_sizes(job, product(x, 0, channels->first), product(x, channels->first, channels->end),
                      product(x, channels->end, x->rank));
    job->blocked = is_blocked;
    return NULL;
}

static void *compute(const node *settings, void *context) {
    const operator *op = settings->op;
    const oa_counts counts = op->kernel->counts;
    tensor inputs[OA_MAX_TENSORS], *x = &inputs[op->x_position], *broadcasts = &inputs[counts.elements];
    oa_job job = {.kernel = op->kernel, .scalars = settings->scalars};
    span channels = {0, 0};
    for (size_t at = 0; at < input_count(op); at++) {
        TRY(read_input(context, at, &inputs[at]));
        job.inputs[at] = inputs[at].data;
    }
    for (size_t at = 0; at < output_count(op); at++)
        TRY(make_output(context, at, &inputs[shape_source(op, at)], (void **)&job.outputs[at]));
    TRY(set_sizes(&job, &channels, settings, inputs));
    if (!x->size) {
        for (size_t at = 0; at < counts.sums; at++)
            memset(job.outputs[counts.element_outputs + at], 0, broadcasts[at].size * op->kernel->broadcast_size);
        return NULL;
    }

    int expands = 0;
    for (size_t at = 0; at < counts.broadcasts; at++)
        if (!job.blocked && broadcasts[at].size != job.size[OA_CHANNELS]) expands = 1;
    oa_threads threads = {run_on_session_threads, context, ASSUMED_THREADS, GRAIN};
    int failed = expands ? run_expanded(&job, &threads, broadcasts, x, channels) : oa_run(&job, &threads);
    if (settings->block) clear_padding((float *)job.outputs[0], x, settings->block, x->dims[1] - settings->channels);
    return failed ? ort.CreateStatus(OA_FAIL, "out of memory") : NULL;
}

static void *make_domain(uint32_t version, void **domain) {
    if (!oa_cpu_supported())
        return ort.CreateStatus(OA_FAIL, "this onnx-act library needs a processor with: " OA_FEATURES);
    TRY(ort.CreateCustomOpDomain(OA_DOMAIN, domain));
    for (size_t at = 0; at < sizeof operators / sizeof *operators; at++) {
        operators[at].base = (oa_custom_op){
            USUAL_FIELDS(version), .GetName = get_name, .GetInputCharacteristic = zero,
            .GetInputType = input_type, .GetInputTypeCount = input_count,
            .GetOutputType = output_type, .GetOutputTypeCount = output_count,
            .CreateKernelV2 = create, .KernelComputeV2 = compute, .InferOutputShapeFn = infer_shapes,
            .GetMayInplace = first_input_in_place, .ReleaseMayInplace = keep_indices,
        };
        TRY(ort.CustomOpDomain_Add(*domain, &operators[at]));
    }
    return NULL;
}
