/* The part of ONNX Runtime's C ABI that we use. No wheel ships its header; a test checks this against the real one. */
#ifndef OA_ORT_ABI_H
#define OA_ORT_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { OA_API_OLDEST = 17, OA_API_IN_PLACE = 18, OA_FAIL = 1, OA_INVALID_ARGUMENT = 2 };

/* Every function but the first returns a status, or nothing: slot in OrtApi, name, parameters. */
#define OA_EACH_FUNCTION(DO)                                                                         \
    DO(0, CreateStatus, (int code, const char *message))                                             \
    DO(26, CreateCustomOpDomain, (const char *name, void **domain))                                  \
    DO(27, CustomOpDomain_Add, (void *domain, const void *op))                                       \
    DO(28, AddCustomOpDomain, (void *options, void *domain))                                         \
    DO(51, GetTensorMutableData, (const void *value, void **data))                                   \
    DO(60, GetTensorElementType, (const void *info, int *type))                                      \
    DO(61, GetDimensionsCount, (const void *info, size_t *rank))                                     \
    DO(62, GetDimensions, (const void *info, int64_t *dims, size_t rank))                            \
    DO(63, GetSymbolicDimensions, (const void *info, const char **names, size_t rank))               \
    DO(65, GetTensorTypeAndShape, (const void *value, void **info))                                  \
    DO(85, KernelInfoGetAttribute_float, (const void *info, const char *name, float *value))         \
    DO(86, KernelInfoGetAttribute_int64, (const void *info, const char *name, int64_t *value))       \
    DO(87, KernelInfoGetAttribute_string, (const void *info, const char *name, char *, size_t *))    \
    DO(88, KernelContext_GetInputCount, (const void *context, size_t *count))                        \
    DO(90, KernelContext_GetInput, (const void *context, size_t index, const void **value))          \
    DO(91, KernelContext_GetOutput, (void *context, size_t index, const int64_t *, size_t, void **)) \
    DO(93, ReleaseStatus, (void *status))                                                            \
    DO(99, ReleaseTensorTypeAndShapeInfo, (void *info))                                              \
    DO(130, AddSessionConfigEntry, (void *options, const char *key, const char *value))              \
    DO(237, HasSessionConfigEntry, (const void *options, const char *key, int *has))                 \
    DO(268, ShapeInferContext_GetInputTypeShape, (const void *context, size_t index, void **info))   \
    DO(270, ShapeInferContext_SetOutputTypeShape, (const void *context, size_t index, const void *)) \
    DO(274, KernelContext_ParallelFor, (const void *context, void (*)(void *, size_t), size_t, size_t, void *))

typedef struct {
    void *const *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
} oa_api_base;

/* ONNX Runtime calls through these, so their own signatures are all that matters. */
typedef struct {
    uint32_t version;
    void *CreateKernel, *GetName, *GetExecutionProviderType, *GetInputType, *GetInputTypeCount, *GetOutputType,
        *GetOutputTypeCount, *KernelCompute, *KernelDestroy, *GetInputCharacteristic, *GetOutputCharacteristic,
        *GetInputMemoryType, *GetVariadicInputMinArity, *GetVariadicInputHomogeneity, *GetVariadicOutputMinArity,
        *GetVariadicOutputHomogeneity, *CreateKernelV2, *KernelComputeV2, *InferOutputShapeFn, *GetStartVersion,
        *GetEndVersion, *GetMayInplace, *ReleaseMayInplace, *GetAliasMap, *ReleaseAliasMap;
} oa_custom_op;

#endif
