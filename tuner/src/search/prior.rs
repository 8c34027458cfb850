//! Guesses a CPU variant's time before anything is known, by counting its instructions.
//!
//! The unit is one vector instruction, and the work is four weights of a vector's rows. The counts
//! are rough readings of the templates: they need only put the candidates in a sensible order.

use nibblesmith_dsl::cpu::variant::{Tile, Variant as CpuVariant};
use nibblesmith_dsl::ir::numerics::{Map, QUAD};
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::hints::Hints;
use crate::problem::shape::Shape;
use crate::problem::variant::Variant;

pub const USUAL_L1_BYTES: u64 = 32 << 10;
/// Loads have ports of their own.
const LOAD: f64 = 0.5;
/// A store and a load.
const SPILL: f64 = 2.0;
const CALL: f64 = 60.0;
/// Widening, converting and scaling a sum where a scale changes.
const FOLD: f64 = 3.0;
/// Hashing the states of a quad, and adding up the parts of each hash.
const HASHING: f64 = 18.0;
/// What each doubling of a K block beyond half of the first-level cache costs.
const CACHE_MISS: f64 = 0.05;

/// Each candidate's likely ratio to the first. Those of a GPU get none.
pub fn guess(signature: &Signature, shape: Shape, candidates: &[Variant], l1_bytes: u64) -> Hints {
    let cost = |variant: &Variant| Some(cost(signature, shape, variant.cpu()?, l1_bytes as f64));
    let ratio = |variant: &Variant| Some((*variant, cost(variant)? / cost(&candidates[0])?));
    candidates.iter().filter_map(ratio).collect()
}

fn cost(signature: &Signature, shape: Shape, variant: CpuVariant, l1_bytes: f64) -> f64 {
    let (numerics, Tile { isa, m, n, expanded }) = (signature.numerics(), variant.tile);
    let count = |is_so: bool| f64::from(u8::from(is_so));
    let (rows, vectors) = (m as f64, (n / isa.lanes()) as f64);
    let is_arm = isa.architecture() == Some("aarch64");
    let has_dot = isa.has_byte_dot() || isa.features().contains(&"dotprod");
    let levels = numerics.integer_levels().unwrap_or_default();
    let range = levels.iter().max().unwrap_or(&0) - levels.iter().min().unwrap_or(&0);
    // A quad takes this many vectors once it is unpacked, and each this many to multiply.
    let (parts, multiply) = match signature.mode() {
        Mode::F32 => (4.0, 1.0),
        Mode::I16 { .. } => (2.0, 1.0 + count(!has_dot)),
        _ if has_dot => (1.0, 1.0),
        _ => (1.0 + count(range > 127), 2.0),
    };
    let is_float = signature.mode() == Mode::F32;
    let table = count(!matches!(numerics.map, Map::Linear(_) | Map::Plain(_) | Map::Computed));
    let cutting = if 8 % numerics.code_bits == 0 { 1.5 } else { 3.0 };
    let look_ups = 4.0 * numerics.decoding.codebooks().len() as f64;
    let hashing = HASHING * count(numerics.decoding.computed().is_some());
    let unpack = parts * (cutting + table + 2.0 * count(is_float)) + look_ups + hashing;
    let fold = count(!is_float) * FOLD * (QUAD as f64 / numerics.finest_group() as f64);

    // The sums, a row of weights, a broadcast and a product, then what scaling and unpacking keep.
    let kept = count(numerics.scale.small.is_some()) + count(!expanded) * (1.0 + table);
    let registers = if isa.is_avx512() || is_arm { 32.0 } else { 16.0 };
    let spilled = (rows * vectors + vectors + 2.0 + kept - registers).max(0.0);

    let depth = variant.depth.min(shape.k) as f64;
    let step = rows * vectors * (parts * multiply + fold)
        + count(!expanded) * vectors * unpack
        + LOAD * parts * (rows + vectors)
        + SPILL * spilled
        + (2.0 * rows * vectors + CALL) * QUAD as f64 / depth;
    let passes = shape.m.div_ceil(m) as f64 * step / vectors;
    if !expanded {
        return passes;
    }
    let block_bytes = (n as f64 * parts + rows) * depth;
    (passes + unpack + SPILL * parts)
        * (1.0 + CACHE_MISS * (2.0 * block_bytes / l1_bytes).log2().max(0.0))
}
