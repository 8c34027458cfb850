//! From a kernel's spec and a matrix's records to packed weights.

use nibblesmith_dsl::ir::record::PANEL;

use super::panels::Panels;
use crate::scheme::records::Records;
use crate::spec::KernelSpec;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{ErrorKind, Packed, Result};

/// Bounds the memory that a shape without weights can ask for.
const MAX_EXPERTS: usize = 1 << 16;

impl KernelSpec {
    pub(crate) fn pack(&'static self, records: &Records) -> Result<Packed> {
        let isa = self.cpu()?;
        let panels = Panels::pack_records(self.signature(), records)?;
        Packed::new(self, isa, panels)
    }

    pub(crate) fn pack_experts(
        &'static self,
        bytes: &[u8],
        [count, n, k]: [usize; 3],
    ) -> Result<Vec<Packed>> {
        ensure!(
            (1..=MAX_EXPERTS).contains(&count),
            TooLarge,
            "a layer has 1 to {MAX_EXPERTS} experts, not {count}"
        );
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
        // One expert is often too small for huge pages, and to keep every thread busy.
        let (all, isa) = (self.pack(&all)?.panels, self.cpu()?);
        let selector = Packed::new(self, isa, all.part(0..n))?.selector;
        let one = |index| Packed {
            panels: all.part(index * n..(index + 1) * n),
            selector: selector.clone(),
        };
        memory::collect((0..count).map(one), "the experts")
    }
}
