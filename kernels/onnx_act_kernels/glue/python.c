/* A Python built-in that runs one job, several times cheaper than a ctypes call.
 * It uses only stable ABIs, through pointers that Python hands over, so it needs no Python headers or library. */
#include <string.h>

#include "pool.h"

typedef struct { const char *name; void *function; int flags; const char *doc; } py_method;
typedef struct { char *data; int rank; intptr_t *dims, *strides; void *base, *dtype; int flags; } numpy_fields;

/* As host.py lists them. */
static struct python {
    void *(*new_function)(py_method *, void *self, void *module);
    void *(*as_pointer)(void *);
    double (*as_double)(void *);
    ptrdiff_t (*tuple_size)(void *);
    void *(*tuple_item)(void *, ptrdiff_t);
    void *(*error_occurred)(void);
    void (*set_error)(void *type, const char *message);
    void *(*no_memory)(void);
    void *(*release_lock)(void);
    void (*take_lock)(void *);
    void *(*as_bool)(long);
    void *type_error, *none;
    void *array_type;   /* NULL if NumPy's arrays are not laid out as numpy_fields says */
    void *integer_type;
    size_t header_size; /* of every object; its type comes last */
} py;

enum { INPUTS, OUTPUTS, SCALARS, SIZES, THREADS, OPENMP, ARGUMENT_COUNT };
enum { PY_FASTCALL = 0x80, CONTIGUOUS_AND_ALIGNED = 0x101, WRITABLE = 0x400 };
enum { KEEP_LOCK_BELOW = 16384, POOL_GRAIN = 1 << 18, OPENMP_GRAIN = 1 << 17 };

static void *fields_of(void *object) { return (char *)object + py.header_size; }
static void *type_of(void *object) { return ((void **)fields_of(object))[-1]; }

/* NULL unless it is a plain NumPy array with those flags. */
static numpy_fields *as_array(void *object, int flags) {
    numpy_fields *array = fields_of(object);
    return type_of(object) == py.array_type && (array->flags & flags) == flags ? array : NULL;
}

static int overlap(const char *a, size_t a_size, const char *b, size_t b_size) {
    return a < b + b_size && b < a + a_size;
}

static int are_twins(const numpy_fields *a, const numpy_fields *b) {
    return a->dtype == b->dtype && a->rank == b->rank && !memcmp(a->dims, b->dims, a->rank * sizeof *a->dims);
}

static size_t size_of(const numpy_fields *array) {
    size_t size = 1;
    for (int axis = 0; axis < array->rank; axis++) size *= array->dims[axis];
    return size;
}

/* Takes the data of `count` arrays, of which the first `twins` must have the type and shape of `model`. */
static int find_data(void *tuple, size_t count, size_t twins, const numpy_fields *model, int flags, char **data) {
    for (size_t at = 0; at < count; at++) {
        numpy_fields *array = as_array(py.tuple_item(tuple, at), flags);
        if (!array || (at < twins && !are_twins(array, model))) return 0;
        data[at] = array->data;
    }
    return 1;
}

/* Whether the first output is apart from each input, or is an element input itself. The others are new arrays. */
static int can_write(const oa_job *job) {
    const oa_kernel *kernel = job->kernel;
    size_t bytes = job->size[OA_OUTER] * job->stride[OA_OUTER] * kernel->item_size;
    size_t broadcast_bytes = job->size[OA_CHANNELS] * kernel->broadcast_size;
    for (size_t at = 0; at < kernel->counts.elements; at++)
        if (job->inputs[at] != job->outputs[0] && overlap(job->inputs[at], bytes, job->outputs[0], bytes)) return 0;
    for (size_t at = 0; at < kernel->counts.broadcasts; at++)
        if (overlap(job->inputs[kernel->counts.elements + at], broadcast_bytes, job->outputs[0], bytes)) return 0;
    return 1;
}

