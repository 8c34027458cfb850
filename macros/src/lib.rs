//! The derives of nibblesmith. Use them through that crate.
