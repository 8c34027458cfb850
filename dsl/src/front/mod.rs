//! The front end: from the tokens of a declaration to the types of [`ir`](crate::ir).

pub mod block;
pub mod epilogue;
mod formula;
pub mod kernel;
pub mod tensor;
