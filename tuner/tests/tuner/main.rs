//! Runs the `nibblesmith` command as a user would, each test in a folder of its own.

#[cfg(unix)]
mod broken_candidates;
mod command_line;
mod database;
mod db;
mod history;
mod model;
mod sandbox;
mod user_crate;
