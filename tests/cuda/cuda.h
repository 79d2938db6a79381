/* The names from the driver's header that the launchers and launch.c use, for the emulator. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

typedef int CUresult, CUdevice;
typedef void *CUmodule, *CUfunction, *CUstream, *CUcontext;
typedef uintptr_t CUdeviceptr;
enum { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CU_MEM_ATTACH_GLOBAL };

void *emulator_find(const char *name);
void emulator_launch(void *kernel, unsigned blocks, unsigned threads, void **arguments);

#define cuInit(flags) 0
#define cuDeviceGet(device, ordinal) (*(device) = 0)
#define cuDevicePrimaryCtxRetain(context, device) (*(context) = NULL)
#define cuCtxSetCurrent(context) 0
#define cuCtxSynchronize() 0
#define cuModuleLoad(module, path) (*(module) = NULL)
#define cuMemAllocManaged(pointer, bytes, flags) !(*(pointer) = (CUdeviceptr)malloc(bytes))
#define cuModuleGetFunction(function, module, name) !(*(function) = emulator_find(name))
#define cuLaunchKernel(function, blocks, y, z, threads, ty, tz, shared, stream, arguments, extra) \
    (emulator_launch(function, blocks, threads, arguments), 0)
