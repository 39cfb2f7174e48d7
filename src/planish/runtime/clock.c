/* The clock of a planish_trace. It is the one that Python's clock_gettime_ns(CLOCK_MONOTONIC) reads. */
#define _POSIX_C_SOURCE 200809L
#include <stdint.h>
#include <time.h>

__attribute__((visibility("default"))) int64_t planish_clock(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}
