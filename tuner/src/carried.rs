//! The kernels that this program carries for machines without `rustc`.

use nibblesmith::Kernel;
use nibblesmith::formats::{Iq4Nl, Q4_0, Q4K, Q6K, Q8_0};
use nibblesmith::internal::Routines;
use nibblesmith_dsl::cpu::variant::Tile;
use nibblesmith_dsl::ir::signature::Signature;

/// The formats that commands work on if nothing names another. Only their default tiles are carried,
/// since each format adds seconds to this program's build.
pub const COMMON: [&str; 5] = ["q4_0", "q8_0", "q4_k", "q6_k", "iq4_nl"];

#[derive(Kernel)]
#[kernel(weights = [Q4_0, Q8_0, Q4K, Q6K, Iq4Nl], activations = i8)]
struct Integer;

#[derive(Kernel)]
#[kernel(weights = [Q4_0, Q8_0, Q4K, Q6K, Iq4Nl], activations = f32)]
struct Float;

/// The tile's routines, if they were compiled into this program.
pub fn routines(signature: &Signature, tile: Tile) -> Option<Routines> {
    let mut kernels = Integer::specs().iter().chain(Float::specs());
    kernels.find(|kernel| kernel.signature() == signature)?.routines(tile)
}

/// Whether the default tiles of this kernel were compiled into this program.
pub fn carries(signature: &Signature) -> bool {
    Integer::specs().iter().chain(Float::specs()).any(|kernel| kernel.signature() == signature)
}
