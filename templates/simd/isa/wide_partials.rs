fn load_u8_factors(from: &[u8; LANES]) -> Ints {
    load_u8(from)
}

fn load_i8_factors(from: &[u8; LANES]) -> Ints {
    load_i8(from)
}

fn factor_values(factors: Ints) -> Ints {
    factors
}

/// Partial sums are `i32` already.
fn widen(partial: Ints) -> Ints {
    partial
}

fn times(partial: Ints, factors: Ints) -> Ints {
    mul(partial, factors)
}

fn chain_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    dot_pairs(sum, a, b)
}
