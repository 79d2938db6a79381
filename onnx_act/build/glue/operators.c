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
    int type, slope_type, backward;
    const char *params[OA_MAX_PARAMS];
} operator;

#include "operator_table.h"

typedef struct {
    const operator *op;
    double params[OA_MAX_PARAMS];
    int64_t block, channels; /* if x is in ONNX Runtime's NCHWc layout: channels per block, and real channels */
} node;

enum { FLOAT = 1, GRAIN = 1 << 16, ASSUMED_THREADS = 8 };

static const char *get_name(const operator *op) { return op->name; }
static int has_slope(const operator *op) { return op->kernel->planar != NULL; }
static size_t input_count(const operator *op) { return 1 + op->backward + has_slope(op); }
static size_t output_count(const operator *op) { return 1 + op->kernel->reduces; }
static int input_type(const operator *op, size_t at) { return at > (size_t)op->backward ? op->slope_type : op->type; }
static int output_type(const operator *op, size_t at) { return at ? op->slope_type : op->type; }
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
        TRY(ort.ShapeInferContext_GetInputTypeShape(context, output ? 2 : 0, &info));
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
    for (size_t at = 0; op->params[at]; at++) {
        float value;
        TRY(ort.KernelInfoGetAttribute_float(info, op->params[at], &value));
        settings.params[at] = value;
    }
    ort.ReleaseStatus(ort.KernelInfoGetAttribute_int64(info, "block", &settings.block));
    ort.ReleaseStatus(ort.KernelInfoGetAttribute_int64(info, "channels", &settings.channels));
    if (!(*created = malloc(sizeof settings))) return ort.CreateStatus(OA_FAIL, "out of memory");
    **created = settings;
    return NULL;
}

static void *refuse_shapes(const char *name, const tensor *given, const tensor *x) {
    char message[2 * MAX_RANK * 22 + 80], *end = message;
    for (int which = 0; which < 2; which++) {
        const tensor *shown = which ? x : given;
        end += which ? sprintf(end, ") does not fit x of shape (") : sprintf(end, "%s of shape (", name);
        for (size_t axis = 0; axis < shown->rank; axis++)
            end += sprintf(end, axis ? ", %lld" : "%lld", (long long)shown->dims[axis]);
    }
    strcpy(end, ")");
    return ort.CreateStatus(OA_INVALID_ARGUMENT, message);
}

static int64_t slope_dim(const tensor *slope, const tensor *x, size_t axis) {
    return axis + slope->rank < x->rank ? 1 : slope->dims[axis + slope->rank - x->rank];
}

/* Groups x's axes into those before, from the first to the last, and after the axes along which the slope varies. */
static int group_axes(const tensor *slope, const tensor *x, size_t size[3], size_t *first, size_t *end) {
    if (slope->rank > x->rank) return 0;
    *first = *end = 0;
    for (size_t axis = 0; axis < x->rank; axis++) {
        int64_t dim = slope_dim(slope, x, axis);
        if (dim == 1) continue;
        if (dim != x->dims[axis]) return 0;
        if (!*end) *first = axis;
        *end = axis + 1;
    }
    size[0] = size[1] = size[2] = 1;
    for (size_t axis = 0; axis < x->rank; axis++) size[(axis >= *first) + (axis >= *end)] *= x->dims[axis];
    return 1;
}

static size_t slope_index(const tensor *slope, const tensor *x, size_t first, size_t end, size_t channel) {
    size_t index = 0, stride = 1;
    for (size_t axis = end; axis-- > first; channel /= x->dims[axis])
        if (slope_dim(slope, x, axis) != 1) index += channel % x->dims[axis] * stride, stride *= x->dims[axis];
    return index;
}

static void run_on_session_threads(const oa_threads *threads, oa_task *task, void *data, size_t tasks) {
    ort.ReleaseStatus(ort.KernelContext_ParallelFor(threads->context, task, tasks, 0, data));
}

