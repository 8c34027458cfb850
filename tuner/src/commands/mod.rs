//! One module for each command.

pub mod bench;
pub mod devices;
pub mod emit;
pub mod tune;
pub mod verify;
