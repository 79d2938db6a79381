/* Stands in for libcuda.so.1, over the emulator, so that the real bindings and our calls to them can be run. */
#include <stdlib.h>
#include <string.h>

void *emulator_find(const char *name);
void emulator_launch(void *kernel, unsigned blocks, unsigned threads, void **arguments);

enum { OK, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500 };
enum { MAJOR = 75, STREAM = 77 };
static int primary, depth;

int cuInit(unsigned flags) { return OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &primary, OK; }
int cuDeviceGetName(char *name, int size, int device) { return strcpy(name, "Emulated"), OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = attribute == MAJOR ? 9 : 0, OK; }
int cuCtxPushCurrent(void *context) { return depth++, context == &primary ? OK : INVALID_CONTEXT; }
int cuCtxPopCurrent(void **context) { return depth--, *context = &primary, OK; }
int cuCtxGetCurrent(void **context) { return *context = depth ? &primary : NULL, OK; }
int cuDriverGetVersion(int *version) { return *version = 12060, OK; }
int cuModuleLoadData(void **module, const char *image) { return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : OK; }
int cuModuleGetFunction(void **found, void *module, const char *name) { return (*found = emulator_find(name)) ? OK : NOT_FOUND; }

typedef struct { unsigned grid[3], block[3], shared; void *stream, *attributes; unsigned attribute_count; } configuration;

int cuLaunchKernelEx(const configuration *given, void *kernel, void **arguments, void **extra) {
    if (depth != 1) return INVALID_CONTEXT;
    int is_linear = given->grid[1] * given->grid[2] * given->block[1] * given->block[2] == 1;
    if (given->stream != (void *)STREAM || !is_linear || given->shared || given->attribute_count || extra) return INVALID_HANDLE;
    emulator_launch(kernel, given->grid[0], given->block[0], arguments);
    return OK;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    if (status) *status = OK;
#define OFFER(offered) if (!strcmp(name, #offered)) return *function = offered, OK;
    OFFER(cuInit) OFFER(cuDeviceGet) OFFER(cuDevicePrimaryCtxRetain) OFFER(cuDeviceGetName) OFFER(cuDeviceGetAttribute)
    OFFER(cuCtxPushCurrent) OFFER(cuCtxPopCurrent) OFFER(cuCtxGetCurrent) OFFER(cuDriverGetVersion)
    OFFER(cuModuleLoadData) OFFER(cuModuleGetFunction) OFFER(cuLaunchKernelEx)
    return *function = strcmp(name, "cuGetProcAddress") ? NULL : cuGetProcAddress_v2, OK;
}
