//! The functions of epilogue formulas.
//!
//! They use only operations that IEEE 754 defines exactly and that every CPU has, so no libm and
//! no fused multiply-add. Both sides of each `if` are computed first, which makes it a vector
//! select. NaN in gives NaN out.
//!
//! The polynomials minimize the relative error of the function. Their coefficients were rounded
//! to f32 from the lowest up, with the others fitted again after each.

/// `max(x, 0)`
#[inline(always)]
pub fn relu(x: f32) -> f32 {
    if x < 0.0 { 0.0 } else { x }
}

/// `x * slope` below zero, and `x` otherwise.
#[inline(always)]
pub fn leaky_relu(x: f32, slope: f32) -> f32 {
    let leak = x * slope;
    if x < 0.0 { leak } else { x }
}

/// `min(max(x, lo), hi)`
#[inline(always)]
pub fn clamp(x: f32, lo: f32, hi: f32) -> f32 {
    min(max(x, lo), hi)
}

/// Unlike `f32::min`, keeps NaN and fixes the choice between zeros: a tie gives `a`.
#[inline(always)]
pub fn min(a: f32, b: f32) -> f32 {
    if (b < a) | b.is_nan() { b } else { a }
}

/// Unlike `f32::max`, keeps NaN and fixes the choice between zeros: a tie gives `a`.
#[inline(always)]
pub fn max(a: f32, b: f32) -> f32 {
    if (b > a) | b.is_nan() { b } else { a }
}

/// The magnitude.
#[inline(always)]
pub fn abs(x: f32) -> f32 {
    x.abs()
}

/// The square root, correctly rounded.
#[inline(always)]
pub fn sqrt(x: f32) -> f32 {
    x.sqrt()
}

/// `e^x`, as `2^k * e^r` with a whole `k` and `|r| <= ln(2) / 2`.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that in the low bits of the sum.
    const ROUNDER: f32 = (3 << 22) as f32;
    // The first part has so few bits that `k` times it is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -0.00021219444;
    // (e^r - 1 - r) / r^2
    const SERIES: [f32; 5] = [0.49999994, 0.16666521, 0.041668262, 0.008368673, 0.0013820995];

    // At these ends the result is already zero or infinite.
    let x = clamp(x, -104.0, 89.0);
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let k = rounded - ROUNDER;
    let r = x - k * LN_2_HIGH - k * LN_2_LOW;
    let mantissa = 1.0 + (r + r * r * polynomial(r, SERIES));
    // In two steps, because 2^k itself may be out of range.
    let exponent = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed();
    let half = exponent >> 1;
    mantissa * power_of_two(half) * power_of_two(exponent - half)
}

/// `1 / (1 + e^-x)`
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    // Never above 1, so nothing overflows and the lower tail keeps its precision.
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    // (tanh(a) / a - 1) / a^2 in a^2, for a up to 0.625. There the other form would cancel.
    const SERIES: [f32; 5] = [-0.3333328, 0.13331406, -0.053736515, 0.020628167, -0.005692296];

    let a = x.abs();
    let square = a * a;
    let near = a + a * (square * polynomial(square, SERIES));
    let far = 1.0 - 2.0 / (exp(a + a) + 1.0);
    (if a < 0.625 { near } else { far }).copysign(x)
}

/// `x * sigmoid(x)`
#[inline(always)]
pub fn silu(x: f32) -> f32 {
    gate(x, sigmoid(x))
}

/// `x * (clamp(x + 3, 0, 6) / 6)`
#[inline(always)]
pub fn hardswish(x: f32) -> f32 {
    gate(x, clamp(x + 3.0, 0.0, 6.0) / 6.0)
}

/// `x` times the standard normal distribution's mass below `x`.
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    // (mass beyond |x|) * e^(x^2 / 2) / t in t, for |x| up to 14.5, where the mass underflows.
    const SERIES: [f32; 8] = [
        0.12466235,
        0.12490333,
        0.10967248,
        0.10540194,
        -0.004523345,
        0.1403584,
        -0.13580346,
        0.03532841,
    ];

    let t = 1.0 / (1.0 + 0.3125 * x.abs());
    let tail = t * polynomial(t, SERIES) * exp(-0.5 * x * x);
    let rest = 1.0 - tail;
    gate(x, if x < 0.0 { tail } else { rest })
}

/// `x * (1 + tanh(u)) / 2` with `u = sqrt(2 / pi) * (x + 0.044715 * x^3)`.
#[inline(always)]
pub fn gelu_tanh(x: f32) -> f32 {
    // (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel below zero.
    gate(x, sigmoid(x * (1.5957692 + 0.071354814 * (x * x))))
}

/// `x * share`, but zero rather than NaN for a closed gate on minus infinity.
#[inline(always)]
fn gate(x: f32, share: f32) -> f32 {
    max(x, f32::MIN) * share
}

/// Horner's rule. The constant term comes first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for power in (0..N - 1).rev() {
        sum = sum * x + coefficients[power];
    }
    sum
}

/// For exponents from -126 to 127.
#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent + 127).cast_unsigned() << 23)
}
