//! One module for each command.

pub mod bench;
pub mod check;
pub mod completions;
pub mod db;
pub mod devices;
pub mod emit;
pub mod explain;
pub mod quantize;
pub mod report;
pub mod tune;
pub mod verify;
pub mod verify_gpu;
pub mod why;
