// Tiles take the prepared rows in order. `enter_rows` gives a tile's first row, and where its rows end at the latest.
fn row_tiles() -> u32 { return (p.m + TILE_M - 1u) / TILE_M; }
fn enter_rows(tile: u32, thread: u32) -> vec2u { return vec2u(tile * TILE_M, p.m); }
fn prepared_row(m: u32) -> u32 { return current_group() * p.m + m; }
