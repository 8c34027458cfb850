// What an epilogue may call. As on the CPU, NaN gives NaN, and an infinity gives the limit.
fn or_else(present: bool, value: f32, identity: f32) -> f32 { return select(identity, value, present); }
fn keep_nan(x: f32, result: f32) -> f32 { return select(result, x, is_nan(x)); }
fn op_min(a: f32, b: f32) -> f32 { return keep_nan(a, keep_nan(b, select(a, b, b < a))); }
fn op_max(a: f32, b: f32) -> f32 { return keep_nan(a, keep_nan(b, select(a, b, b > a))); }
fn op_clamp(x: f32, lo: f32, hi: f32) -> f32 { return op_min(op_max(x, lo), hi); }
fn op_relu(x: f32) -> f32 { return op_max(x, 0.0); }
fn op_leaky_relu(x: f32, slope: f32) -> f32 { return keep_nan(x, select(x, x * slope, x < 0.0)); }
fn op_abs(x: f32) -> f32 { return abs(x); }
fn op_sqrt(x: f32) -> f32 { return keep_nan(x, select(sqrt(x), from_bits(0x7fc00000u), x < 0.0)); }

fn op_exp(x: f32) -> f32 {
    // WGSL's `exp` loses precision far from zero, so whole powers of two are taken out first.
    let bounded = clamp(x, -104.0, 89.0);
    let power = round(bounded * 1.442695);
    let rest = fma(power, 0.00021219444, fma(power, -0.693359375, bounded));
    let first = i32(power) / 2;
    let result = ldexp(ldexp(exp(rest), first), i32(power) - first);
    return keep_nan(x, select(result, from_bits(0x7f800000u), x > 88.72283));
}

fn op_sigmoid(x: f32) -> f32 {
    let small = op_exp(-abs(x));
    return select(1.0, small, x < 0.0) / (1.0 + small);
}

fn op_tanh(x: f32) -> f32 {
    let a = min(abs(x), 10.0);
    let s = a * a;
    let series = -0.3333328 + s * (0.13331406 + s * (-0.053736515 + s * (0.020628167 - s * 0.005692296)));
    let magnitude = select(1.0 - 2.0 / (exp(a + a) + 1.0), a + a * (s * series), a < 0.625);
    return keep_nan(x, bitcast<f32>(bitcast<u32>(magnitude) | (bitcast<u32>(x) & 0x80000000u)));
}

fn gate(x: f32, share: f32) -> f32 { return op_max(x, -0x1.fffffep127f) * share; }
fn op_silu(x: f32) -> f32 { return gate(x, op_sigmoid(x)); }
fn op_hardswish(x: f32) -> f32 { return gate(x, op_clamp(x + 3.0, 0.0, 6.0) / 6.0); }
fn op_gelu_tanh(x: f32) -> f32 { return gate(x, op_sigmoid(x * (1.5957692 + 0.071354814 * (x * x)))); }

fn op_gelu(x: f32) -> f32 {
    let a = min(abs(x), 15.0);
    let t = 1.0 / (1.0 + 0.3125 * a);
    let high = -0.004523345 + t * (0.1403584 + t * (-0.13580346 + t * 0.03532841));
    let series = 0.12466235 + t * (0.12490333 + t * (0.10967248 + t * (0.10540194 + t * high)));
    let tail = t * series * op_exp(-0.5 * a * a);
    return gate(x, select(1.0 - tail, tail, x < 0.0));
}

// The code of a result. A convention divides by the scale, unless it gives a reciprocal. It adds the zero point before rounding, or after.
fn requantize(value: f32, scale: f32, reciprocal: f32, before: f32, after: f32, ties_away: f32, low: f32, high: f32) -> f32 {
    let number = select(value, 0.0, is_nan(value));
    let ratio = clamp(select(number / scale, number * reciprocal, reciprocal != 0.0), -1024.0, 1024.0) + before;
    let away = ties_away != 0.0 && abs(ratio - trunc(ratio)) == 0.5;
    return clamp(select(round(ratio), trunc(ratio) + sign(ratio), away) + after, low, high);
}
