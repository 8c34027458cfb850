// The activations of a product are the rows of x.
@group(0) @binding(2u + TABLES) var<uniform> batch: Batch;

fn input_row(m: u32) -> vec2u { return vec2u(batch.x_at + m * batch.x_stride, 0u); }

// Where an output lies in y, and in an operand by element.
fn output_at(m: u32, n: u32) -> u32 { return m * p.y_stride + n; }
fn element_at(m: u32, n: u32) -> u32 { return m * p.whole_n + n; }

// A matmul has only one group.
fn enter_group(z: u32, slices: u32) -> u32 { return z; }
fn current_group() -> u32 { return 0u; }
fn first_weight_row() -> u32 { return 0u; }
fn output_row(m: u32) -> u32 { return m; }
fn output_column(n: u32) -> u32 { return n; }
fn enter_output_row(m: u32) -> bool { return true; }
fn output_table() -> u32 { return 0u; }
