/// The bytes of `v` that those of `order`, which are below 16, index.
fn shuffle(v: Ints, order: Ints) -> Ints {
    i8x16_relaxed_swizzle(v, order)
}

/// `dot` of codes below 128, on which all engines agree.
fn dot_7_bits(partial: Ints, codes: Ints, x: Ints) -> Ints {
    i32x4_relaxed_dot_i8x16_i7x16_add(x, codes, partial)
}
