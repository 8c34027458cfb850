//! One check on a GPU, as data that a worker can be sent.

use std::fmt::{self, Display};
use std::sync::Arc;

use anyhow::Result;
use nibblesmith::gpu::{Element, Plan, Target};
use nibblesmith::internal::gpu::GpuKernel;
use nibblesmith_check::gpu::variants::{Check, Subject};
use nibblesmith_dsl::gpu::Variant;
use nibblesmith_dsl::ir::signature::Signature;
use serde::{Deserialize, Serialize};

use crate::problem::shape::Shape;
use crate::problem::variant::gpu_tile;
use crate::target::worker::as_text;

/// Each seeded case compiles its own programs, so a trial has only a few, and workers share them.
pub const SEEDS_IN_A_TRIAL: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "nearly all trials are the large kind")]
pub enum Trial {
    Kernel(KernelTrial),
    /// Seeded cases that belong to no scheme, from this seed on. `--scheme` leaves them out.
    Affine(usize),
    Layers(usize),
    Engines(usize),
    Transforms(usize),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct KernelTrial {
    #[serde(with = "as_text")]
    pub signature: Signature,
    pub check: Check,
    /// Dequantizing has no variants, and ignores this one.
    #[serde(with = "as_text")]
    pub variant: Variant,
    #[serde(with = "as_text")]
    pub output: Element,
    /// A problem that the variant is meant for.
    pub shape: Shape,
}

impl Trial {
    pub fn kernel(&self) -> Option<&KernelTrial> {
        if let Self::Kernel(trial) = self { Some(trial) } else { None }
    }

    /// Equal for trials that run the same program. It is much cheaper than planning them.
    pub fn program(&self) -> String {
        match self {
            Self::Kernel(KernelTrial { signature, check, variant, output, .. }) => match check {
                Check::Dequantize => format!("{signature} {output}"),
                _ => format!(
                    "{signature} {output} {} {} {:?}",
                    variant.input,
                    gpu_tile(*variant),
                    check.formula()
                ),
            },
            Self::Affine(seed)
            | Self::Layers(seed)
            | Self::Engines(seed)
            | Self::Transforms(seed) => {
                format!("{self} {seed}")
            }
        }
    }
}

impl KernelTrial {
    /// A trial whose `y` is of the type of `x`. But sums of codes stay floats, which show every
    /// bit, unless the next call reads them.
    pub fn new(signature: &Signature, check: Check, variant: Variant, shape: Shape) -> Self {
        let keeps_sums = variant.input == Element::U8 && check != Check::Chain;
        let output = if keeps_sums { Element::F32 } else { variant.input };
        Self { signature: signature.clone(), check, variant, output, shape }
    }

    /// A plan with the program that it runs.
    pub fn plan(&self, kernel: &Arc<GpuKernel>, target: &Target) -> Result<Plan> {
        self.check.plan((kernel, &self.signature), target, self.subject())
    }

    pub fn subject(&self) -> Subject {
        Subject { variant: self.variant, output: self.output, shape: self.shape.sizes() }
    }
}

impl Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let KernelTrial { check, variant, output, .. } = match self {
            Self::Kernel(trial) => trial,
            Self::Affine(_) => return f.write_str("affine"),
            Self::Layers(_) => return f.write_str("layers"),
            Self::Engines(_) => return f.write_str("engine calls"),
            Self::Transforms(_) => return f.write_str("transforms"),
        };
        match check {
            Check::Dequantize => return write!(f, "dequantizing to {output}"),
            Check::Epilogue(formula) => write!(f, "{variant} with the epilogue {formula:?}"),
            Check::Chain => write!(f, "{variant} in a chain"),
            Check::Ragged | Check::Whole => variant.fmt(f),
        }?;
        if *output == variant.input { Ok(()) } else { write!(f, " into {output}") }
    }
}
