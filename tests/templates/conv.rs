//! The tiles of convolutions, for the sets that this processor lacks too.

#[allow(dead_code, reason = "the tests of convolutions use the rest")]
#[path = "../conv/random.rs"]
mod random;

use fastrand::Rng;
use nibblesmith::Context;
use nibblesmith::internal::conv::{Tiles, Weights, run};
use nibblesmith::internal::{Routines, Words, missing_features};
use nibblesmith_dsl::cpu::variant::{Isa, Variant};
use nibblesmith_dsl::ir::conv::{Integers, decode, reference};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::signature::{Mode, Signature};
use nibblesmith_templates::conv::{SETS, modules};
use random::{Family, assert_same, bytes, draw, floats};

#[test]
fn the_tiles_of_every_set_give_the_reference() {
    if !missing_features(Isa::Avx2).is_empty() {
        return crate::report_skip(Isa::Avx2, "");
    }
    let (folder, rng) = (tempfile::tempdir().unwrap(), &mut Rng::with_seed(0));
    let tiles = crate::load("the tiles of convolutions", &library(), 1, folder.path());
    let variant: Variant = "portable_1x16_direct_k64".parse().unwrap();
    for mode in ["quantized", "f32"] {
        let signature = format!("block=4 bits=8 map=linear:-128 scale=f32/4 activations={mode}");
        let (signature, folder): (Signature, _) =
            (signature.parse().unwrap(), tempfile::tempdir().unwrap());
        let matmul = crate::compile(&signature, &[variant.tile], 0, folder.path());
        for family in
            [Family::Shallow, Family::Depthwise, Family::Transposed, Family::Sliding].repeat(3)
        {
            let geometry = draw(family, 1, rng).geometry;
            let matrix = Matrix::new(geometry.filter.matrix());
            let blocks = matrix.k.div_ceil(4);
            let (codes, scales) = (bytes(4 * matrix.n * blocks, rng), floats(matrix.n, rng));
            let read = |row: usize, block: usize, lane: usize, words: &mut [Words]| {
                words[0][lane] = u32::from_le_bytes(codes.as_chunks().0[row * blocks + block]);
                words[1][lane] = scales[row].to_bits();
            };
            let x: Vec<i8> = bytes(geometry.input_len(), rng).iter().map(|x| *x as i8).collect();
            let real: Vec<f32> = x.iter().map(|x| (*x).into()).collect();
            let expected = if signature.mode() == Mode::F32 {
                reference::floats(&geometry, &real, &decode(signature.numerics(), &matrix, read))
            } else {
                let weights = Integers::new(signature.numerics(), &matrix, read).unwrap();
                let x: Vec<i32> = x.iter().map(|x| (*x).into()).collect();
                reference::integers(&geometry, &x, 1.0, &weights)
            };
            for isa in sets() {
                let (context, mut y) = (&mut Context::new(), vec![f32::NAN; expected.len()]);
                // SAFETY: the libraries export these types under these names, for this signature,
                // with intrinsics that are either present or emulated.
                let done = unsafe {
                    let tiles = Tiles::of(isa, **tiles.get::<*const _>(isa.name()).unwrap());
                    let routines = &**matmul
                        .get::<*const Routines>(variant.tile.to_string().as_str())
                        .unwrap();
                    let w = Weights::pack_for(tiles, geometry.filter, (&signature, &matrix, &read))
                        .unwrap();
                    match signature.mode() {
                        Mode::F32 => run(context, &w, &geometry, variant, routines, &real, &mut y),
                        _ => run(context, &w, &geometry, variant, routines, &x, &mut y),
                    }
                };
                done.unwrap();
                assert_same(&y, &expected, (isa, mode, geometry));
            }
        }
    }
}

fn sets() -> impl Iterator<Item = Isa> {
    Isa::native().filter(|isa| SETS.contains(isa))
}

/// A crate that exports each set's routines under its name, with the runtime's `Job`.
fn library() -> String {
    let job = include_str!("../../src/cpu/conv/job.rs");
    let exports = sets().map(|isa| {
        format!(
            "#[unsafe(export_name = \"{isa}\")] pub static {}: [unsafe extern \"C\" fn(&Job); 6] = \
             [{isa}::integers, {isa}::integers_in_runs, {isa}::floats, {isa}::depthwise, \
             {isa}::depthwise_codes, {isa}::depthwise_3x3];\n",
            isa.name().to_uppercase()
        )
    });
    format!("mod job {{\n{job}}}\nuse job::*;\n{}{}", String::from_iter(exports), modules())
}
