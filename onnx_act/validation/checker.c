/* Calls a bundle's functions on the cases that come in on stdin, and sends what they wrote to stdout.
 * It judges nothing: the NumPy reference does that, on the machine that started it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "onnx_act.h"

typedef struct {
    uint32_t function, outer, channels, inner, offset, in_place, backward, item_size, slope_size, reduces;
    double params[8];
} request;

enum { GUARD = 256, GUARD_BYTE = 0xA5 };
typedef struct { unsigned char *block, *data; size_t size; } buffer;

static buffer allocate(size_t size, size_t shift, int read) {
    buffer made = {malloc(size + shift + 3 * GUARD), NULL, size};
    if (!made.block) exit(4);
    memset(made.block, GUARD_BYTE, size + shift + 3 * GUARD);
    made.data = made.block + GUARD + -(uintptr_t)made.block % 64 + shift;
    if (read && fread(made.data, 1, size, stdin) != size) exit(5);
    return made;
}

static int intact(buffer checked) {
    for (size_t at = 0; at < GUARD; at++)
        if (*(checked.data - 1 - at) != GUARD_BYTE || checked.data[checked.size + at] != GUARD_BYTE) return 0;
    return 1;
}

static void call(const request *r, void *x, void *dy, void *slope, void *y, void *dslope) {
    size_t outer = r->outer, channels = r->channels, inner = r->inner, n = outer * channels * inner;
    void *dx = y;
    (void)n, (void)dx;
    switch (r->function) {
#include "calls.h"
    }
}

int main(void) {
#ifdef _WIN32
    _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
    printf("onnx-act checker %d\n", onnx_act_cpu_supported() != 0);
    fflush(stdout);
    for (request r; fread(&r, sizeof r, 1, stdin);) {
        size_t size = (size_t)r.outer * r.channels * r.inner * r.item_size, shift = r.offset * r.item_size;
        buffer dy = allocate(r.backward * size, shift, 1), x = allocate(size, shift, 1);
        buffer slope = allocate(r.channels * r.slope_size, 0, 1), dslope = allocate(r.reduces * slope.size, 0, 0);
        buffer fresh = allocate(size, r.offset % 3 * r.item_size, 0), out = r.in_place ? r.backward ? dy : x : fresh;
        call(&r, x.data, dy.data, slope.data, out.data, dslope.data);
        putchar(intact(out) && intact(dslope));
        fwrite(out.data, 1, out.size, stdout);
        fwrite(dslope.data, 1, dslope.size, stdout);
        free(dy.block), free(x.block), free(slope.block), free(dslope.block), free(fresh.block);
    }
    return 0;
}
