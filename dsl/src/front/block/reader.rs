//! From the stored bits of a value to the moves that gather them.

use std::collections::BTreeMap;

use crate::front::formula::scope::Bit;
pub use crate::ir::reader::*;
pub use crate::ir::types::Number;

impl Gather {
    pub(super) fn new(bits: &[Bit], block_bytes: usize) -> Self {
        let (mut by_distance, mut flip) = (BTreeMap::<isize, Vec<Move>>::new(), 0);
        for (place, &bit) in bits.iter().enumerate() {
            flip |= u32::from(bit.is_inverted()) << place;
            for at in bit.sources() {
                let moves = by_distance.entry(at as isize - place as isize).or_default();
                match moves.last_mut() {
                    Some(last) if at / 8 < last.byte + LOAD_BYTES => last.mask |= 1 << place,
                    _ => {
                        let byte = (at / 8).min(block_bytes.saturating_sub(LOAD_BYTES));
                        let shift = (at - 8 * byte) as i32 - place as i32;
                        moves.push(Move { byte, shift, mask: 1 << place });
                    }
                }
            }
        }
        Self { moves: by_distance.into_values().flatten().collect(), flip }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moves(sources: impl Iterator<Item = Option<usize>>, block_bytes: usize) -> Vec<Move> {
        let bit = |at: Option<usize>| {
            at.map_or(Bit::Constant(false), |at| Bit::Stored { at, inverted: false })
        };
        Gather::new(&sources.map(bit).collect::<Vec<_>>(), block_bytes).moves
    }

    #[test]
    fn the_high_nibbles_of_four_bytes_take_one_move() {
        let nibbles = (0..32).map(|place| (place % 8 < 4).then_some(20 + place));
        assert_eq!(moves(nibbles, 18), [Move { byte: 2, shift: 4, mask: 0x0f0f_0f0f }]);
    }

    #[test]
    fn bits_that_span_five_bytes_take_two_loads_within_the_block() {
        assert_eq!(
            moves((4..36).map(Some), 5),
            [
                Move { byte: 0, shift: 4, mask: 0x0fff_ffff },
                Move { byte: 1, shift: -4, mask: 0xf000_0000 }
            ]
        );
    }
}
