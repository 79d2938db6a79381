/* A Python built-in that runs one job, several times cheaper than a ctypes call.
 * It uses only the stable ABI, through pointers that Python hands over, so it needs no Python headers or library. */
#include "kernels.h"
#include "pool.h"

typedef struct { void *data, *owner, *rest[10]; } py_buffer;
typedef struct { const char *name; void *function; int flags; const char *doc; } py_method;

/* In the order of host.PYTHON_SYMBOLS. */
static struct python {
    void *(*new_function)(py_method *, void *self, void *module);
    int (*has_buffer)(void *);
    int (*get_buffer)(void *, py_buffer *, int flags);
    void (*release_buffer)(py_buffer *);
    void *(*as_pointer)(void *);
    double (*as_double)(void *);
    void *(*error_occurred)(void);
    void *(*no_memory)(void);
    void *(*release_lock)(void);
    void (*take_lock)(void *);
    void (*add_reference)(void *);
    void *none;
} py;

enum { X, DY, SLOPE, OUT, EXTRA, ARRAYS, OUTER = ARRAYS, CHANNELS, INNER, THREADS, OPENMP, PARAMS };
enum { PY_FASTCALL = 0x80, KEEP_LOCK_BELOW = 16384, POOL_GRAIN = 1 << 18, OPENMP_GRAIN = 1 << 17 };

/* run(x, dy, slope, out, dslope or mask, outer, channels, inner, threads, GOMP_parallel or 0, *params)
 * Each array is None, an address or a contiguous buffer. The caller has checked the sizes. */
static void *run(void *self, void **arguments, ptrdiff_t count) {
    py_buffer buffers[ARRAYS];
    void *at[ARRAYS] = {0}, *result = NULL;
    size_t numbers[PARAMS];
    double params[OA_MAX_PARAMS];
    int held = 0;
    for (int n = OUTER; n < PARAMS; n++) numbers[n] = (size_t)py.as_pointer(arguments[n]);
    for (int n = PARAMS; n < count; n++)
        if ((params[n - PARAMS] = py.as_double(arguments[n])) == -1 && py.error_occurred()) return NULL;
    for (int n = 0; n < ARRAYS; n++) {
        if (arguments[n] == py.none) continue;
        if (!py.has_buffer(arguments[n])) at[n] = py.as_pointer(arguments[n]);
        else if (py.get_buffer(arguments[n], &buffers[held], n == OUT)) goto release;
        else at[n] = buffers[held++].data;
    }

    oa_job job = oa_make_job(py.as_pointer(self), at[X], at[DY], at[SLOPE], at[OUT], numbers[OUTER], numbers[CHANNELS],
                             numbers[INNER], params);
    if (!job.kernel->reduces) job.mask = at[EXTRA];
    oa_threads threads = {oa_run_on_pool, NULL, numbers[THREADS], POOL_GRAIN};
    if (numbers[OPENMP]) threads = (oa_threads){oa_run_on_openmp, (void *)numbers[OPENMP], threads.count, OPENMP_GRAIN};
    void *state = numbers[OUTER] * job.stride[OA_OUTER] < KEEP_LOCK_BELOW ? NULL : py.release_lock();
    int failed = oa_run(&job, at[EXTRA], &threads);
    if (state) py.take_lock(state);
    if (failed) py.no_memory();
    else py.add_reference(result = py.none);
release:
    while (held) py.release_buffer(&buffers[--held]);
    return result;
}

OA_PUBLIC void onnx_act_attach(const struct python *symbols) { py = *symbols; }

/* `address` is a Python integer that points at an oa_kernel. */
OA_PUBLIC void *onnx_act_bind(void *address) {
    static py_method method = {"run", (void *)run, PY_FASTCALL, NULL};
    return py.new_function(&method, address, NULL);
}

#define OA_EXPORT(name, ...) OA_PUBLIC const oa_kernel *onnx_act_kernel_##name = &oa_##name;
OA_EACH_KERNEL(OA_EXPORT)
