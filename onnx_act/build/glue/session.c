/* The session's operators, one for each type. A node names its kernel, which Python has loaded and listed here.
 *
 * So one library serves every model, and options that have it registered can be used for the next one. The inputs
 * broadcast against each other as ONNX's do, which leaves nothing to prove about their shapes. */
#define OA_DOMAIN "onnx_act.session"
#include "blocked_concat.h"
#include "jobs.h"

enum { LONGEST_NAME = 127 };

typedef struct listed {
    struct listed *next;
    const oa_kernel *kernel;
    char name[LONGEST_NAME + 1];
} listed;

typedef struct { oa_custom_op base; const char *name; int type; size_t item_size; } operator;

#include "operator_table.h"

typedef struct {
    const oa_kernel *kernel;
    double scalars[OA_MAX_SCALARS];
    int64_t block, channels; /* if the tensors are in ONNX Runtime's NCHWc layout: channels per block, and real ones */
} node;

static listed *kernels;

/* Returns 0 if there is no memory. The list only grows, so it is read without a lock. */
OA_PUBLIC int onnx_act_add_kernel(const char *name, const oa_kernel *kernel) {
    listed *added = calloc(1, sizeof *added);
    if (!added) return 0;
    strncpy(added->name, name, LONGEST_NAME);
    added->kernel = kernel;
    while (!__atomic_compare_exchange_n(&kernels, &added->next, added, 0, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {}
    return 1;
}

static const char *get_name(const operator *op) { return op->name; }
static int output_type(const operator *op, size_t at) { return op->type; }

static size_t item_size(int type) {
    for (size_t at = 0; at < sizeof operators / sizeof *operators; at++)
        if (operators[at].type == type) return operators[at].item_size;
    return 0;
}

static void *create(const operator *op, const void *api, const void *info, node **created) {
    char name[LONGEST_NAME + 1], scalars[sizeof(double) * OA_MAX_SCALARS + 1] = {0};
    size_t name_size = sizeof name, scalars_size = sizeof scalars;
    node settings = {0};
    TRY(ort.KernelInfoGetAttribute_string(info, "kernel", name, &name_size));
    TRY(ort.KernelInfoGetAttribute_string(info, "scalars", scalars, &scalars_size));
    TRY(ort.KernelInfoGetAttribute_int64(info, "block", &settings.block));
    TRY(ort.KernelInfoGetAttribute_int64(info, "channels", &settings.channels));
    memcpy(settings.scalars, scalars, sizeof settings.scalars);
    for (const listed *each = __atomic_load_n(&kernels, __ATOMIC_ACQUIRE); each; each = each->next)
        if (!strcmp(each->name, name)) settings.kernel = each->kernel;
    if (!settings.kernel || settings.kernel->item_size != op->item_size) return refuse("no such kernel is loaded");
    if (!(*created = malloc(sizeof settings))) return out_of_memory();
    **created = settings;
    return NULL;
}

static void *read_inputs(const oa_kernel *kernel, void *context, tensor *inputs) {
    size_t count;
    TRY(ort.KernelContext_GetInputCount(context, &count));
    if (count != kernel->counts.elements + kernel->counts.broadcasts) return refuse("the kernel has other inputs");
    for (size_t at = 0; at < count; at++) {
        TRY(read_input(context, at, &inputs[at]));
        size_t size = at < kernel->counts.elements ? kernel->item_size : kernel->broadcast_size;
        if (item_size(inputs[at].type) != size) return refuse("the kernel has inputs of another type");
    }
    return NULL;
}

static void *broadcast_shapes(const tensor *inputs, size_t count, tensor *y) {
    y->rank = 0;
    for (size_t at = 0; at < count; at++)
        if (inputs[at].rank > y->rank) y->rank = inputs[at].rank;
    for (size_t axis = 0; axis < y->rank; axis++) {
        y->dims[axis] = 1;
        for (size_t at = 0; at < count; at++) {
            int64_t dim = dim_along(&inputs[at], y, axis);
            if (dim == 1 || dim == y->dims[axis]) continue;
            if (y->dims[axis] != 1) return refuse_shapes("an operand", &inputs[at], &inputs[0]);
            y->dims[axis] = dim;
        }
    }
    y->size = product(y, 0, y->rank);
    return NULL;
}

/* Fills `bytes` with one value, doubling what is there with each copy. Returns the end. */
static char *repeat(char *out, const char *value, size_t item, size_t bytes) {
    memcpy(out, value, item);
    for (size_t done = item; done < bytes; done *= 2) memcpy(out + done, out, oa_min(done, bytes - done));
    return out + bytes;
}

/* Writes an input at the shape of y, from `axis` on. Returns the end of what it wrote. */
static char *spread(char *out, const char *values, const tensor *input, const tensor *y, size_t axis, size_t item) {
    size_t count = 1;
    for (size_t inner = axis; inner < y->rank; inner++) count *= dim_along(input, y, inner);
    if (count == product(y, axis, y->rank)) return (char *)memcpy(out, values, count * item) + count * item;
    if (count == 1) return repeat(out, values, item, product(y, axis, y->rank) * item);
    size_t dim = dim_along(input, y, axis), step = dim == 1 ? 0 : count / dim * item;
    for (int64_t at = 0; at < y->dims[axis]; at++) out = spread(out, values + at * step, input, y, axis + 1, item);
    return out;
}

/* Gives the block an axis of its own, as it has in memory. */
static void split_blocks(tensor *blocked, size_t block) {
    blocked->dims[1] /= block;
    blocked->dims[blocked->rank++] = block;
}

static int are_blocked_as_described(const node *settings, const tensor *inputs, const tensor *y) {
    const oa_kernel *kernel = settings->kernel;
    int64_t block = settings->block;
    if (block < 4 || OA_PATTERN % block || kernel->item_size != sizeof(float) || y->rank != 4) return 0;
    if (y->dims[1] % block || (uint64_t)y->dims[1] - settings->channels >= (uint64_t)block) return 0;
    for (size_t at = 0; at < kernel->counts.elements + kernel->counts.broadcasts; at++) {
        const tensor *input = &inputs[at];
        if (input->rank != 4 || input->dims[1] != y->dims[1]) return 0;
        if (at >= kernel->counts.elements && (input->dims[2] != 1 || input->dims[3] != 1)) return 0;
    }
    return !kernel->counts.broadcasts || kernel->loops.blocked;
}

/* The broadcast inputs have one value for each channel, of every image or of each. */
static void *run_blocked(oa_job *job, void *context, const tensor *broadcasts, const tensor *y) {
    const oa_counts counts = job->kernel->counts;
    size_t block = y->dims[4], rows = y->dims[0] * y->dims[1], row = product(y, 2, y->rank);
    int are_patterns = block == OA_PATTERN;
    for (size_t at = 0; at < counts.broadcasts; at++)
        if (broadcasts[at].dims[0] != y->dims[0]) are_patterns = 0;
    float *patterns = are_patterns ? NULL : malloc(counts.broadcasts * rows * OA_PATTERN * sizeof(float));
    if (!are_patterns && !patterns) return out_of_memory();
    for (size_t at = 0; patterns && at < counts.broadcasts; at++) {
        float *next = patterns + at * rows * OA_PATTERN;
        job->inputs[counts.elements + at] = (const char *)next;
        for (size_t number = 0; number < rows; number++) {
            const float *values = (const float *)broadcasts[at].data + number * block % broadcasts[at].size;
            for (size_t lane = 0; lane < OA_PATTERN; lane++) *next++ = values[lane & (block - 1)];
        }
    }
    oa_set_sizes(job, 1, rows, row);
    job->blocked = 1;
    oa_threads threads = threads_of(context);
    oa_run(job, &threads); /* only sums can make it fail */
    free(patterns);
    return NULL;
}

/* A convolution turns an infinity into NaN in the padding channels, which the next one would spread to real ones. */
static void clear_padding(uint32_t *out, const tensor *y, size_t channels) {
    typedef uint32_t four __attribute__((vector_size(16), aligned(4)));
    size_t block = y->dims[4], used = channels % block, image = y->size / y->dims[0], plane = product(y, 2, y->rank);
    for (size_t first = used / 4 * 4; used && first < block; first += 4) {
        four kept;
        for (size_t lane = 0; lane < 4; lane++) kept[lane] = first + lane < used ? UINT32_MAX : 0;
        for (size_t end = image; end <= y->size; end += image)
            for (size_t at = end - plane + first; at < end; at += block) *(four *)(out + at) &= kept;
    }
}

static void *run_on_full_inputs(const node *settings, void *context, oa_job *job, const tensor *inputs,
                                const tensor *y) {
    const oa_counts counts = job->kernel->counts;
    const tensor *broadcasts = &inputs[counts.elements];
    if (settings->block && counts.broadcasts) return run_blocked(job, context, broadcasts, y);
    span channels = {0, 0};
    for (size_t at = 0; at < counts.broadcasts; at++) include_axes(&channels, &broadcasts[at], y);
    return run_job(job, context, broadcasts, y, channels);
}

static void *compute(const node *settings, void *context) {
    const oa_kernel *kernel = settings->kernel;
    size_t count = kernel->counts.elements + kernel->counts.broadcasts;
    tensor inputs[OA_MAX_TENSORS], y;
    TRY(read_inputs(kernel, context, inputs));
    TRY(broadcast_shapes(inputs, count, &y));
    TRY(make_output(context, 0, &y, &y.data));
    if (!y.size) return NULL;
    if (settings->block) {
        if (!are_blocked_as_described(settings, inputs, &y))
            return refuse("the inputs are not in the blocked layout that the attributes describe");
        for (size_t at = 0; at < count; at++) split_blocks(&inputs[at], settings->block);
        split_blocks(&y, settings->block);
    }

    oa_job job = {.kernel = kernel, .scalars = settings->scalars, .outputs = {y.data}};
    char *copies[OA_MAX_TENSORS] = {NULL};
    void *status = NULL;
    for (size_t at = 0; at < count && !status; at++) {
        job.inputs[at] = inputs[at].data;
        if (at >= kernel->counts.elements || inputs[at].size == y.size) continue;
        /* A dynamic size has turned out to be 1. */
        job.inputs[at] = copies[at] = malloc(y.size * kernel->item_size);
        if (copies[at]) spread(copies[at], inputs[at].data, &inputs[at], &y, 0, kernel->item_size);
        else status = out_of_memory();
    }
    if (!status) status = run_on_full_inputs(settings, context, &job, inputs, &y);
    if (!status && settings->block) clear_padding(y.data, &y, settings->channels);
    for (size_t at = 0; at < count; at++) free(copies[at]);
    return status;
}

static void *make_domain(uint32_t version, void **domain) {
    TRY(ort.CreateCustomOpDomain(OA_DOMAIN, domain));
    for (size_t at = 0; at < sizeof operators / sizeof *operators; at++) {
        operators[at].base = (oa_custom_op){
            USUAL_FIELDS(version), .GetName = get_name, .CreateKernelV2 = create, .KernelComputeV2 = compute,
            .GetInputTypeCount = one, .GetInputCharacteristic = variadic, .GetInputType = zero /* any */,
            .GetOutputTypeCount = one, .GetOutputType = output_type,
            .GetMayInplace = first_input_in_place, .ReleaseMayInplace = keep_indices,
        };
        TRY(ort.CustomOpDomain_Add(*domain, &operators[at]));
    }
    return add_concat(version, *domain);
}
