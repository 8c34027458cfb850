//! One problem to time, on the hardware that it is timed on.

use std::ptr;

use anyhow::{Result, ensure};
use nibblesmith::internal::conv;
use nibblesmith_dsl::cpu::panel::PanelLayout;
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::ir::record::PANEL;

use super::hardware::Set;
use super::worker::copies_to_fill;
use crate::base::console;
use crate::base::lists::distinct;
use crate::base::memory::require_memory;
use crate::base::usage::WrongUsage;
use crate::problem::convolution::Convolution;
use crate::problem::kernel::Kernel;
use crate::problem::selection::{Activations, Selection};
use crate::problem::shape::Shape;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::source::checkpoint::ModelTensor;

pub struct Case<'a> {
    pub kernel: &'a Kernel,
    pub set: Set<'a>,
    pub threads: usize,
    /// Of a convolution, that of the matmul with as many products.
    pub shape: Shape,
    pub conv: Option<Convolution>,
    /// Real weights. Without them, synthetic ones are used.
    pub tensor: Option<ModelTensor>,
}

impl<'a> Case<'a> {
    pub fn new(kernel: &'a Kernel, set: Set<'a>, threads: usize, size: Size) -> Self {
        let (set, shape, conv) = (set.for_kernel(kernel), size.shape(), size.conv());
        Self { kernel, set, threads, shape, conv, tensor: None }
    }

    /// Every combination that the flags ask for. Cases that share weights are neighbours.
    pub fn all(
        kernels: &'a [Kernel],
        selection: &Selection,
        sets: &[Set<'a>],
        threads: &[usize],
    ) -> Result<Vec<Self>> {
        let mut cases = Vec::new();
        for (kernel, mut sizes) in kernels.iter().zip(Size::asked(kernels, selection)?) {
            if !selection.has_sizes() {
                sizes = Size::usual(kernel);
            }
            for set in distinct(sets.iter().map(|set| set.for_kernel(kernel))) {
                for &size in &sizes {
                    cases.extend(
                        threads.iter().map(|&threads| Self::new(kernel, set, threads, size)),
                    );
                }
            }
        }
        for case in cases.extract_if(.., |case| case.set.gpu().is_some() && !case.has_variants()) {
            let size = case.size();
            console::note(format_args!(
                "note: {size} is depthwise, which a GPU has no variants of"
            ));
        }
        ensure!(!cases.is_empty(), WrongUsage("that leaves no problem to work on".into()));
        Ok(cases)
    }

    pub fn size(&self) -> Size {
        self.conv.map_or(Size::Matmul(self.shape), Size::Conv)
    }

    /// Some convolutions have one fixed kernel.
    pub fn has_variants(&self) -> bool {
        self.conv.is_none_or(|Convolution(geometry)| match self.set {
            Set::Cpu(isa) => conv::has_variants(&self.kernel.signature, isa, &geometry.filter),
            Set::Gpu(..) => !geometry.filter.is_depthwise(),
        })
    }

    /// What runs if `variant` is chosen.
    pub fn name_of(&self, variant: Variant) -> String {
        if self.has_variants() { variant.to_string() } else { format!("{}_fixed", self.set.name()) }
    }

    pub fn default_variant(&self) -> Variant {
        match self.set {
            Set::Cpu(isa) => Variant::Cpu(self.kernel.space(isa).default_for(self.shape.m)),
            Set::Gpu(..) => self.candidates()[0],
        }
    }

    /// The variants worth timing, the default first.
    pub fn candidates(&self) -> Vec<Variant> {
        match self.set {
            Set::Cpu(_) if !self.has_variants() => vec![self.default_variant()],
            Set::Cpu(isa) => self
                .kernel
                .space(isa)
                .candidates(self.shape.m)
                .into_iter()
                .map(Variant::Cpu)
                .collect(),
            Set::Gpu(gpu, input) => gpu
                .candidates(&self.kernel.signature, input, self.size().key())
                .into_iter()
                .map(Variant::Gpu)
                .collect(),
        }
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
        // The driver cuts K into even slabs.
        let slab = self.shape.k / self.shape.k.div_ceil(variant.depth);
        (variant.tile.n * slab * bytes) as u64 > cache_bytes / 2
    }

    /// In proportion to the time of a call. Below four rows, reading the weights takes the time.
    pub fn cost(&self) -> f64 {
        self.shape.multiply_adds() * (4.0 / self.shape.m as f64).max(1.0)
    }

    pub fn shares_weights_with(&self, other: &Self) -> bool {
        ptr::eq(self.kernel, other.kernel)
            && (self.set == other.set || self.set.gpu().is_some())
            && (self.shape.n, self.shape.k, self.conv) == (other.shape.n, other.shape.k, other.conv)
    }

    /// About the size of one copy of its weights.
    pub fn packed_bytes(&self) -> u64 {
        let panel_bytes = match self.set {
            Set::Cpu(_) => {
                let blocks = self.shape.k.div_ceil(self.kernel.block());
                PanelLayout::new(&self.kernel.signature).bytes_of(blocks) as u64
            }
            Set::Gpu(..) => Layout::new(&self.kernel.signature).panel_bytes(self.shape.k),
        };
        self.shape.n.div_ceil(PANEL) as u64 * panel_bytes
    }

    /// Refuses at once what would otherwise end in the system killing a process.
    pub fn require_memory(&self, weight_mib: u64) -> Result<()> {
        let ([m, n, k], packed) = (self.shape.sizes().map(|size| size as u64), self.packed_bytes());
        // The activations count twice, for their prepared copy.
        let inputs = self.conv.map_or(m * k, |conv| conv.0.input_len() as u64);
        let tensors = inputs.saturating_mul(8).saturating_add(4 * m * n);
        let needed = tensors.saturating_add(packed * copies_to_fill(weight_mib, packed));
        let what = format!("{} with --weight-mib {weight_mib}", self.size());
        let Some(gpu) = self.set.gpu() else { return require_memory(&what, needed) };
        require_memory(&what, if gpu.software { needed } else { packed + tensors })?;
        gpu.require_memory(&what, needed)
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
            let case = Case::new(kernel, Set::Cpu(Isa::Avx2), 1, Size::Matmul(shape));
            case.overflows(variant.parse().unwrap(), 128 << 10)
        };
        assert!(overflows(Mode::F32, 4096, "avx2_3x32_expanded_k1024"));
        assert!(!overflows(Mode::F32, 4096, "avx2_3x32_expanded_k512"));
        assert!(!overflows(Mode::F32, 512, "avx2_3x32_expanded_k1024"));
        assert!(!overflows(Mode::F32, 4096, "avx2_3x32_direct_k4096"));
        assert!(!overflows(Mode::I8 { group: 32 }, 4096, "avx2_3x32_expanded_k1024"));
    }
}
