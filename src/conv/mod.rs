//! Convolutions.

mod declaration;

pub use declaration::Shape::{Nchw, Nhwc};
pub use declaration::{Conv, Shape};
