//! The CPU back end: the packer, the driver, and the operations that run on it.

pub(crate) mod affine;
mod codebooks;
pub(crate) mod context;
pub(crate) mod conv;
pub(crate) mod driver;
pub(crate) mod each;
pub(crate) mod experts;
pub(crate) mod gated;
pub(crate) mod pack;
pub(crate) mod packed;
pub(crate) mod panels;
pub(crate) mod placement;
mod row_tables;
pub(crate) mod row_terms;
pub(crate) mod tensor_scales;
mod unpack;
pub(crate) mod winners;
mod writer;