/* A slope that skips an axis between two of its own is spelled out along that axis, and its gradient summed back. */
static int run_expanded(oa_job *job, void *dslope, const oa_threads *threads, const tensor *slope, const tensor *x,
                        size_t first, size_t end) {
    size_t channels = job->size[OA_CHANNELS], size = job->kernel->slope_size;
    double *sums = calloc(2 * slope->size + channels, sizeof(double));
    if (!sums) return -1;
    char *expanded = (char *)(sums + 2 * slope->size); /* the slopes going in, and their gradients coming out */
    for (size_t at = 0; at < channels; at++)
        memcpy(expanded + at * size, job->slope + slope_index(slope, x, first, end, at) * size, size);
    job->slope = expanded;
    int failed = oa_run(job, expanded, threads);
    for (size_t at = 0; dslope && at < channels; at++) {
        size_t to = slope_index(slope, x, first, end, at);
        double part = size == sizeof(double) ? ((double *)expanded)[at] : ((float *)expanded)[at];
        oa_merge(&sums[to], &sums[slope->size + to], part, 0);
    }
    if (dslope) oa_store_sums(job->kernel, dslope, sums, sums + slope->size, slope->size);
    free(sums);
    return failed;
}

/* A convolution turns an infinity into NaN in the padding channels, which the next one would spread to real ones. */
static void clear_padding(float *out, const tensor *x, size_t block, size_t padding) {
    size_t image = x->size / x->dims[0], plane = x->dims[2] * x->dims[3] * block;
    for (size_t end = image; end <= x->size; end += image)
        for (size_t lane = block - padding; lane < block; lane++)
            for (size_t at = end - plane + lane; at < end; at += block) out[at] = 0;
}

static void *compute(const node *settings, void *context) {
    const operator *op = settings->op;
    tensor x, dy = {0}, slope = {0};
    void *out, *dslope = NULL;
    TRY(read_input(context, op->backward, &x));
    size_t size[3] = {1, 1, x.size}, first = 0, end = 0, block = settings->block;
    if (op->backward) {
        TRY(read_input(context, 0, &dy));
        if (dy.rank != x.rank || memcmp(dy.dims, x.dims, x.rank * sizeof *x.dims)) return refuse_shapes("dy", &dy, &x);
    }
    if (has_slope(op)) TRY(read_input(context, op->backward + 1, &slope));
    if (block && (op->type != FLOAT || op->backward || OA_PATTERN % block || x.rank != 4 || x.dims[1] % block ||
                  (uint64_t)x.dims[1] - settings->channels >= block))
        return ort.CreateStatus(OA_INVALID_ARGUMENT, "x is not in the blocked layout that the attributes describe");
    int blocked_slope = block && slope.size > 1;
    if (blocked_slope) {
        if (slope.size != x.dims[1] / block * OA_PATTERN)
            return refuse_shapes("the blocked slope", &slope, &x);
        size[0] = x.dims[0], size[1] = x.dims[1] / block, size[2] = x.dims[2] * x.dims[3] * block;
    } else if (has_slope(op) && !group_axes(&slope, &x, size, &first, &end)) return refuse_shapes("slope", &slope, &x);
    TRY(make_output(context, 0, &x, &out));
    if (op->kernel->reduces) TRY(make_output(context, 1, &slope, &dslope));
    if (!x.size) {
        if (dslope) memset(dslope, 0, slope.size * op->kernel->slope_size);
        return NULL;
    }

    oa_job job = oa_make_job(op->kernel, x.data, dy.data, slope.data, out, size[0], size[1], size[2], settings->params);
    job.blocked = blocked_slope;
    oa_threads threads = {run_on_session_threads, context, ASSUMED_THREADS, GRAIN};
    int expands = has_slope(op) && !blocked_slope && slope.size != size[1];
    int failed = expands ? run_expanded(&job, dslope, &threads, &slope, &x, first, end)
                         : oa_run(&job, dslope, &threads);
    if (block) clear_padding(out, &x, block, x.dims[1] - settings->channels);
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
