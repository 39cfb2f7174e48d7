/* exp, log, pow, sin, tanh, erf and their relatives on vectors. NaN gives NaN.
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

/* The logarithm of two in two parts. The first times any exponent is exact. */
#define PL_LN2_HIGH 0.693359375f
#define PL_LN2_LOW (-2.12194440e-4f)

/* x - k * log(2), where `shifted` is k + PL_SHIFT. It is as accurate for a large x as for a small one. */
PL_INLINE pl_vf pl_reduce(pl_vf x, pl_vf shifted)
{
    const pl_vf k = shifted - PL_SHIFT;
    return pl_fma_vf(k, pl_splat_vf(-PL_LN2_LOW), pl_fma_vf(k, pl_splat_vf(-PL_LN2_HIGH), x));
}

/* For |r| <= log(2) / 2. */
PL_INLINE pl_vf pl_exp_within(pl_vf r)
{
    const pl_vf p = PL_STEP(PL_STEP(pl_splat_vf(0.00829032209f), r, 0.0418979471f), r, 0.166676362f);
    return PL_STEP(PL_STEP(PL_STEP(p, r, 0.499991494f), r, 0.999999708f), r, 1);
}

PL_INLINE pl_vf pl_sigmoid_vf(pl_vf given)
{
    const pl_vf x = pl_clamp(-given, -87, 89), shifted = PL_STEP(x, pl_splat_vf(PL_LOG2E), PL_SHIFT);
    return 1 / PL_STEP(pl_exp_within(pl_reduce(x, shifted)), (pl_vf)((pl_vu)shifted << 23), 1);
}

/* x * 2^k, where `shifted` is k + PL_SHIFT. Scaling in two steps reaches every result. */
PL_INLINE pl_vf pl_scale(pl_vf x, pl_vf shifted)
{
    const pl_vu both = ((pl_vu)shifted + 127) & 0x1ff, first = both >> 1;
    return x * (pl_vf)(first << 23) * (pl_vf)((both - first) << 23);
}

PL_INLINE pl_vf pl_exp_vf(pl_vf given)
{
    const pl_vf x = pl_clamp(given, -105, 89), shifted = PL_STEP(x, pl_splat_vf(PL_LOG2E), PL_SHIFT);
    return pl_scale(pl_exp_within(pl_reduce(x, shifted)), shifted);
}

/* 2^k * expm1(r) + (2^k - 1) for |r| <= 0.35, halved until the end so that 2^k is finite. */
PL_INLINE pl_vf pl_expm1_vf(pl_vf given)
{
    const pl_vf x = pl_clamp(given, -20, 89), shifted = PL_STEP(x, pl_splat_vf(PL_LOG2E), PL_SHIFT);
    const pl_vf r = pl_reduce(x, shifted), half = (pl_vf)(((pl_vu)shifted - 1) << 23);
    pl_vf p = PL_STEP(PL_STEP(pl_splat_vf(0.00138823956f), r, 0.0083671735f), r, 0.041667221f);
    p = pl_fma_vf(r * r, PL_STEP(PL_STEP(p, r, 0.166665387f), r, 0.49999998f), r);
    return pl_select_vf(pl_abs_vf(x) < 0x1p-25f, x, 2 * pl_fma_vf(half, p, half - 0.5f));
}

/* Splits a finite x above zero into a power of two and the result, which is between sqrt(1/2) and sqrt(2). */
PL_INLINE pl_vf pl_split(pl_vf x, pl_vf *exponent)
{
    const pl_vm subnormal = x < 0x1p-126f;
    const pl_vu bits = (pl_vu)pl_select_vf(subnormal, x * 0x1p23f, x) - 0x3f3504f3;
    *exponent = pl_vi32_to_vf(((pl_vm)bits >> 23) - (subnormal & 23));
    return (pl_vf)((bits & 0x7fffff) + 0x3f3504f3);
}

/* log(x) + small, where the second is ignored unless the first is finite. */
PL_INLINE pl_vf pl_log_plus(pl_vf x, pl_vf small)
{
    pl_vf k;
    const pl_vf f = pl_split(x, &k) - 1;
    pl_vf p = PL_STEP(PL_STEP(pl_splat_vf(-0.0762212308f), f, 0.129047077f), f, -0.13242979f);
    p = PL_STEP(PL_STEP(PL_STEP(p, f, 0.141817764f), f, -0.16609077f), f, 0.200019767f);
    p = PL_STEP(PL_STEP(PL_STEP(p, f, -0.250015834f), f, 0.333333256f), f, -0.499999883f);
    p = f + pl_fma_vf(f * f, p, pl_fma_vf(k, pl_splat_vf(PL_LN2_LOW), small));
    const pl_vf special = pl_select_vf(x == 0, pl_splat_vf(-INFINITY), (pl_vf)((pl_vm)x | (x < 0)));
    return pl_select_vf((x > 0) & (x < INFINITY), pl_fma_vf(k, pl_splat_vf(PL_LN2_HIGH), p), special);
}

