/* What any custom-op library needs. Define OA_DOMAIN before including this, and make_domain after. */
#include <stdlib.h>

#include "abi.h"
#include "kernel.h"

#define DECLARE(slot, name, parameters) void *(*name) parameters;
static struct { OA_EACH_FUNCTION(DECLARE) } ort;
#define TRY(call) do { void *status_ = (call); if (status_) return status_; } while (0)

enum { MAX_RANK = 32, VARIADIC = 2 };
typedef struct { void *data; size_t rank, size; int64_t dims[MAX_RANK]; int type; } tensor;

static const char *on_cpu(const void *op) { return NULL; }
static size_t zero(const void *op) { return 0; } /* also: required, and in default memory */
static size_t one(const void *op) { return 1; }
static inline int variadic(const void *op) { return VARIADIC; }
static int every_version(const void *op) { return INT32_MAX; }
#define USUAL_FIELDS(api)                                                                                           \
    .version = api, .GetExecutionProviderType = on_cpu, .GetOutputCharacteristic = zero, .GetInputMemoryType = zero, \
    .GetVariadicInputMinArity = one, .GetVariadicInputHomogeneity = zero, .GetVariadicOutputMinArity = one,         \
    .GetVariadicOutputHomogeneity = one, .KernelDestroy = free, .GetStartVersion = one, .GetEndVersion = every_version

static void *read_input(const void *context, size_t index, tensor *input) {
    const void *value;
    void *info;
    TRY(ort.KernelContext_GetInput(context, index, &value));
    TRY(ort.GetTensorMutableData(value, &input->data));
    TRY(ort.GetTensorTypeAndShape(value, &info));
    ort.GetTensorElementType(info, &input->type);
    ort.GetDimensionsCount(info, &input->rank);
    ort.GetDimensions(info, input->dims, oa_min(input->rank, MAX_RANK));
    ort.ReleaseTensorTypeAndShapeInfo(info);
    if (input->rank > MAX_RANK) return ort.CreateStatus(OA_INVALID_ARGUMENT, "more than 32 dimensions");
    input->size = 1;
    for (size_t axis = 0; axis < input->rank; axis++) input->size *= input->dims[axis];
    return NULL;
}

static void *make_output(void *context, size_t index, const tensor *like, void **data) {
    void *value;
    TRY(ort.KernelContext_GetOutput(context, index, like->dims, like->rank, &value));
    return ort.GetTensorMutableData(value, data);
}

static void *make_domain(uint32_t version, void **domain);

static void *set_up(const oa_api_base *base, void **shared_domain) {
    uint32_t version = atoi(base->GetVersionString() + 2) >= OA_API_IN_PLACE ? OA_API_IN_PLACE : OA_API_OLDEST;
    void *const *table = base->GetApi(version), *domain;
    if (!table) return ((void *(*)(int, const char *))base->GetApi(1)[0])(OA_FAIL, "onnx-act needs ONNX Runtime 1.17");
#define LOAD(slot, name, parameters) ort.name = table[slot];
    OA_EACH_FUNCTION(LOAD)
    TRY(make_domain(version, &domain));
    *shared_domain = domain;
    return NULL;
}

OA_PUBLIC void *RegisterCustomOps(void *options, const oa_api_base *base) {
    static char lock;
    static void *domain; /* one for all sessions, so it must outlive them */
    while (__atomic_test_and_set(&lock, __ATOMIC_ACQUIRE)) {}
    void *status = domain ? NULL : set_up(base, &domain);
    __atomic_clear(&lock, __ATOMIC_RELEASE);
    TRY(status);
    /* The same domain twice would fail every session that is made from these options. */
    int registered;
    TRY(ort.HasSessionConfigEntry(options, OA_DOMAIN ".registered", &registered));
    if (registered) return NULL;
    TRY(ort.AddCustomOpDomain(options, domain));
    return ort.AddSessionConfigEntry(options, OA_DOMAIN ".registered", "1");
}
