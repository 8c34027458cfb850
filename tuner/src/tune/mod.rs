//! One run of `tune` or `bench`: which case is timed when, and with which candidates.

pub mod budget;
pub mod candidates;
pub mod ceilings;
pub mod incumbent;
pub mod model;
pub mod recall;
pub mod schedule;
pub mod session;
