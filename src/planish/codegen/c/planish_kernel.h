/* What every generated kernel includes. PL_LANES, the floats in a vector, is defined first. */
#ifndef PLANISH_KERNEL_H
#define PLANISH_KERNEL_H

#include "planish_scalar.h"
#if PL_LANES > 1
#include "planish_maths.h"
#endif

/* Addresses are added as integers, since a prefetch may point outside its array. */
#if defined(__GNUC__)
#define pl_prefetch_near(base, bytes) __builtin_prefetch((const void *)((uintptr_t)(base) + (bytes)), 0, 3)
#define pl_prefetch_far(base, bytes) __builtin_prefetch((const void *)((uintptr_t)(base) + (bytes)), 0, 2)
#else
#define pl_prefetch_near(base, bytes) ((void)0)
#define pl_prefetch_far(base, bytes) ((void)0)
#endif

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
