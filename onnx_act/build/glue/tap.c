/* An operator that shows its inputs to the validator as the model runs, so that no tensor has to be kept. */
#define OA_DOMAIN "onnx_act.tap"
#include "registration.h"

static void (*listener)(int64_t tap, size_t count, const tensor *inputs);
enum { MAX_INPUTS = 2 * OA_MAX_TENSORS };

OA_PUBLIC void onnx_act_listen(void *function) { listener = function; }

static const char *get_name(const void *op) { return "Tap"; }

static void *create(const void *op, const void *api, const void *info, int64_t **tap) {
    if (!(*tap = malloc(sizeof **tap))) return ort.CreateStatus(OA_FAIL, "out of memory");
    return ort.KernelInfoGetAttribute_int64(info, "tap", *tap);
}

static void *compute(const int64_t *tap, void *context) {
    tensor inputs[MAX_INPUTS], nothing = {.rank = 1};
    size_t count;
    TRY(ort.KernelContext_GetInputCount(context, &count));
    count = oa_min(count, MAX_INPUTS);
    for (size_t at = 0; at < count; at++) TRY(read_input(context, at, &inputs[at]));
    if (listener) listener(*tap, count, inputs);
    return make_output(context, 0, &nothing, &nothing.data);
}

static void *make_domain(uint32_t version, void **domain) {
    static oa_custom_op op;
    op = (oa_custom_op){
        USUAL_FIELDS(version), .GetName = get_name, .CreateKernelV2 = create, .KernelComputeV2 = compute,
        .GetInputTypeCount = one, .GetInputCharacteristic = variadic, .GetInputType = zero /* any */,
        .GetOutputTypeCount = one, .GetOutputType = one /* float */,
    };
    TRY(ort.CreateCustomOpDomain(OA_DOMAIN, domain));
    return ort.CustomOpDomain_Add(*domain, &op);
}
