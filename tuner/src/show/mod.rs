//! What people read: the report, its plots, and the explanation of a scheme.

pub mod explain;
pub mod plots;
pub mod quantized;
pub mod report;