PL_INLINE pl_vf pl_log_vf(pl_vf x) { return pl_log_plus(x, pl_splat_vf(0)); }

/* The second argument puts back what rounding the sum lost. */
PL_INLINE pl_vf pl_log1p_vf(pl_vf x)
{
    const pl_vf sum = 1 + x;
    return pl_select_vf(sum == 1, x, pl_log_plus(sum, (x - (sum - 1)) / sum));
}

/* Twice as wide as a register, so never an argument or a result. */
typedef double pl_vd __attribute__((vector_size(8 * PL_LANES)));
#define PL_DOUBLES(x) __builtin_convertvector(x, pl_vd)
#define PL_FLOATS(x) __builtin_convertvector(x, pl_vf)

/* Taylor series in doubles, so that a power that is a float, such as 3^2, comes out exactly. Terms are
 * paired, which shortens the chain of operations that wait for one another. */
PL_INLINE pl_vf pl_pow_vf(pl_vf x, pl_vf y)
{
    pl_vf exponent;
    const pl_vf size = pl_abs_vf(x), near_one = pl_split(size, &exponent);
    const pl_vd m = PL_DOUBLES(near_one), s = (m - 1) / (m + 1), t = s * s, u = t * t;
    const pl_vd series = 1 + t * (1. / 3) + u * (1. / 5 + t * (1. / 7) + u * (1. / 9 + t * (1. / 11)));
    const pl_vd power = PL_DOUBLES(y) * (PL_DOUBLES(exponent) + 2.8853900817779268 * s * series);
    const pl_vd k = power + 0x1.8p52 - 0x1.8p52, r = (power - k) * 0.69314718055994531, q = r * r;
    const pl_vd tail = 1. / 24 + r * (1. / 120) + q * (1. / 720 + r * (1. / 5040) + q * (1. / 40320));
    const pl_vf factor = PL_FLOATS(1 + r + q * (1. / 2 + r * (1. / 6)) + q * q * tail);
    const pl_vf shifted = pl_clamp(PL_FLOATS(k), -152, 129) + PL_SHIFT;
    const pl_vf of_zero = pl_select_vf(y < 0, pl_splat_vf(INFINITY), pl_vm_to_vf(y == 0));
    const pl_vf of_size = pl_select_vf(x == 0, of_zero, pl_scale(pl_clamp(factor, 0.5f, 2), shifted));
    const pl_vm whole = pl_floor_vf(y) == y, odd = whole & (2 * pl_floor_vf(0.5f * y) != y);
    const pl_vm rare = ~((size < INFINITY) & (pl_abs_vf(y) < INFINITY));
    pl_vf result = (pl_vf)((pl_vm)of_size | (odd & ((pl_vm)x ^ (pl_vm)size)) | ((x < 0) & ~whole));
    if (__builtin_expect(pl_any_vm(rare), 0))
        for (int lane = 0; lane < PL_LANES; ++lane)
            if (rare[lane]) result[lane] = powf(x[lane], y[lane]);
    return result;
}

/* sin(x + turn * pi), for a turn of 0 or 1/2. The nearest multiple of pi comes off in doubles and in two parts,
 * which leaves |r| <= pi/2. The product with the first part is exact for an x of up to a million. */
PL_INLINE pl_vf pl_sine(pl_vf x, double turn, float (*for_large)(float))
{
    const pl_vd wide = PL_DOUBLES(x), k = wide * 0.31830988618379067 + turn + 0x1.8p52 - 0x1.8p52;
    const pl_vf r = PL_FLOATS(wide - (k - turn) * 0x1.921fb544p1 - (k - turn) * 0x1.0b4611a626331p-33);
    const pl_vf size = pl_abs_vf(r), t = r * r;
    const pl_vf p = PL_STEP(PL_STEP(pl_splat_vf(2.60210294e-6f), t, -0.000198080111f), t, 0.00833304567f);
    const pl_vf of_size = pl_smaller_vf(pl_splat_vf(1), pl_fma_vf(size * t, PL_STEP(p, t, -0.166666588f), size));
    const pl_vu sign = (pl_vu)r ^ (pl_vu)size ^ (pl_vu)(PL_FLOATS(k) + 0x1.8p23f) << 31;
    const pl_vm large = pl_abs_vf(x) > 1e6f;
    pl_vf result = (pl_vf)((pl_vu)of_size | sign);
    if (__builtin_expect(pl_any_vm(large), 0))
        for (int lane = 0; lane < PL_LANES; ++lane)
            if (large[lane]) result[lane] = for_large(x[lane]);
    return result;
}

PL_INLINE pl_vf pl_sin_vf(pl_vf x) { return pl_sine(x, 0, sinf); }
PL_INLINE pl_vf pl_cos_vf(pl_vf x) { return pl_sine(x, 0.5, cosf); }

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