static size_t number_at(void *tuple, size_t at) { return (size_t)py.as_pointer(py.tuple_item(tuple, at)); }

/* Fills in the job's arrays and sizes. Returns 0 if the arrays cannot go to the kernel as they are. */
static int describe(oa_job *job, void **arguments) {
    const oa_counts counts = job->kernel->counts;
    size_t inputs = counts.elements + counts.broadcasts, outputs = counts.element_outputs + counts.sums;
    void *first = py.tuple_item(arguments[INPUTS], 0), *sizes = arguments[SIZES];
    int by_address = type_of(first) == py.integer_type;
    numpy_fields *model = by_address ? NULL : as_array(first, CONTIGUOUS_AND_ALIGNED);
    if (by_address) {
        for (size_t at = 0; at < inputs; at++) job->inputs[at] = (char *)number_at(arguments[INPUTS], at);
        for (size_t at = 0; at < outputs; at++) job->outputs[at] = (char *)number_at(arguments[OUTPUTS], at);
    } else {
        int flags = CONTIGUOUS_AND_ALIGNED;
        if (!model || !find_data(arguments[INPUTS], inputs, counts.elements, model, flags, (char **)job->inputs) ||
            !find_data(arguments[OUTPUTS], outputs, counts.element_outputs, model, flags | WRITABLE, job->outputs))
            return 0;
    }
    if (sizes != py.none) oa_set_sizes(job, number_at(sizes, 0), number_at(sizes, 1), number_at(sizes, 2));
    else if (model) oa_set_sizes(job, 1, 1, size_of(model));
    else return 0;
    return by_address || can_write(job);
}

static int fits(const oa_counts *counts, void **arguments, ptrdiff_t count) {
    return count == ARGUMENT_COUNT &&
           (size_t)py.tuple_size(arguments[INPUTS]) == counts->elements + counts->broadcasts &&
           (size_t)py.tuple_size(arguments[OUTPUTS]) == counts->element_outputs + counts->sums &&
           (size_t)py.tuple_size(arguments[SCALARS]) == counts->scalars &&
           (arguments[SIZES] == py.none || py.tuple_size(arguments[SIZES]) == 3);
}

/* `Launcher` in host.py describes the arguments. */
static void *run(void *self, void **arguments, ptrdiff_t count) {
    oa_job job;
    double scalars[OA_MAX_SCALARS];
    job.kernel = py.as_pointer(self), job.scalars = scalars;
    if (!fits(&job.kernel->counts, arguments, count)) {
        py.set_error(py.type_error, "the arguments do not fit the kernel's signature");
        return NULL;
    }
    for (size_t at = 0; at < job.kernel->counts.scalars; at++) {
        scalars[at] = py.as_double(py.tuple_item(arguments[SCALARS], at));
        if (scalars[at] == -1 && py.error_occurred()) return NULL;
    }
    if (!describe(&job, arguments)) return py.as_bool(0);

    oa_threads threads = {oa_run_on_pool, NULL, (size_t)py.as_pointer(arguments[THREADS]), POOL_GRAIN};
    void *openmp = py.as_pointer(arguments[OPENMP]);
    if (py.error_occurred()) return NULL;
    if (openmp) threads = (oa_threads){oa_run_on_openmp, openmp, threads.count, OPENMP_GRAIN};
    void *state = job.size[OA_OUTER] * job.stride[OA_OUTER] < KEEP_LOCK_BELOW ? NULL : py.release_lock();
    int failed = oa_run(&job, &threads);
    if (state) py.take_lock(state);
    return failed ? py.no_memory() : py.as_bool(1);
}

OA_PUBLIC void onnx_act_attach(const struct python *symbols) { py = *symbols; }

/* `address` is a Python integer that points at an oa_kernel. */
OA_PUBLIC void *onnx_act_bind(void *address) {
    static py_method method = {"run", (void *)run, PY_FASTCALL, NULL};
    return py.new_function(&method, address, NULL);
}
