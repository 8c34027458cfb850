//! What CPU kernels are chosen from, and the layout of the weights that they read.

pub mod panel;
pub mod space;
pub mod variant;
