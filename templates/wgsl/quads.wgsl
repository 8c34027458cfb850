fn load_quad(m: u32, k: u32) -> vec4f {
    if k >= batch.k {
        return vec4f();
    }
    let row = input_row(m);
    return vec4f(load_place(row, k), load_place(row, k + 1u), load_place(row, k + 2u), load_place(row, k + 3u));
}

// `row` is where a row starts in x, and where its matrix starts in the table.
fn load_place(row: vec2u, place: u32) -> f32 {
    if !GATHERS {
        return input_value(row, place);
    }
    if is_padding(row.y + place) {
        return 0.0;
    }
    return input_value(row, column_of(row.y + place));
}
