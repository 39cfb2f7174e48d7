/* Runs a plan's kernels with every buffer an allocation of its own exact size, so that sanitizers can see a
 * step outside any of them. sanitizer.py follows the plan, and writes 64-bit words to standard input: the number
 * of buffers, and then orders.
 *
 *   SIZE      a buffer, its bytes, how many of them follow, and those. It keeps what fits of its contents.
 *   DISPATCH  its number, its kernel and its tasks, and then three lists, each after its length:
 *             bindings (a buffer and an offset in bytes), scalars, and the bytes of scratch arrays
 *   READ      a buffer, whose first word goes to standard output
 *   STOP
 *
 * The file that the argument names says where each allocation lies and which dispatch is running. */
#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "planish_scalar.h"

enum { SIZE, DISPATCH, READ, STOP };

typedef struct buffer {
    char *data;
    int64_t bytes;
} buffer;

extern const planish_task planish_kernels[];
static FILE *progress;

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
    fprintf(progress, "%s %" PRId64 " %" PRIuPTR " %" PRId64 "\n", kind, number, (uintptr_t)block, bytes);
    return block;
}

static void resize(buffer *buffers) {
    const int64_t number = word(), bytes = word();
    const buffer old = buffers[number], new = {announced("buffer", number, bytes), bytes};
    if (old.data) memcpy(new.data, old.data, (size_t)pl_minimum(old.bytes, bytes));
    free(old.data);
    buffers[number] = new;
    take(new.data, word());
}

/* Returns whether the run may go on. */
static int dispatch(const buffer *buffers) {
    fprintf(progress, "dispatch %" PRId64 "\n", word());
    const planish_task run = planish_kernels[word()];
    const int64_t tasks = word(), bound = word();
    const void **bindings = allocate(bound * (int64_t)sizeof *bindings);
    for (int64_t n = 0; n < bound; n++) {
        const char *data = buffers[word()].data;
        bindings[n] = data + word();
    }
    const int64_t scalar_bytes = word() * (int64_t)sizeof(int64_t);
    int64_t *scalars = allocate(scalar_bytes);
    take(scalars, scalar_bytes);
    const int64_t arrays = word();
    void **scratch = allocate(arrays * (int64_t)sizeof *scratch);
    for (int64_t n = 0; n < arrays; n++) scratch[n] = announced("scratch", n, word());
    fflush(progress);

    planish_error error = {0};
    pl_call call = {.bindings = bindings, .scalars = scalars, .scratch = (char *)scratch, .error = &error};
    for (int64_t task = 0; task < tasks; task++) run(&call, task, 0);

    for (int64_t n = 0; n < arrays; n++) free(scratch[n]);
    free(scratch), free(scalars), free(bindings);
    return error.code == PLANISH_OK;
}

int main(int count, char **arguments) {
    if (count != 2 || !(progress = fopen(arguments[1], "w"))) give_up("cannot write the progress file");
    buffer *buffers = calloc((size_t)word() + 1, sizeof *buffers);
    for (int64_t order; (order = word()) != STOP;) {
        if (order == SIZE) resize(buffers);
        if (order == DISPATCH && !dispatch(buffers)) break;
        if (order == READ) fwrite(buffers[word()].data, sizeof(int64_t), 1, stdout), fflush(stdout);
    }
    return 0;
}
