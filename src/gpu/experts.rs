//! The experts of a mixture-of-experts layer, which the device chooses among.

use std::fmt;

use super::call::{Call, Operation};
use super::chooser::Chooser;
use super::gated::{self, Side};
use super::matrix::{DeviceMatrix, check_sizes};
use super::stacker::Stacker;
use super::{Element, Fused, Plan, Target, Tensor};
use crate::spec::Weights;
use crate::sys::error::ensure;
use crate::values::rows::{Geometry, checked_stride};
use crate::{Format, Kernel, Result};

/// Packs the experts of a layer for a GPU as one stack, and plans the products with them.
///
/// A plan depends only on the number of choices. The device alone reads them, so a graph that was
/// captured with some choices can be replayed with others.
///
/// ```
/// use nibblesmith::gpu::{Element, Experts, Fused, Target, Tensor};
/// use nibblesmith::{Kernel, formats::Q8_0};
///
/// #[derive(Kernel)]
/// #[kernel(weights = Q8_0, activations = i8, backends = [cuda])]
/// struct Linear;
///
/// let bytes = [0; 4 * 16 * 34];
/// let (experts, shards) = Experts::with_weights_as::<Linear>("q8_0", &Target::cuda(), &bytes, [4, 16, 32])?;
/// // Three tokens choose two experts each.
/// let choices = Tensor::new((), Element::U32, 3 * 2);
/// let (x, y) = (Tensor::new((), Element::F16, 3 * 32), Tensor::new((), Element::F16, 3 * 2 * 16));
/// let plan = experts.plan(&choices, &x, &Fused::none(), &y)?;
/// # Ok::<(), nibblesmith::Error>(())
/// ```
#[derive(Clone)]
pub struct Experts {
    pub(super) matrix: DeviceMatrix,
    pub(super) chooser: Chooser,
}

impl Experts {
    /// Repacks a tensor of the shape `[experts, n, k]`, in the scheme that `format` picks. Each
    /// shard is to become a buffer on the device.
    ///
    /// # Errors
    /// As [`Kernel::pack_experts`], if there are over 2048 experts, and if one is larger than a binding.
    pub fn with_weights_as<'a, K: Kernel>(
        format: impl Into<Format<'a>>,
        target: &Target,
        bytes: &[u8],
        shape: [usize; 3],
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        Stacker::of_blocks::<K>(target, format.into(), bytes, shape)
    }

    /// Like [`with_weights_as`](Self::with_weights_as), from the `[n, k]` weights of each expert.
    /// It also takes a [tensor scheme](crate::TensorScheme), and pairs of weights and a
    /// [`&Transform`](crate::Transform).
    ///
    /// # Errors
    /// As `with_weights_as` and [`Kernel::pack`], and if the experts differ in more than their
    /// values, their order of columns and the vectors of their transforms.
    pub fn with_weights<'a, K: Kernel>(
        target: &Target,
        experts: impl IntoIterator<Item: Weights<'a>>,
        shape: [usize; 2],
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        Stacker::of_each::<K>(target, experts.into_iter(), shape)
    }

    /// `[experts, n, k]`.
    pub fn shape(&self) -> [usize; 3] {
        let DeviceMatrix { stack, n, k, .. } = self.matrix;
        [stack.map_or(1, |stack| stack.count), n, k]
    }

    /// The device memory that the packed weights take.
    pub fn size_in_bytes(&self) -> usize {
        self.matrix.size_in_bytes()
    }

    /// Plans multiplying each row of `x` by the experts that it chose, as
    /// [`Context::matmul_experts_with`](crate::Context::matmul_experts_with) does on the CPU.
    ///
    /// `choices` holds `u32` or `i32`, and is bound as [`Resource::Choices`](super::Resource::Choices).
    /// For a choice that is no expert, no weights are read, and its row of `y` keeps what it held.
    /// An epilogue's tensor by `[n]` may have `n` values for each expert.
    ///
    /// # Errors
    /// If the lengths do not fit, or a size exceeds a limit.
    pub fn plan<B, C>(
        &self,
        choices: &Tensor<B>,
        x: &Tensor<B>,
        epilogue: &Fused<B>,
        y: &Tensor<C>,
    ) -> Result<Plan> {
        let operation = self.operation(choices, x, y)?;
        Call::new(&self.matrix, operation, x, epilogue, y)?.product(&self.chooser)
    }

    /// [`plan`](Self::plan) and [`Matmul::plan_gated`](super::Matmul::plan_gated) in one: each
    /// choice takes the same expert of both stacks.
    ///
    /// # Errors
    /// As those two.
    pub fn plan_gated<B, C>(
        choices: &Tensor<B>,
        x: &Tensor<B>,
        gate: (&Self, &Fused<B>),
        up: (&Self, &Fused<B>),
        y: &Tensor<C>,
    ) -> Result<Vec<Plan>> {
        gated::check_shapes(&gate.0.shape(), &up.0.shape())?;
        let sides = [gate, up].map(|(Self { matrix, chooser }, epilogue)| Side {
            matrix,
            chooser,
            epilogue,
        });
        gated::plan(gate.0.operation(choices, x, y)?, x, sides, y)
    }

    /// The variant that runs for so many `choices`.
    pub fn variant(&self, choices: usize, x: Element) -> super::Variant {
        let [count, n, _] = self.shape();
        let variant = self.chooser.for_experts(&self.matrix, x, [choices, n], count);
        super::Variant { inner: Some(variant), tuned: false }
    }

    /// Checks the lengths of `choices`, `x` and `y`.
    fn operation<B, C>(
        &self,
        choices: &Tensor<B>,
        x: &Tensor<B>,
        y: &Tensor<C>,
    ) -> Result<Operation> {
        let ([_, n, k], m, element) = (self.shape(), choices.len, choices.element);
        ensure!(
            matches!(element, Element::U32 | Element::I32),
            "choices holds {element}, but must hold u32 or i32"
        );
        choices.check_dense("choices")?;
        let Geometry { m: rows, x_stride, .. } =
            Geometry::of((x.len, x.strides), (0, None), [0, k])?;
        // Nothing counts rows without values or gaps.
        let rows = if k == 0 && x.strides.is_none() { m } else { rows };
        ensure!(
            m.is_multiple_of(rows) && (rows == 0 || m > 0),
            "the {rows} rows of x cannot share {m} choices evenly"
        );
        let y_stride = checked_stride(("y", y.len), y.strides, ("m", m), ("n", n))?;
        check_sizes([
            ("the number of choices", m),
            ("the stride of x", x_stride),
            ("the stride of y", y_stride),
        ])?;
        let each = m.checked_div(rows).unwrap_or(1);
        Ok(Operation::Experts { geometry: Geometry { m, x_stride, y_stride }, each })
    }
}

impl fmt::Debug for Experts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Experts");
        fields.field("count", &self.shape()[0]).field("expert", &self.matrix).finish()
    }
}
