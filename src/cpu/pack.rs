//! From a kernel's spec and a matrix's records to packed weights.

use nibblesmith_dsl::ir::record::PANEL;

use super::panels::Panels;
use super::tensor_scales::TensorScales;
use crate::scheme::records::Records;
use crate::spec::KernelSpec;
use crate::spec::load::Load;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{ErrorKind, Packed, Result};

/// Bounds the memory that a shape without weights can ask for.
const MAX_EXPERTS: usize = 1 << 16;

impl KernelSpec {
    /// Packs `records`, which have its numerics.
    pub fn pack(&'static self, records: &Records) -> Result<Packed> {
        let isa = self.cpu()?;
        let panels = Panels::pack_records(self.signature(), records)?;
        Packed::new(self, isa, panels)
    }

    pub(crate) fn pack_experts(
        &'static self,
        bytes: &[u8],
        [count, n, k]: [usize; 3],
    ) -> Result<Vec<Packed>> {
        check_count(count)?;
        let too_many = || {
            ErrorKind::TooLarge
                .error(format!("{count} experts of {n} rows are too many to address"))
        };
        let all = self.open(bytes, [count.checked_mul(n).ok_or_else(too_many)?, k])?;
        if !n.is_multiple_of(PANEL) {
            let len = bytes.len() / count;
            let one = |index: usize| self.pack(&self.open(&bytes[index * len..][..len], [n, k])?);
            return memory::try_collect((0..count).map(one), "the experts");
        }
        self.pack(&all)?.split(count, n)
    }
}

impl Load<'_> {
    pub(crate) fn pack(&self) -> Result<Packed> {
        let mut packed = self.all(KernelSpec::pack)?;
        packed.panels.tensor_scales = TensorScales::new(&self.tensor_scales(), packed.panels.n);
        Ok(packed)
    }

    pub(crate) fn pack_experts(&self) -> Result<Vec<Packed>> {
        let (count, [n, _]) = (self.selection.count(), self.selection.shape());
        check_count(count)?;
        if self.selection.is_one_run_of_rows() && n.is_multiple_of(PANEL) {
            return self.pack()?.split(count, n);
        }
        let mut experts = memory::reserved(count, "the experts")?;
        self.each(&mut |spec, records| spec.pack(records).map(|packed| experts.push(packed)))?;
        Ok(experts)
    }
}

impl Packed {
    /// `count` matrices of `n` rows, which are whole panels, in the same memory. One expert is often
    /// too small for huge pages, and to keep every thread busy while it is packed.
    fn split(self, count: usize, n: usize) -> Result<Vec<Self>> {
        let (spec, all) = (self.selector.spec, self.panels);
        let selector = Self::new(spec, spec.cpu()?, all.part(0..n))?.selector;
        let one = |index| Self {
            panels: all.part(index * n..(index + 1) * n),
            selector: selector.clone(),
        };
        memory::collect((0..count).map(one), "the experts")
    }
}

fn check_count(count: usize) -> Result<()> {
    ensure!(
        (1..=MAX_EXPERTS).contains(&count),
        TooLarge,
        "a layer has 1 to {MAX_EXPERTS} experts, not {count}"
    );
    Ok(())
}
