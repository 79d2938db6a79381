/* Uses the bundle's launchers as a C program would, on a GPU or on the emulator. */
#include <stdio.h>

#include "onnx_act_cuda.h"

#define CHECK(condition) if (!(condition)) return printf("failed: %s\n", #condition), 1
enum { N = 1200 };

int main(int argc, char **argv) {
    CUdevice device;
    CUcontext context;
    CUmodule module;
    CUdeviceptr memory, partials;
    CHECK(!cuInit(0) && !cuDeviceGet(&device, 0) && !cuDevicePrimaryCtxRetain(&context, device));
    CHECK(!cuCtxSetCurrent(context) && !cuModuleLoad(&module, argv[argc - 1]));
    CHECK(!cuMemAllocManaged(&memory, (2 * N + 6) * sizeof(float), CU_MEM_ATTACH_GLOBAL));
    float *x = (float *)memory, *y = x + N, *slope = y + N, *dslope = slope + 3;
    for (int at = 0; at < N; at++) x[at] = -2;
    for (int at = 0; at < 3; at++) slope[at] = at + 1;

    CHECK(!onnx_act_cuda_leaky_relu_f32(module, x, y, N, 0.25f, NULL) && !cuCtxSynchronize());
    CHECK(y[0] == -0.5f && y[N - 1] == -0.5f);
    int8_t *codes = (int8_t *)y;
    codes[0] = -11, codes[1] = 9;
    CHECK(!onnx_act_cuda_leaky_relu_i8(module, codes, codes, 2, 1.0f, -3, 1.0f, 5, 0.25f, NULL) && !cuCtxSynchronize());
    CHECK(codes[0] == 3 && codes[1] == 17);
    for (int inner = 1; inner <= 100; inner *= 100) {
        size_t bytes = onnx_act_cuda_prelu_backward_f32_workspace(N / 3 / inner, 3, inner);
        CHECK(!cuMemAllocManaged(&partials, bytes ? bytes : 1, CU_MEM_ATTACH_GLOBAL));
        CHECK(!onnx_act_cuda_prelu_backward_f32(module, x, x, slope, y, dslope, N / 3 / inner, 3, inner,
                                                (void *)partials, NULL));
        CHECK(!cuCtxSynchronize());
        for (int at = 0; at < N; at++) CHECK(y[at] == -2 * slope[at / inner % 3]);
        for (int at = 0; at < 3; at++) CHECK(dslope[at] == 4 * N / 3);
    }
    return 0;
}
