//! One check on a GPU, as data that a worker can be sent.

use std::fmt::{self, Display};
use std::sync::Arc;

use anyhow::Result;
use nibblesmith::gpu::{Element, Plan, Target};
use nibblesmith::internal::gpu::{GpuKernel, forced};
use nibblesmith_dsl::gpu::Variant;
use nibblesmith_dsl::ir::signature::Signature;
use serde::{Deserialize, Serialize};

use super::array::Form;
use super::epilogues::{Finish, Formula};
use super::operations::OPERATIONS;
use crate::problem::shape::Shape;
use crate::problem::variant::gpu_tile;
use crate::target::worker::as_text;

#[derive(Clone, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "nearly all trials are the large kind")]
pub enum Trial {
    Kernel(KernelTrial),
    /// An index into [`OPERATIONS`].
    Operation(usize),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct KernelTrial {
    #[serde(with = "as_text")]
    pub signature: Signature,
    pub check: Check,
    /// Dequantizing has none, and ignores it.
    #[serde(with = "as_text")]
    pub variant: Variant,
    #[serde(with = "as_text")]
    pub output: Element,
    /// A problem that the variant is meant for.
    pub shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Check {
    /// Small shapes that fill tiles and leave remainders, with extreme values and strides.
    Ragged,
    /// The trial's own shape, on a sample of the output.
    Whole,
    Dequantize,
    Epilogue(Formula),
    /// Calls that each read the last one's output, with nothing between them.
    Chain,
}

impl Trial {
    pub fn kernel(&self) -> Option<&KernelTrial> {
        if let Self::Kernel(trial) = self { Some(trial) } else { None }
    }

    /// Equal for trials that run the same program. It is much cheaper than planning them.
    pub fn program(&self) -> String {
        match self {
            Self::Kernel(trial @ KernelTrial { signature, check, variant, output, .. }) => {
                match check {
                    Check::Dequantize => format!("{signature} {output}"),
                    _ => format!(
                        "{signature} {output} {} {} {:?}",
                        variant.input,
                        gpu_tile(*variant),
                        trial.formula()
                    ),
                }
            }
            Self::Operation(index) => index.to_string(),
        }
    }
}

impl KernelTrial {
    /// With a `y` of the type of `x`.
    pub fn new(signature: &Signature, check: Check, variant: Variant, shape: Shape) -> Self {
        Self { signature: signature.clone(), check, variant, output: variant.input, shape }
    }

    /// A plan with the program that it runs.
    pub fn plan(&self, kernel: &Arc<GpuKernel>, target: &Target) -> Result<Plan> {
        let Self { variant, output, shape: shape @ Shape { m, n, k }, .. } = *self;
        let matmul = forced(&super::matrix((kernel, &self.signature), target, shape)?, variant);
        if self.check == Check::Dequantize {
            return Ok(matmul.plan_dequantize(&Form::dense(output, n, k).tensor(()))?);
        }
        let finish = self.formula().map(|formula| Finish::new(formula, 1.0, shape, output, drop));
        let (x, y) = (Form::dense(variant.input, m, k), Form::dense(output, m, n));
        Ok(matmul.plan(&x.tensor(()), &Finish::fused(finish.as_ref(), |()| ()), &y.tensor(()))?)
    }

    fn formula(&self) -> Option<Formula> {
        match self.check {
            Check::Epilogue(formula) => Some(formula),
            Check::Chain => Some(Formula::Squash),
            _ => None,
        }
    }
}

impl Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let KernelTrial { check, variant, output, .. } = match self {
            Self::Kernel(trial) => trial,
            Self::Operation(index) => return f.write_str(OPERATIONS[*index].name),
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
