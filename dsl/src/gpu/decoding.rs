//! What each way of decoding means for the GPU layout.

use super::codebooks;
use super::layout::Layout;
use crate::ir::numerics::Decoding;

impl Layout {
    /// How kernels get the codes. It is the numerics' way, unless the layout had to store the
    /// codes in place of their indices.
    pub fn decoding(&self) -> &Decoding {
        let is_stored = self.indices.is_empty() && self.state_words == 0;
        if is_stored { &Decoding::Stored } else { &self.numerics().decoding }
    }

    /// The constant words that decoding looks up.
    pub fn decoding_table(&self) -> Vec<u32> {
        match self.decoding() {
            Decoding::Stored | Decoding::Computed(_) => Vec::new(),
            Decoding::Codebooks(all) => codebooks::table(all, self.levels.flip).0,
        }
    }

    /// The [table](Self::decoding_table) in whole vectors. A WGSL shard starts with it, since a
    /// shader has no fast constants of that size.
    pub fn shard_header(&self) -> Vec<u8> {
        let mut words = self.decoding_table();
        words.resize(words.len().next_multiple_of(4), 0);
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }
}
