//! One run of `tune` or `bench`: which case is timed when, and with which candidates.

pub mod bench;
pub mod budget;
pub mod candidates;
pub mod ceilings;
pub mod incumbent;
pub mod mix;
pub mod model;
pub mod recall;
pub mod schedule;
pub mod session;
