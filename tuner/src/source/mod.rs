//! Where kernels and weights come from: the workspace, the built-in formats and model files.

pub mod catalog;
pub mod checkpoint;
pub mod discover;
pub mod note;
pub mod project;
