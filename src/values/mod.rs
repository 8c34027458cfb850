//! What a call passes besides weights, on any back end.

pub mod affine;
pub(crate) mod conv;
pub(crate) mod element;
pub(crate) mod epilogue;
pub(crate) mod float;
pub(crate) mod hadamard;
pub(crate) mod rows;
pub(crate) mod transform;
