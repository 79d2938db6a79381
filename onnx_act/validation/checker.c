/* Calls a bundle's functions on the cases that come in on stdin, and sends what they wrote to stdout.
 * It judges nothing: the NumPy reference does that, on the machine that started it. */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "onnx_act.h"

enum { MAX_ARRAYS = 16, MAX_SCALARS = 32 };

/* Only as many scalars are sent as the function takes. */
typedef struct {
    uint32_t function, outer, channels, inner, offset, in_place, item_size, broadcast_size;
    uint32_t elements, broadcasts, scalar_count, element_outputs, sums, padding;
    double scalars[MAX_SCALARS];
} request;

enum { GUARD = 256, GUARD_BYTE = 0xA5 };
enum { BLANK, READ };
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

static void call(const request *r, void **arrays) {
    size_t outer = r->outer, channels = r->channels, inner = r->inner, n = outer * channels * inner;
    (void)n;
    switch (r->function) {
#include "calls.h"
    }
}

static void serve(const request *r) {
    size_t size = (size_t)r->outer * r->channels * r->inner * r->item_size;
    size_t channel_bytes = r->channels * r->broadcast_size, count = 0;
    buffer buffers[MAX_ARRAYS];
    for (size_t at = 0; at < r->elements; at++) buffers[count++] = allocate(size, r->offset * r->item_size, READ);
    for (size_t at = 0; at < r->broadcasts; at++) buffers[count++] = allocate(channel_bytes, 0, READ);
    size_t first_output = count, output_shift = r->offset % 3 * r->item_size;
    for (size_t at = 0; at < r->element_outputs; at++) buffers[count++] = allocate(size, output_shift, BLANK);
    for (size_t at = 0; at < r->sums; at++) buffers[count++] = allocate(channel_bytes, 0, BLANK);
    if (r->in_place) buffers[first_output].data = buffers[0].data;

    void *arrays[MAX_ARRAYS];
    for (size_t at = 0; at < count; at++) arrays[at] = buffers[at].data;
    call(r, arrays);
    int are_intact = 1;
    for (size_t at = first_output; at < count; at++) are_intact &= intact(buffers[at]);
    putchar(are_intact);
    for (size_t at = first_output; at < count; at++) fwrite(buffers[at].data, 1, buffers[at].size, stdout);
    for (size_t at = 0; at < count; at++) free(buffers[at].block);
}

int main(void) {
#ifdef _WIN32
    _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
    printf("onnx-act checker %d\n", onnx_act_cpu_supported() != 0);
    fflush(stdout);
    for (request r; fread(&r, offsetof(request, scalars), 1, stdin);) {
        if (fread(r.scalars, sizeof *r.scalars, r.scalar_count, stdin) != r.scalar_count) exit(5);
        serve(&r);
    }
    return 0;
}
