//! Copies of the codebooks in shared memory, which keep the lanes of a warp out of each other's banks.

use super::{Scaling, Tile};
use crate::gpu::Problem;
use crate::gpu::layout::{Layout, VECTOR_BYTES};

const BANKS: usize = 32;
/// Fewer than 8 copies would save under a tenth of the passes that one takes.
const COPIES: [usize; 3] = [32, 16, 8];
/// What the driver takes of a multiprocessor's shared memory for each block, and its unit for the rest.
pub(super) const RESERVED_SHARED_BYTES: usize = 1024;
const SHARED_UNIT: usize = 128;

/// A codebook in dynamic shared memory, with a nibble for each code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedBook {
    /// The words of one copy.
    pub words: usize,
    /// How often each word is there, side by side. With 32, each lane has a bank of its own.
    pub copies: usize,
}

impl SharedBook {
    /// The size of all its copies, in whole vectors.
    pub fn bytes(&self) -> usize {
        (4 * self.words * self.copies).next_multiple_of(VECTOR_BYTES)
    }

    /// One copy of each codebook, if they are small. A tile that keeps them must have room for that.
    fn singles(layout: &Layout) -> Vec<Self> {
        let words = Scaling::nibble_words(layout).into_iter().flatten();
        words.map(|words| Self { words, copies: 1 }).collect()
    }

    pub(super) fn least_bytes(layout: &Layout) -> usize {
        Self::singles(layout).iter().map(Self::bytes).sum()
    }
}

impl Tile {
    /// The codebooks that follow its own dynamic shared memory. They get as many copies as fit
    /// without crowding out the blocks that should share a multiprocessor, the smallest book first.
    pub fn shared_books(self, problem: &Problem) -> Vec<SharedBook> {
        let (layout, limit) = (problem.layout, problem.target.shared_bytes);
        let (wanted_blocks, limit) = match self {
            Self::Gemv(tile) if tile.feed.is_direct => {
                (tile.blocks(), limit.saturating_sub(super::gemv::JOINT_SHARED_BYTES))
            }
            Self::Mma(tile) if tile.is_scaled() => (tile.scaled_blocks(), limit),
            Self::Wgmma(tile) => (tile.blocks(layout), limit),
            _ => return Vec::new(),
        };
        let processor = limit.saturating_add(RESERVED_SHARED_BYTES);
        let own = self.family().shared_bytes(layout, problem.input) + RESERVED_SHARED_BYTES;
        let share = processor / (processor / own).clamp(1, wanted_blocks);
        let mut spare = (share - share % SHARED_UNIT).saturating_sub(own);

        let mut books = SharedBook::singles(layout);
        let mut conflicting = Vec::from_iter(books.iter_mut().filter(|book| book.words > BANKS));
        crate::sort_by(&mut conflicting, |a, b| a.words.cmp(&b.words));
        for book in conflicting {
            spare += book.bytes();
            let sizes = COPIES.map(|copies| SharedBook { copies, ..*book });
            *book = sizes.into_iter().find(|it| it.bytes() <= spare).unwrap_or(*book);
            spare -= book.bytes();
        }
        books
    }
}
