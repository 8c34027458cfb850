//! The `nibblesmith` command.

fn main() {}
