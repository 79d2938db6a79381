// Runs the generated CUDA source on the CPU, block by block. Threads that share memory are coroutines.
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define alignas(bytes)

static struct { unsigned x; } blockIdx, threadIdx;
template <class T> static T min(T a, T b) { return a < b ? a : b; }
template <class T> static T max(T a, T b) { return a > b ? a : b; }
static float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
static float fabsf(float x) { return __builtin_fabsf(x); }
static float rint(float x) { return __builtin_rintf(x); }
static double rint(double x) { return __builtin_rint(x); }
static float sqrt(float x) { return __builtin_sqrtf(x); }
static double sqrt(double x) { return __builtin_sqrt(x); }

// A GPU faults on a misaligned vector, and so does the alignment check that this is compiled with.
struct __attribute__((aligned(16))) uint4 { unsigned x, y, z, w; };
struct __attribute__((aligned(16))) ulonglong2 { uint64_t x, y; };
static void onnx_act_store(void *to, unsigned x, unsigned y, unsigned z, unsigned w) {
    ((uint4 *)to)->x = x, *(uint4 *)to = {x, y, z, w};
}
static void onnx_act_store(void *to, uint64_t x, uint64_t y) { ((ulonglong2 *)to)->x = x, *(ulonglong2 *)to = {x, y}; }

static float onnx_act_from_f16(uint16_t h) { return __builtin_bit_cast(_Float16, h); }
static uint16_t onnx_act_to_f16(float f) { return __builtin_bit_cast(uint16_t, (_Float16)f); }

// A GPU's quick instructions may be 2 ULP off, and flush subnormals. These do both.
static float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }
static float roughly(float x) { return x == 1 ? x : x * (1 - 0x1p-23f); }
static float onnx_act_quick_exp2(float x) { return flushed(roughly(__builtin_exp2f(x))); }
static float onnx_act_quick_reciprocal(float x) { return flushed(roughly(1 / flushed(x))); }
static float onnx_act_quick_divide(float a, float b) { return roughly(a / b); }

enum { MAX_THREADS = 1024, STACK = 1 << 15 };
static jmp_buf scheduler, waiting[MAX_THREADS];
static void __syncthreads() {
    if (!_setjmp(waiting[threadIdx.x])) _longjmp(scheduler, 1);
}

#include "onnx_act.cu"

template <class... Types> static void call(void (*kernel)(Types...), void **arguments) {
    struct Call { Call(void (*kernel)(Types...), Types... values) { kernel(values...); } };
    Call{kernel, *(Types *)*arguments++...};  // braces evaluate from left to right
}

struct Kernel { const char *name; void (*run)(void **); bool synchronises; };
#define KERNEL(name, synchronises) {#name, [](void **arguments) { call(name, arguments); }, synchronises},
static Kernel kernels[] = {
#include "kernel_list.h"
};

static Kernel *current;
static void **current_arguments;
static unsigned finished;

// Each coroutine is made once, and then runs one thread of every block.
static void coroutine() {
    for (;; finished++) {
        __syncthreads();
        current->run(current_arguments);
    }
}

static void start_coroutines(unsigned threads) {
    static unsigned started;
    for (threadIdx.x = started; started < threads; threadIdx.x = ++started) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {malloc(STACK), 0, STACK};
        makecontext(&context, coroutine, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

extern "C" void *emulator_find(const char *name) {
    for (Kernel &kernel : kernels)
        if (!strcmp(kernel.name, name)) return &kernel;
    return nullptr;
}

extern "C" void emulator_launch(Kernel *kernel, unsigned blocks, unsigned threads, void **arguments) {
    current = kernel, current_arguments = arguments;
    if (kernel->synchronises) start_coroutines(threads);
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (finished = 0; finished < threads;)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
                if (!kernel->synchronises) kernel->run(arguments), finished++;
                else if (!_setjmp(scheduler)) _longjmp(waiting[threadIdx.x], 1);
            }
}
