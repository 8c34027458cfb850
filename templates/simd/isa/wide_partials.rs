fn load_u8_factors(from: &[u8; LANES]) -> Ints {
    load_u8(from)
}

fn load_i8_factors(from: &[u8; LANES]) -> Ints {
    load_i8(from)
}

fn factor_values(factors: Ints) -> Ints {
    factors
}

fn chain_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    dot_pairs(sum, a, b)
}
