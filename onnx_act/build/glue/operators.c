/* The ONNX Runtime custom operators: glue between its tensors and the TVM kernels. */
#include "kernels.h"
#include "cpu_features.h"
#define OA_DOMAIN "onnx_act"
#include "jobs.h"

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
} node;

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
    node settings = {op, {0}};
    for (size_t at = 0; op->scalars[at]; at++) {
        float value;
        TRY(ort.KernelInfoGetAttribute_float(info, op->scalars[at], &value));
        settings.scalars[at] = value;
    }
    if (!(*created = malloc(sizeof settings))) return out_of_memory();
    **created = settings;
    return NULL;
}

static int have_one_shape(const tensor *a, const tensor *b) {
    return a->rank == b->rank && !memcmp(a->dims, b->dims, a->rank * sizeof *a->dims);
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
    for (size_t at = 0; at < input_count(op); at++) {
        int fits = at < counts.elements ? have_one_shape(&inputs[at], x) : include_axes(&channels, &inputs[at], x);
        if (!fits) return refuse_shapes(op->inputs[at], &inputs[at], x);
    }
    if (x->size) return run_job(&job, context, broadcasts, x, channels);
    for (size_t at = 0; at < counts.sums; at++)
        memset(job.outputs[counts.element_outputs + at], 0, broadcasts[at].size * op->kernel->broadcast_size);
    return NULL;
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
