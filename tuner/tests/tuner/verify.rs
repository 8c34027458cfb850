//! `nibblesmith verify`.
