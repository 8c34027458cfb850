use nibblesmith::{Kernel, formats};

#[derive(Kernel)]
#[kernel(weights = formats::Q4_K)]
struct Misspelt;

struct Plain;

#[derive(Kernel)]
#[kernel(weights = Plain)]
struct NotDerived;

fn main() {}
