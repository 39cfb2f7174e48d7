/* Runs a plan's kernels with every buffer an allocation of its own exact size, so that sanitizers can see a
 * step outside any of them. sanitizer.py writes the job, of 64-bit words, to standard input:
 *
 *   the number of buffers; for each, its bytes, how many of them follow, and those
 *   the number of dispatches; for each, its kernel and its tasks, and then three lists, each after its length:
 *       bindings (a buffer and an offset in bytes), scalars, and the bytes of scratch arrays
 *
 * Standard output says where each allocation lies and which dispatch is running. */
#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "planish_scalar.h"

extern const planish_task planish_kernels[];

static void give_up(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(2);
}

static void take(void *place, int64_t bytes) {
    if (bytes && fread(place, (size_t)bytes, 1, stdin) != 1) give_up("the job is cut short");
}

static int64_t word(void) {
    int64_t value;
    take(&value, sizeof value);
    return value;
}

static void *allocate(int64_t bytes) {
    void *block;
    if (posix_memalign(&block, 64, (size_t)bytes)) give_up("out of memory");
    return memset(block, 0xff, (size_t)bytes);
}

static void *announced(const char *kind, int64_t number, int64_t bytes) {
    void *block = allocate(bytes);
    printf("%s %" PRId64 " %" PRIuPTR " %" PRId64 "\n", kind, number, (uintptr_t)block, bytes);
    return block;
}

/* Returns whether the run may go on. */
static int dispatch(int64_t number, char *const *buffers) {
    const planish_task run = planish_kernels[word()];
    const int64_t tasks = word(), bound = word();
    const void **bindings = allocate(bound * (int64_t)sizeof *bindings);
    for (int64_t n = 0; n < bound; n++) {
        const char *buffer = buffers[word()];
        bindings[n] = buffer + word();
    }
    const int64_t scalar_bytes = word() * (int64_t)sizeof(int64_t);
    int64_t *scalars = allocate(scalar_bytes);
    take(scalars, scalar_bytes);
    printf("dispatch %" PRId64 "\n", number);
    const int64_t arrays = word();
    void **scratch = allocate(arrays * (int64_t)sizeof *scratch);
    for (int64_t n = 0; n < arrays; n++) scratch[n] = announced("scratch", n, word());
    fflush(stdout);

    planish_error error = {0};
    pl_call call = {.bindings = bindings, .scalars = scalars, .scratch = (char *)scratch, .error = &error};
    for (int64_t task = 0; task < tasks; task++) run(&call, task, 0);

    for (int64_t n = 0; n < arrays; n++) free(scratch[n]);
    free(scratch), free(scalars), free(bindings);
    return error.code == PLANISH_OK;
}

int main(void) {
    const int64_t count = word();
    char **buffers = allocate(count * (int64_t)sizeof *buffers);
    for (int64_t n = 0; n < count; n++) {
        buffers[n] = announced("buffer", n, word());
        take(buffers[n], word());
    }
    const int64_t dispatches = word();
    for (int64_t n = 0; n < dispatches && dispatch(n, buffers); n++) continue;
    return 0;
}
