//! What is kept: the database of measurements, and the lock file.

pub mod archive;
pub mod draft;
pub mod lock_file;
pub mod relock;
mod schema;
pub mod siblings;
pub mod store;
