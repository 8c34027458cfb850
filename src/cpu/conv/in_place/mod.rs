//! Tiles of byte products read `u8` codes with their channels last where they are.

mod classes;
pub(super) mod lines;

use super::call::Call;
use super::tiles::WIDTH;
use crate::values::element::Values;
pub(super) use classes::Classes;

/// The sums that an M block may keep in the first-level cache, unless the weights are too many to
/// read so often.
pub(super) const SUM_BYTES: usize = 24 << 10;
pub(super) const CACHED_WEIGHT_BYTES: usize = 256 << 10;
/// The columns of the widest tile.
const TILE_COLUMNS: usize = 4 * WIDTH;

/// The input, if it can be read in place.
pub(super) fn input<'a>(call: &Call<'a>) -> Option<&'a [u8]> {
    let Values::U8(codes) = call.input.values else { return None };
    call.geometry.channels_last.then_some(codes)
}
