//! Where the expander of an `i8` kernel *folds* the zero and the scale's integer into the levels.
//! That is exact, and leaves a tile nothing to do for each group.

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::numerics::{Numerics, Small};
use nibblesmith_dsl::ir::signature::ACTIVATION_MAX;

use super::digits::{Described, Digit};
use crate::engine::context;

context! {
    struct Folded {
        /// Whether the products are `i16`, for Winograd's inner product. Otherwise they are bytes.
        in_pairs: bool,
        /// What is added to make such a byte unsigned.
        bias: i32,
        /// The function from codes to whole levels.
        level: Described,
    }
}

/// `digits` is how many a direct tile multiplies, and `has_zero` whether it subtracts one in integers.
pub(super) fn describe(
    numerics: &Numerics,
    isa: Isa,
    digits: usize,
    has_zero: bool,
) -> Option<Folded> {
    let ends = |small: Option<Small>, none| small.map_or([none; 2], |it| [it.min, it.max]);
    let (zeros, smalls) =
        (ends(numerics.zero.filter(|_| has_zero), 0), ends(numerics.scale.small, 1));
    let centred =
        numerics.integer_levels()?.into_iter().flat_map(|level| zeros.map(|zero| level - zero));
    let products = Vec::from_iter(centred.flat_map(|level| smalls.map(|small| small * level)));
    let (least, greatest) = (*products.iter().min()?, *products.iter().max()?);

    // Pairs cost as many operations as two digits, and an activation is added to each.
    let in_pairs = isa == Isa::Avx2 && digits == 2;
    let fits = if in_pairs {
        greatest.max(-least) + ACTIVATION_MAX <= i16::MAX.into()
    } else {
        isa.has_byte_dot() && numerics.scale.small.is_some() && greatest - least <= u8::MAX.into()
    };
    let name = if in_pairs { "whole" } else { "stored" };
    let level = Digit::whole(numerics)?.describe(numerics, isa, false, (name, "Each level"));
    fits.then_some(Folded { in_pairs, bias: if in_pairs { 0 } else { -least }, level })
}
