/* What every generated kernel includes. PL_LANES, the floats in a vector, is defined first. */
#ifndef PLANISH_KERNEL_H
#define PLANISH_KERNEL_H

#include "planish_scalar.h"
#if PL_LANES > 1
#include "planish_maths.h"
#endif

#if defined(__GNUC__)
#define PL_PRAGMA(text) _Pragma(#text)
#define PL_UNROLL(times) PL_PRAGMA(GCC unroll times)
#else
#define PL_UNROLL(times)
#endif

/* Addresses are added as integers, since a prefetch may point outside its array. */
#if defined(__GNUC__)
#define pl_prefetch_near(base, bytes) __builtin_prefetch((const void *)((uintptr_t)(base) + (bytes)), 0, 3)
#define pl_prefetch_far(base, bytes) __builtin_prefetch((const void *)((uintptr_t)(base) + (bytes)), 0, 2)
#else
#define pl_prefetch_near(base, bytes) ((void)0)
#define pl_prefetch_far(base, bytes) ((void)0)
#endif

/* Otherwise GCC keeps an epilogue's constants in registers through a tile's loop, and spills the sums. */
static inline void pl_free_registers(void)
{
#if PL_LANES > 1 && defined(__x86_64__) && !defined(__clang__)
    __asm__ volatile("" ::: "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                     "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
#endif
}

static inline int pl_is_new(pl_call *call, int32_t worker, int64_t key)
{
    if (worker >= PL_REMEMBERING_WORKERS) return 1;
    if (call->held[worker].key == key) return 0;
    call->held[worker].key = key;
    return 1;
}

/* Ends the run once the current dispatch is over. The first task to fail is the one reported. */
static inline void pl_bad_index(pl_call *call, int64_t index, int64_t length)
{
#if defined(__GCC_HAVE_SYNC_COMPARE_AND_SWAP_4)
    if (!__sync_bool_compare_and_swap(&call->error->code, PLANISH_OK, PLANISH_BAD_INDEX)) return;
#else
    call->error->code = PLANISH_BAD_INDEX;
#endif
    call->error->value = index;
    call->error->limit = length;
}

#endif
