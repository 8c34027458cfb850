//! What a declaration lowers to. Every back end starts from these types.

pub mod conv;
pub mod encoding;
pub mod formula;
pub mod matrix;
pub mod numerics;
pub mod reader;
pub mod record;
pub mod reference;
pub mod signature;
pub mod tensor;
pub mod transform;
pub mod types;
pub mod wire;
