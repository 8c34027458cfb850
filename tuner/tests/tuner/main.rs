//! Runs the `nibblesmith` command as a user would, each test in a folder of its own.

#[cfg(unix)]
mod broken_candidates;
mod checkpoints;
mod command_line;
mod convolutions;
mod database;
mod db;
#[path = "../../../tests/cuda/emulator/mod.rs"]
mod emulator;
mod explain;
mod gpus;
mod help;
mod history;
mod lock_files;
mod model;
mod quantize;
mod random_schemes;
mod report;
mod safetensors;
mod sandbox;
mod schemes;
mod searching;
mod user_crate;
mod verify;
mod workspace;
