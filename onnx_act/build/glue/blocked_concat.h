/* Concat along the channels in ONNX Runtime's NCHWc layout, for inputs that end inside a block.
 *
 * ONNX Runtime would copy each input out of the layout, join them, and copy the result back. Channels move in groups
 * of four here, so each input must have a multiple of four. */
#include "jobs.h"

enum { MOST_JOINED = 16, GROUP = 4, MOST_GROUPS = 4, PIXELS_PER_TASK = 512, FEWEST_FOR_THREADS = 1 << 16 };
typedef float group __attribute__((vector_size(GROUP * sizeof(float)), aligned(4)));

typedef struct { int64_t block, channels[MOST_JOINED]; } concat_node; /* the channels of each input, without padding */

typedef struct {
    const concat_node *node;
    tensor inputs[MOST_JOINED], y;
    size_t count, pixels, tasks_per_image;
} concat_job;

/* Where a channel's first pixel is. */
static group *locate(const concat_job *job, const tensor *blocked, size_t image, size_t channel) {
    size_t lane = channel % job->node->block;
    return (group *)((float *)blocked->data + (image * blocked->dims[1] + channel - lane) * job->pixels + lane);
}

/* The same for a channel of the result, in the input that has it. NULL for the padding. */
static const group *find_source(const concat_job *job, size_t image, size_t channel) {
    for (size_t at = 0; at < job->count; channel -= job->node->channels[at++])
        if (channel < (size_t)job->node->channels[at]) return locate(job, &job->inputs[at], image, channel);
    return NULL;
}

/* All channels of a few pixels, so that an input's block is still in the cache when the next one needs its rest. */
static void concat_task(void *data, size_t number) {
    const concat_job *job = data;
    size_t block = job->node->block, groups = block / GROUP, image = number / job->tasks_per_image;
    size_t first = number % job->tasks_per_image * PIXELS_PER_TASK, end = oa_min(first + PIXELS_PER_TASK, job->pixels);
    for (size_t channel = 0; channel < (size_t)job->y.dims[1]; channel += block) {
        group *out = locate(job, &job->y, image, channel);
        const group *sources[MOST_GROUPS];
        for (size_t at = 0; at < groups; at++) sources[at] = find_source(job, image, channel + at * GROUP);
        for (size_t place = first * groups; place < end * groups; place += groups)
            for (size_t at = 0; at < MOST_GROUPS && at < groups; at++)
                out[place + at] = sources[at] ? sources[at][place] : (group){0};
    }
}

static int64_t in_whole_blocks(int64_t channels, int64_t block) { return (channels + block - 1) / block * block; }

static void *concat_compute(const concat_node *node, void *context) {
    concat_job job = {node};
    int64_t total = 0;
    TRY(ort.KernelContext_GetInputCount(context, &job.count));
    if (job.count > MOST_JOINED) return refuse("too many inputs");
    for (size_t at = 0; at < job.count; at++) {
        const tensor *input = &job.inputs[at], *first = &job.inputs[0];
        int64_t channels = node->channels[at];
        TRY(read_input(context, at, &job.inputs[at]));
        if (input->rank != 4 || channels < 1 || channels % GROUP || input->dims[1] != in_whole_blocks(channels, node->block))
            return refuse("the inputs are not in the blocked layout that the attributes describe");
        if (input->dims[0] != first->dims[0] || input->dims[2] != first->dims[2] || input->dims[3] != first->dims[3])
            return refuse_shapes("an input of Concat", input, first);
        total += channels;
    }
    job.y = job.inputs[0];
    job.y.dims[1] = in_whole_blocks(total, node->block);
    TRY(make_output(context, 0, &job.y, &job.y.data));
    job.pixels = product(&job.y, 2, 4);
    job.tasks_per_image = (job.pixels + PIXELS_PER_TASK - 1) / PIXELS_PER_TASK;
    size_t tasks = job.y.dims[0] * job.tasks_per_image;
    oa_threads threads = threads_of(context);
    if (product(&job.y, 0, 4) >= FEWEST_FOR_THREADS) threads.run(&threads, concat_task, &job, tasks);
    else for (size_t number = 0; number < tasks; number++) concat_task(&job, number);
    return NULL;
}

static void *concat_create(const void *op, const void *api, const void *info, concat_node **created) {
    char channels[MOST_JOINED * sizeof(int64_t) + 1] = {0};
    size_t size = sizeof channels;
    int64_t block;
    TRY(ort.KernelInfoGetAttribute_string(info, "channels", channels, &size));
    TRY(ort.KernelInfoGetAttribute_int64(info, "block", &block));
    if (block < GROUP || block % GROUP || block > GROUP * MOST_GROUPS) return refuse("there is no such block size");
    if (!(*created = malloc(sizeof **created))) return out_of_memory();
    (*created)->block = block;
    memcpy((*created)->channels, channels, sizeof (*created)->channels);
    return NULL;
}

static const char *concat_name(const void *op) { return "BlockedConcat"; }
static int float32_type(const void *op, size_t at) { return 1; }

static void *add_concat(uint32_t version, void *domain) {
    static oa_custom_op concat;
    concat = (oa_custom_op){
        USUAL_FIELDS(version), .GetName = concat_name, .CreateKernelV2 = concat_create, .KernelComputeV2 = concat_compute,
        .GetInputTypeCount = one, .GetInputCharacteristic = variadic, .GetInputType = float32_type,
        .GetOutputTypeCount = one, .GetOutputType = float32_type,
    };
    concat.GetVariadicInputHomogeneity = one;
    return ort.CustomOpDomain_Add(domain, &concat);
}
