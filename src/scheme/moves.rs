//! Moving bits between words, for a panel's rows side by side.
//!
//! Nearly all that readers and packers do is such a move, and it is the same for every row. So they
//! list their moves once, and the one loop here makes them with whole vectors. No scheme has code
//! of its own.

use std::sync::LazyLock;

use crate::sys::settings;
use crate::sys::vectors::Vectors;

/// Words that are each put together from bits of other words.
#[derive(Default, PartialEq)]
pub(crate) struct Moves {
    targets: Vec<Target>,
    /// The moves of each target in turn.
    moves: Vec<Move>,
}

/// A word that is `flip`, XOR its moves.
#[derive(Clone, Copy, PartialEq)]
struct Target {
    word: u32,
    flip: u32,
    moves: u32,
}

/// Bits of one word that travel the same distance.
#[derive(Clone, Copy, PartialEq)]
struct Move {
    word: u32,
    /// To the right.
    rotation: u32,
    /// The bits that are kept after the rotation.
    mask: u32,
}

impl Moves {
    /// Starts the next target, as `flip`.
    pub fn target(&mut self, word: usize, flip: u32) {
        self.targets.push(Target { word: word as u32, flip, moves: 0 });
    }

    /// Adds bits of `word` to the last target. They travel as far as `from` is from `to`, and `mask`
    /// has them where they arrive.
    pub fn add(&mut self, word: usize, from: u32, to: u32, mask: u32) {
        let (word, rotation) = (word as u32, from.wrapping_sub(to) % u32::BITS);
        let target = self.targets.last_mut().expect("a move has a target");
        let mut own = self.moves.iter_mut().rev().take(target.moves as usize);
        match own.find(|known| (known.word, known.rotation) == (word, rotation)) {
            Some(known) => known.mask ^= mask,
            None => {
                self.moves.push(Move { word, rotation, mask });
                target.moves += 1;
            }
        }
    }

    /// Adds `width` neighbouring bits to the last target. They do not pass the end of either word.
    pub fn add_bits(&mut self, word: usize, from: u32, to: u32, width: u32) {
        self.add(word, from, to, u32::MAX >> (u32::BITS - width) << to);
    }

    /// The value of each target in turn, for one row whose words `source` gives.
    pub fn values(&self, source: impl Fn(usize) -> u32) -> impl Iterator<Item = u32> {
        let mut moves = self.moves.iter();
        self.targets.iter().map(move |target| {
            let own = moves.by_ref().take(target.moves as usize);
            own.fold(target.flip, |bits, it| {
                bits ^ source(it.word as usize).rotate_right(it.rotation) & it.mask
            })
        })
    }

    /// Writes each target in `to`.
    #[inline]
    pub fn write<const LANES: usize>(&self, from: &[[u32; LANES]], to: &mut [[u32; LANES]]) {
        self.run::<LANES, false>(from, to);
    }

    /// Like [`write`](Self::write), but flips the bits that `to` already has.
    #[inline]
    pub fn merge<const LANES: usize>(&self, from: &[[u32; LANES]], to: &mut [[u32; LANES]]) {
        self.run::<LANES, true>(from, to);
    }

    #[inline(always)]
    fn run<const LANES: usize, const MERGES: bool>(
        &self,
        from: &[[u32; LANES]],
        to: &mut [[u32; LANES]],
    ) {
        if self.targets.is_empty() {
            return;
        }
        vectors().run(
            #[inline(always)]
            move || {
                let mut moves = &self.moves[..];
                for target in &self.targets {
                    let own = moves.split_off(..target.moves as usize).expect("each has its moves");
                    let (mut bits, out) = ([target.flip; LANES], &mut to[target.word as usize]);
                    for &Move { word, rotation, mask } in own {
                        let source = &from[word as usize];
                        for_lanes!(lane in LANES => bits[lane] ^= source[lane].rotate_right(rotation) & mask);
                    }
                    if MERGES {
                        for_lanes!(lane in LANES => bits[lane] ^= out[lane]);
                    }
                    *out = bits;
                }
            },
        );
    }
}

/// Runs a statement for each lane. An iterator is slow in an unoptimized build.
macro_rules! for_lanes {
    ($lane:ident in $lanes:expr => $body:expr) => {{
        let mut $lane = 0;
        while $lane < $lanes {
            $body;
            $lane += 1;
        }
    }};
}
pub(crate) use for_lanes;

/// The vectors for packing. An instruction set that is misnamed is an error only for CPU kernels.
#[inline]
pub(crate) fn vectors() -> Vectors {
    static VECTORS: LazyLock<Vectors> =
        LazyLock::new(|| settings::active_isa().map_or(Vectors::Plain, Vectors::of));
    *VECTORS
}

/// Replaces each index by its entry. The length of `table` is a power of two.
// Not inlined into vector code, whose gathers are slower than plain loads on many processors.
#[inline(never)]
pub(crate) fn look_up<const LANES: usize>(
    table: &[u32],
    indices: &[[u32; LANES]],
    entries: &mut [[u32; LANES]],
) {
    let last = table.len().checked_sub(1).expect("a table has entries");
    for (entries, indices) in entries.iter_mut().zip(indices) {
        for_lanes!(lane in LANES => entries[lane] = table[indices[lane] as usize & last]);
    }
}

/// Puts the little-endian words at the start of `bytes` into one lane, each shifted to the right.
/// Missing bytes are zero.
#[inline(always)]
pub(crate) fn load_lane<const LANES: usize>(
    bytes: &[u8],
    shift: u32,
    lane: usize,
    words: &mut [[u32; LANES]],
) {
    let (whole, rest) = bytes.as_chunks();
    for (words, word) in words.iter_mut().zip(whole) {
        words[lane] = u32::from_le_bytes(*word) >> shift;
    }
    if let Some([last, beyond @ ..]) = words.get_mut(whole.len()..) {
        last[lane] = rest.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte)) >> shift;
        beyond.iter_mut().for_each(|words| words[lane] = 0);
    }
}
