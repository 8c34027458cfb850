//! What kernels run on: the back ends, their compilers, and the workers that call the code.

pub mod backend;
pub mod candidate;
pub mod case;
pub mod compiler;
pub mod finding;
pub mod gpu;
pub mod roofline;
pub mod worker;
