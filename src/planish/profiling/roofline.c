/* Two loops whose speeds are a machine's limits: one only multiplies and adds, and one only reads.
 * LANES and CHAINS are defined first. Both are a planish_task. */
#include <stdint.h>

#define PUBLIC __attribute__((visibility("default")))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

typedef struct job {
    int64_t repeats;
    const char *memory;
    int64_t bytes_per_task; /* a multiple of eight vectors */
} job;

/* Executes 2 * LANES * CHAINS operations a repeat, in enough independent chains to hide their latency. */
PUBLIC void planish_multiply_add(void *closure, int64_t task, int32_t worker) {
    const job *work = closure;
    volatile float unknown = 0.5f;
    const floats half = (floats){0} + unknown;
    floats chains[CHAINS];
    (void)task, (void)worker;
#pragma GCC unroll 32
    for (int chain = 0; chain < CHAINS; chain++) chains[chain] = half + (float)(chain + 1);
    for (int64_t repeat = 0; repeat < work->repeats; repeat++) {
#pragma GCC unroll 32
        for (int chain = 0; chain < CHAINS; chain++) chains[chain] = chains[chain] * half + half;
    }
#pragma GCC unroll 32
    for (int chain = 0; chain < CHAINS; chain++) {
        volatile floats kept = chains[chain];
        (void)kept;
    }
}

/* Reads the task's own memory, as four streams: one alone does not keep the memory busy. */
PUBLIC void planish_read(void *closure, int64_t task, int32_t worker) {
    const job *work = closure;
    const volatile words *first = (const volatile words *)(work->memory + task * work->bytes_per_task);
    const int64_t quarter = work->bytes_per_task / (int64_t)sizeof(words) / 4;
    words a = {0}, b = {0}, c = {0}, d = {0};
    (void)worker;
    for (int64_t repeat = 0; repeat < work->repeats; repeat++)
        for (const volatile words *at = first; at < first + quarter; at += 2) {
            a ^= at[0] ^ at[1];
            b ^= at[quarter] ^ at[quarter + 1];
            c ^= at[2 * quarter] ^ at[2 * quarter + 1];
            d ^= at[3 * quarter] ^ at[3 * quarter + 1];
        }
    volatile words kept = a ^ b ^ c ^ d;
    (void)kept;
}
