//! The size of a matmul.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The greatest M, N or K. It keeps a product of two sizes far from overflow.
pub const MAX_SIZE: usize = 1 << 24;

/// `y[m, n] = x[m, k] * w[n, k]^T`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Shape {
    pub fn sizes(self) -> [usize; 3] {
        [self.m, self.n, self.k]
    }

    pub fn multiply_adds(self) -> f64 {
        self.m as f64 * self.n as f64 * self.k as f64
    }

    pub fn gflops(self, microseconds: f64) -> f64 {
        2e-3 * self.multiply_adds() / microseconds
    }
}

impl Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{}x{}", self.m, self.n, self.k)
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = |text: &str| {
            let size = text.parse().ok().filter(|size| (1..=MAX_SIZE).contains(size));
            size.ok_or_else(|| format!("a size is a number from 1 to {MAX_SIZE}, not `{text}`"))
        };
        match text.split(['x', 'X']).collect::<Vec<_>>()[..] {
            [m, n, k] => Ok(Self { m: size(m)?, n: size(n)?, k: size(k)? }),
            _ => Err("write MxNxK, such as 1x4096x4096".into()),
        }
    }
}
