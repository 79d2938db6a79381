/* A Python built-in that runs one job, several times cheaper than a ctypes call.
 * It uses only stable ABIs, through pointers that Python hands over, so it needs no Python headers or library. */
#include <string.h>

#include "kernels.h"
#include "pool.h"

typedef struct { const char *name; void *function; int flags; const char *doc; } py_method;
typedef struct { char *data; int rank; intptr_t *dims, *strides; void *base, *dtype; int flags; } numpy_fields;

/* As host.py lists them. */
static struct python {
    void *(*new_function)(py_method *, void *self, void *module);
    void *(*as_pointer)(void *);
    double (*as_double)(void *);
    void *(*error_occurred)(void);
    void *(*no_memory)(void);
    void *(*release_lock)(void);
    void (*take_lock)(void *);
    void *(*as_bool)(long);
    void *none, *array_type;
    size_t header_size; /* of every object; its type comes last */
} py;

enum { X, DY, SLOPE, OUT, DSLOPE, ARRAYS, OUTER = ARRAYS, CHANNELS, INNER, THREADS, OPENMP, PARAMS };
enum { PY_FASTCALL = 0x80, CONTIGUOUS_AND_ALIGNED = 0x101, WRITABLE = 0x400 };
enum { KEEP_LOCK_BELOW = 16384, POOL_GRAIN = 1 << 18, OPENMP_GRAIN = 1 << 17 };

static numpy_fields *as_array(void *object) {
    void **fields = (void **)((char *)object + py.header_size);
    return fields[-1] == py.array_type ? (numpy_fields *)fields : NULL;
}

static int overlap(const char *a, size_t a_size, const char *b, size_t b_size) {
    return a < b + b_size && b < a + a_size;
}

static int are_twins(const numpy_fields *a, const numpy_fields *b) {
    return a->dtype == b->dtype && a->rank == b->rank && !memcmp(a->dims, b->dims, a->rank * sizeof *a->dims);
}

/* Whether the arrays can go to the kernel as they are. x's type, the slope's and the sizes are the caller's word. */
static int find_data(void **arguments, const oa_kernel *kernel, size_t n, size_t channels, char **at) {
    numpy_fields *x = as_array(arguments[X]);
    for (int role = 0; role < ARRAYS; role++) {
        if (arguments[role] == py.none) continue;
        numpy_fields *array = as_array(arguments[role]);
        int needed = CONTIGUOUS_AND_ALIGNED | (role == OUT ? WRITABLE : 0);
        if (!array || (array->flags & needed) != needed) return 0;
        if ((role == DY || role == OUT) && !are_twins(array, x)) return 0;
        at[role] = array->data;
    }
    size_t bytes = n * kernel->item_size;
    for (int role = X; role <= DY; role++)
        if (at[role] && at[role] != at[OUT] && overlap(at[role], bytes, at[OUT], bytes)) return 0;
    return !at[SLOPE] || !overlap(at[SLOPE], channels * kernel->slope_size, at[OUT], bytes);
}

/* run(x, dy, slope, out, dslope, outer, channels, inner, threads, GOMP_parallel or 0, *params) -> bool
 * The arrays, where not None, are all NumPy arrays or all addresses. False means that nothing was done. */
static void *run(void *self, void **arguments, ptrdiff_t count) {
    const oa_kernel *kernel = py.as_pointer(self);
    char *at[ARRAYS] = {0};
    size_t numbers[PARAMS];
    double params[OA_MAX_PARAMS];
    for (int n = OUTER; n < PARAMS; n++) numbers[n] = (size_t)py.as_pointer(arguments[n]);
    for (int n = PARAMS; n < count; n++)
        if ((params[n - PARAMS] = py.as_double(arguments[n])) == -1 && py.error_occurred()) return NULL;
    size_t size = numbers[OUTER] * numbers[CHANNELS] * numbers[INNER];
    if (as_array(arguments[X])) {
        if (!find_data(arguments, kernel, size, numbers[CHANNELS], at)) return py.as_bool(0);
    } else
        for (int n = 0; n < ARRAYS; n++) at[n] = arguments[n] == py.none ? NULL : py.as_pointer(arguments[n]);

    oa_job job = oa_make_job(kernel, at[X], at[DY], at[SLOPE], at[OUT], numbers[OUTER], numbers[CHANNELS],
                             numbers[INNER], params);
    oa_threads threads = {oa_run_on_pool, NULL, numbers[THREADS], POOL_GRAIN};
    if (numbers[OPENMP]) threads = (oa_threads){oa_run_on_openmp, (void *)numbers[OPENMP], threads.count, OPENMP_GRAIN};
    void *state = size < KEEP_LOCK_BELOW ? NULL : py.release_lock();
    int failed = oa_run(&job, at[DSLOPE], &threads);
    if (state) py.take_lock(state);
    return failed ? py.no_memory() : py.as_bool(1);
}

OA_PUBLIC void onnx_act_attach(const struct python *symbols) { py = *symbols; }

/* `address` is a Python integer that points at an oa_kernel. */
OA_PUBLIC void *onnx_act_bind(void *address) {
    static py_method method = {"run", (void *)run, PY_FASTCALL, NULL};
    return py.new_function(&method, address, NULL);
}

#define OA_EXPORT(name) OA_PUBLIC const oa_kernel *onnx_act_kernel_##name = &oa_##name;
OA_EACH_KERNEL(OA_EXPORT)
