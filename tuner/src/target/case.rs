//! One problem to time, and the back end that it is timed on.

use std::ptr;

use anyhow::{Result, ensure};
use nibblesmith_dsl::ir::record::PANEL;

use super::backend::Backend;
use super::worker::copies_to_fill;
use crate::base::console;
use crate::base::lists::distinct;
use crate::base::usage::WrongUsage;
use crate::problem::kernel::Kernel;
use crate::problem::selection::{Activations, Selection};
use crate::problem::shape::Shape;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::source::checkpoint::ModelTensor;

pub struct Case<'a> {
    pub kernel: &'a Kernel,
    pub backend: Backend,
    pub threads: usize,
    pub size: Size,
    /// Real weights. Without them, synthetic ones are used.
    pub tensor: Option<ModelTensor>,
}

impl<'a> Case<'a> {
    pub fn new(kernel: &'a Kernel, backend: Backend, threads: usize, size: Size) -> Self {
        Self { kernel, backend: backend.for_kernel(kernel), threads, size, tensor: None }
    }

    /// Every combination that the flags ask for. Cases that share weights are neighbours.
    pub fn all(
        kernels: &'a [Kernel],
        selection: &Selection,
        backends: &[Backend],
        threads: &[usize],
    ) -> Result<Vec<Self>> {
        let mut cases = Vec::new();
        for (kernel, mut sizes) in kernels.iter().zip(Size::asked(kernels, selection)?) {
            if !selection.has_sizes() {
                sizes = Size::usual(kernel);
            }
            for backend in distinct(backends.iter().map(|it| it.for_kernel(kernel))) {
                for &size in &sizes {
                    cases.extend(
                        threads.iter().map(|&threads| Self::new(kernel, backend, threads, size)),
                    );
                }
            }
        }
        cases.retain(|case| {
            let refusal = case.backend.refusal(case);
            refusal
                .inspect(|reason| console::note(format_args!("note: {} {reason}", case.size)))
                .is_none()
        });
        ensure!(!cases.is_empty(), WrongUsage("that leaves no problem to work on".into()));
        Ok(cases)
    }

    /// The shape of the matmul with as many products.
    pub fn shape(&self) -> Shape {
        self.size.shape()
    }

    pub fn has_variants(&self) -> bool {
        self.backend.has_variants(self)
    }

    /// The name of what runs if `variant` is chosen.
    pub fn name_of(&self, variant: Variant) -> String {
        if self.has_variants() {
            variant.to_string()
        } else {
            format!("{}_fixed", self.backend.set_name())
        }
    }

    pub fn default_variant(&self) -> Variant {
        self.backend.default_variant(self)
    }

    /// Whether `variant` would expand more weights at once than a cache of this size can keep
    /// beside the activations, which defeats the point of expanding them.
    pub fn overflows(&self, variant: Variant, cache_bytes: u64) -> bool {
        let Some(variant) = variant.cpu().filter(|variant| variant.tile.expanded) else {
            return false;
        };
        let bytes = match self.kernel.activations() {
            Activations::F32 => 4,
            Activations::I16 | Activations::Quantized => 2,
            Activations::I8 => 1,
        };
        // The driver cuts K into K blocks of equal size.
        let kc = self.shape().k / self.shape().k.div_ceil(variant.depth);
        (variant.tile.n * kc * bytes) as u64 > cache_bytes / 2
    }

    /// In proportion to the time of a call. Below four rows, reading the weights takes the time.
    pub fn cost(&self) -> f64 {
        self.shape().multiply_adds() * (4.0 / self.shape().m as f64).max(1.0)
    }

    pub fn shares_weights_with(&self, other: &Self) -> bool {
        ptr::eq(self.kernel, other.kernel)
            && (self.backend == other.backend || self.backend.keeps_worker())
            && self.size.shares_weights_with(other.size)
    }

    /// About the size of one copy of its weights.
    pub fn packed_bytes(&self) -> u64 {
        self.shape().n.div_ceil(PANEL) as u64 * self.backend.panel_bytes(self)
    }

    /// Refuses at once what would otherwise end in the system killing a process.
    pub fn require_memory(&self, weight_mib: u64) -> Result<()> {
        let ([m, n, _], packed) =
            (self.shape().sizes().map(|size| size as u64), self.packed_bytes());
        // The activations count twice, for their prepared copy.
        let inputs = self.size.input_len() as u64;
        let tensors = inputs.saturating_mul(8).saturating_add(4 * m * n);
        let needed = tensors.saturating_add(packed * copies_to_fill(weight_mib, packed));
        let what = format!("{} with --weight-mib {weight_mib}", self.size);
        self.backend.require_memory(&what, needed, packed.saturating_add(tensors))
    }
}

#[cfg(test)]
mod tests {
    use nibblesmith_dsl::cpu::variant::Isa;
    use nibblesmith_dsl::ir::signature::Mode;

    use super::*;

    #[test]
    fn expanded_weights_may_fill_half_of_the_cache() {
        let overflows = |mode, k, variant: &str| {
            let (kernel, shape) = (&Kernel::of_format("q4_0", mode), Shape { m: 64, n: 64, k });
            let case = Case::new(kernel, Backend::Cpu(Isa::Avx2), 1, Size::Matmul(shape));
            case.overflows(variant.parse().unwrap(), 128 << 10)
        };
        assert!(overflows(Mode::F32, 4096, "avx2_3x32_expanded_k1024"));
        assert!(!overflows(Mode::F32, 4096, "avx2_3x32_expanded_k512"));
        assert!(!overflows(Mode::F32, 512, "avx2_3x32_expanded_k1024"));
        assert!(!overflows(Mode::F32, 4096, "avx2_3x32_direct_k4096"));
        assert!(!overflows(Mode::I8 { group: 32 }, 4096, "avx2_3x32_expanded_k1024"));
    }
}
