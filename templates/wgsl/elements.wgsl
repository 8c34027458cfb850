// A function, because a constant expression must be finite.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }

// Tests the bits, because a compiler may assume that no float is NaN.
fn is_nan(value: f32) -> bool { return (bitcast<u32>(value) & 0x7fffffffu) > 0x7f800000u; }

// Conversions from and to 16 bits. WGSL's own conversions may flush subnormals, round either way and
// give anything on overflow.
fn widen_bf16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }

fn widen_f16(bits: u32) -> f32 {
    let magnitude = bits & 0x7fffu;
    let normal = (magnitude << 13u) + select(0x38000000u, 0x70000000u, magnitude >= 0x7c00u);
    let subnormal = bitcast<u32>(f32(magnitude) * 0x1p-24f);
    return bitcast<f32>(select(normal, subnormal, magnitude < 0x400u) | ((bits & 0x8000u) << 16u));
}

fn narrow_bf16(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(value));
}

fn narrow_f16(value: f32) -> u32 {
    let magnitude = bitcast<u32>(value) & 0x7fffffffu;
    let normal = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13u) & 1u)) >> 13u;
    let subnormal = u32(round(bitcast<f32>(min(magnitude, 0x38800000u)) * 0x1p24f));
    let bits = select(min(normal, 0x7c00u), subnormal, magnitude < 0x38800000u);
    return select(bits, 0x7e00u, is_nan(value)) | ((bitcast<u32>(value) >> 16u) & 0x8000u);
}

// A grid is folded into x and y, so the last few workgroups may have nothing to do.
fn workgroup_number(id: vec3u, grid: vec3u) -> u32 { return id.y * grid.x + id.x; }
