//! Every tile that a derived kernel compiles equals the reference, under every way in which
//! the driver cuts a product up.

use fastrand::Rng;
use nibblesmith::internal::{KernelSpec, active_isa, missing_features};
use nibblesmith::{Kernel, formats};
use nibblesmith_check::cpu::Problem;
use nibblesmith_check::inputs::Fill;
use nibblesmith_check::report_skip;
use nibblesmith_dsl::cpu::variant::{Isa, Variant};

macro_rules! default_tiles {
    ($($test:ident: $scheme:ident, $mode:ident;)*) => {$(
        #[test]
        fn $test() {
            #[derive(Kernel)]
            #[kernel(weights = formats::$scheme, activations = $mode)]
            struct Tested;
            check_default_tiles(Tested::spec());
        }
    )*};
}

default_tiles! {
    q4_0_i8: Q4_0, i8;
    q8_0_i8: Q8_0, i8;
    q4_k_i8: Q4K, i8;
    q6_k_i8: Q6K, i8;
    iq4_nl_i8: Iq4Nl, i8;
    q4_0_f32: Q4_0, f32;
    q8_0_f32: Q8_0, f32;
    q4_k_f32: Q4K, f32;
    q6_k_f32: Q6K, f32;
    iq4_nl_f32: Iq4Nl, f32;
}

fn check_default_tiles(spec: &KernelSpec) {
    let (mut rng, block) = (Rng::with_seed(1), spec.signature().numerics().block);
    for isa in Isa::native() {
        if !missing_features(isa).is_empty() {
            report_skip(isa, "");
            continue;
        }
        for tile in spec.space(isa).default_tiles() {
            let shapes =
                [[tile.m + 1, tile.n + 1], [tile.m.max(2) - 1, tile.n - 1], [tile.m, tile.n]];
            for ([m, n], fill) in shapes.into_iter().zip(Fill::ALL) {
                let problem = Problem::new(spec.signature(), [m, n, 3 * block], fill, &mut rng);
                // SAFETY: the kernel's own routines, for a set that was detected.
                unsafe {
                    problem.assert(
                        Variant { tile, depth: 2 * block },
                        &spec.routines(tile).unwrap(),
                        2,
                    )
                };
            }
        }
    }
}

#[derive(Kernel)]
#[kernel(weights = formats::Q4_0, activations = i8)]
struct Linear;

fn check_default(shape: [usize; 3], thread_counts: &[usize]) {
    let problem =
        Problem::new(Linear::spec().signature(), shape, Fill::Random, &mut Rng::with_seed(2));
    let variant = Linear::spec().space(active_isa().unwrap()).default_for(shape[0]);
    for &threads in thread_counts {
        // SAFETY: the kernel's own routines, for the active set.
        unsafe {
            problem.assert(variant, &Linear::spec().routines(variant.tile).unwrap(), threads)
        };
    }
}

#[test]
fn tasks_neither_skip_nor_split_a_panel() {
    for shape in [[1, 16, 4096], [1, 24, 8192], [3, 177, 1024], [40, 24, 512]] {
        check_default(shape, &[1, 2, 3, 5, 7, 16, 64]);
    }
}

#[test]
fn tall_and_narrow_products_stay_within_their_scratch() {
    check_default([2048, 4, 32], &[1, 3]);
}

#[test]
fn wide_n_blocks_and_several_k_blocks() {
    check_default([41, 150, 4096 + 32], &[1, 2]);
}

#[test]
fn several_passes() {
    // The codes alone are more than the 8 MiB of a pass.
    check_default([2051, 1, 4096], &[2]);
}

#[test]
fn a_depth_that_is_no_multiple_of_the_block_cuts_none() {
    let spec = Linear::spec();
    let problem = Problem::new(spec.signature(), [7, 17, 96], Fill::Random, &mut Rng::with_seed(3));
    for tile in spec.space(active_isa().unwrap()).default_tiles() {
        for depth in [1, 24, 48, 95] {
            // SAFETY: the kernel's own routines, for the active set.
            unsafe { problem.assert(Variant { tile, depth }, &spec.routines(tile).unwrap(), 1) };
        }
    }
}
