/* exp, tanh, erf and their relatives on vectors. NaN gives NaN.
 *
 * The coefficients are minimax fits for relative error over the range named beside each. With rounding, every
 * result is within a few units in the last place; GELU is within that of its argument's. */
#ifndef PLANISH_MATHS_H
#define PLANISH_MATHS_H

#include "planish_vector.h"

#define PL_STEP(sum, x, coefficient) pl_fma_vf(sum, x, pl_splat_vf(coefficient))

PL_INLINE pl_vf pl_clamp(pl_vf x, float low, float high)
{
    return pl_smaller_vf(pl_splat_vf(high), pl_larger_vf(pl_splat_vf(low), x));
}

/* Adding this rounds to an integer, which lands in the lowest bits, biased like a float's exponent. */
#define PL_SHIFT (0x1.8p23f + 127)
#define PL_LOG2E 1.44269504f

/* For |r| <= 1/2. */
PL_INLINE pl_vf pl_exp2_within(pl_vf r)
{
    const pl_vf p = PL_STEP(PL_STEP(pl_splat_vf(0.0013264739f), r, 0.00967151676f), r, 0.0555073375f);
    return PL_STEP(PL_STEP(PL_STEP(p, r, 0.24022242f), r, 0.693146978f), r, 1);
}

/* 2^(x * scale), for powers from -127 to 128.4. It reaches zero and infinity half a power early. */
PL_INLINE pl_vf pl_exp2_normal(pl_vf x, float scale)
{
    const pl_vf shifted = PL_STEP(x, pl_splat_vf(scale), PL_SHIFT);
    return pl_exp2_within(pl_fma_vf(x, pl_splat_vf(scale), PL_SHIFT - shifted)) * (pl_vf)((pl_vu)shifted << 23);
}

PL_INLINE pl_vf pl_exp_negative_vf(pl_vf x) { return pl_exp2_normal(pl_larger_vf(pl_splat_vf(-88), x), PL_LOG2E); }
PL_INLINE pl_vf pl_sigmoid_vf(pl_vf x) { return 1 / (1 + pl_exp2_normal(pl_clamp(x, -89, 87), -PL_LOG2E)); }

/* What PL_LOG2E leaves out matters for a large x, and scaling in two steps reaches every result. */
PL_INLINE pl_vf pl_exp_vf(pl_vf given)
{
    const pl_vf x = pl_clamp(given, -105, 89), shifted = PL_STEP(x, pl_splat_vf(PL_LOG2E), PL_SHIFT);
    const pl_vf r = pl_fma_vf(x, pl_splat_vf(PL_LOG2E), PL_SHIFT - shifted);
    const pl_vu both = ((pl_vu)shifted + 127) & 0x1ff, first = both >> 1;
    const pl_vf near_one = pl_exp2_within(pl_fma_vf(x, pl_splat_vf(1.92596299e-8f), r));
    return near_one * (pl_vf)(first << 23) * (pl_vf)((both - first) << 23);
}

PL_INLINE pl_vf pl_tanh_vf(pl_vf given)
{
    const pl_vf x = pl_clamp(given, -9.1f, 9.1f), t = x * x;
    pl_vf p = PL_STEP(pl_splat_vf(1.32427575e-8f), t, 2.05340148e-5f);
    pl_vf q = PL_STEP(pl_splat_vf(7.73242103e-7f), t, 0.000327841313f);
    p = PL_STEP(PL_STEP(PL_STEP(p, t, 0.00349128555f), t, 0.133774956f), t, 1);
    q = PL_STEP(PL_STEP(PL_STEP(q, t, 0.0258608956f), t, 0.467108159f), t, 1);
    return pl_clamp(x * p / q, -1, 1);
}

/* For |x| <= 4, where erf is 1 to within rounding. */
PL_INLINE pl_vf pl_erf_within(pl_vf x)
{
    const pl_vf t = x * x;
    pl_vf p = PL_STEP(PL_STEP(pl_splat_vf(1.98986106e-6f), t, 0.000283824105f), t, 0.00385645407f);
    pl_vf q = PL_STEP(PL_STEP(pl_splat_vf(3.74128514e-5f), t, 0.00117876649f), t, 0.0151540086f);
    p = PL_STEP(PL_STEP(PL_STEP(p, t, 0.0530195903f), t, 0.192936288f), t, 1.12837917f);
    q = PL_STEP(PL_STEP(PL_STEP(q, t, 0.115096644f), t, 0.504318154f), t, 1);
    return x * p / q;
}

PL_INLINE pl_vf pl_erf_vf(pl_vf x) { return pl_clamp(pl_erf_within(pl_clamp(x, -4, 4)), -1, 1); }

/* Both factors are clamped below, so that erf's last bit is not magnified by a large negative x. */
PL_INLINE pl_vf pl_gelu_vf(pl_vf x)
{
    const pl_vf half = 0.5f * pl_larger_vf(pl_splat_vf(-5.656854f), x);
    return pl_fma_vf(half, pl_erf_within(pl_smaller_vf(pl_splat_vf(4), half * 1.41421356f)), half);
}

PL_INLINE pl_vf pl_gelu_tanh_vf(pl_vf x)
{
    const pl_vf exponent = x * PL_STEP(x * x, pl_splat_vf(-0.0713548163f), -1.59576912f);
    return x / (1 + pl_exp2_normal(pl_clamp(exponent, -87, 89), PL_LOG2E));
}

#endif
