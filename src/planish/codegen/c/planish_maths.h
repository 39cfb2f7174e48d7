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

/* Splits exp(x) into the result, which is near 1, times 2 to the power of `*biased` - 127 (modulo 2^22). */
PL_INLINE pl_vf pl_exp_parts(pl_vf x, pl_vu *biased)
{
    const float shift = 0x1.8p23f + 127; /* Adding it rounds to an integer, which lands in the lowest bits. */
    const pl_vf shifted = PL_STEP(x, pl_splat_vf(1.44269504f), shift), n = shifted - shift;
    const pl_vf r = pl_fma_vf(n, pl_splat_vf(2.12194440e-4f), pl_fma_vf(n, pl_splat_vf(-0.693359375f), x));
    pl_vf p = PL_STEP(pl_splat_vf(0.00829029102f), r, 0.0418981152f); /* |r| <= ln(2) / 2 */
    p = PL_STEP(PL_STEP(p, r, 0.166676376f), r, 0.499991482f);
    *biased = (pl_vu)shifted;
    return PL_STEP(PL_STEP(p, r, 0.999999707f), r, 1);
}

/* For -88 <= x <= 89. It is zero below -87.7 and infinite above 88.4, a little early in both cases. */
PL_INLINE pl_vf pl_exp_normal(pl_vf x)
{
    pl_vu biased;
    const pl_vf near_one = pl_exp_parts(x, &biased);
    return near_one * (pl_vf)(biased << 23);
}

PL_INLINE pl_vf pl_exp_negative_vf(pl_vf x) { return pl_exp_normal(pl_larger_vf(pl_splat_vf(-88), x)); }

/* Scaling in two steps reaches the subnormal and the largest results. */
PL_INLINE pl_vf pl_exp_vf(pl_vf x)
{
    pl_vu biased;
    const pl_vf near_one = pl_exp_parts(pl_clamp(x, -105, 89), &biased);
    const pl_vu both = (biased + 127) & 0x1ff, first = both >> 1;
    return near_one * (pl_vf)(first << 23) * (pl_vf)((both - first) << 23);
}

PL_INLINE pl_vf pl_sigmoid_vf(pl_vf x) { return 1 / (1 + pl_exp_normal(pl_clamp(-x, -87, 89))); }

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
    return x / (1 + pl_exp_normal(pl_clamp(exponent, -87, 89)));
}

#endif
