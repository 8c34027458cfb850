//! The harness of transforms. A seeded case is a product and its dequantizing, or an engine's call.

use anyhow::{Error, Result};
use fastrand::Rng;
use nibblesmith::gpu::{Backend, Element};
use nibblesmith_dsl::gpu::ELEMENTS;
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::signature::Signature;

use super::matmul::{Case, Reference};
use super::{Device, engines, kernel};
use crate::inputs::{Fill, Inputs};
use crate::weights::{ordered_matrix, random_transform, shuffled_columns};
use crate::within;

const Q4_0: &str = "block=32 bits=4 map=linear:-8 scale=f16/32";

/// A mode, M, N and K, the two Hadamard blocks, and whether columns are gathered.
const PRODUCTS: [(&str, [usize; 3], [usize; 2], bool); 8] = [
    ("i8/32", [1, 256, 384], [128, 128], false),
    ("f32", [35, 384, 256], [128, 128], false),
    // Groups of activations that are longer than a warp's places, and that lie across them.
    ("i8/256", [2, 19, 2048], [1024, 1], false),
    ("i8/96", [9, 24, 288], [32, 8], false),
    ("i8/32", [3, 1024, 96], [16, 512], true),
    ("f32", [2, 33, 160], [1, 1], true),
    ("i8/256", [12, 70, 1184], [2, 2], false),
    ("f32", [130, 128, 512], [512, 64], false),
];

/// So many seeds in a row have every kind of case.
pub const KINDS: usize = PRODUCTS.len() + engines::KINDS;

/// Runs the case with this seed.
pub fn check(device: &mut impl Device, seed: usize) -> Result<()> {
    let (round, kind) = (seed / KINDS, seed % KINDS);
    let Some(&(mode, [m, n, k], blocks, gathers)) = PRODUCTS.get(kind) else {
        return engines::check_transformed(device, round * engines::KINDS + kind - PRODUCTS.len());
    };
    let signature: Signature = format!("{Q4_0} activations={mode}").parse().map_err(Error::msg)?;
    let (rng, plain) =
        (&mut Rng::with_seed(seed as u64), ordered_matrix(signature.numerics(), [n, k], 1));
    let mut transform = random_transform(signature.mode(), [n, k], blocks, rng);
    match (kind + round) % 4 {
        2 => transform.output.vector = None,
        3 if kind == 3 => (transform.input.vector, transform.output.vector) = (None, None),
        1 => {
            transform.order =
                Some(shuffled_columns(k, 1, rng).into_iter().filter(|&it| it < k as u32).collect())
        }
        _ => {}
    }
    let columns = gathers.then(|| shuffled_columns(k, 32, rng));
    let matrix = Matrix { transform, columns, tensor_scale: 0.7, ..plain };
    let inputs = Inputs::of(&signature, m, matrix, Fill::Random, rng);
    let (input, mut target) = (ELEMENTS[(kind + round) % ELEMENTS.len()], device.target().clone());
    if target.backend() == Backend::Wgsl && matches!(kind, 3 | 6) {
        // Weights take several shards, and rows several batches.
        target = target.binding_bytes(32 * k + 512);
    }
    let reference = Reference::new(&inputs, input);
    let case =
        Case::of(&kernel(&signature, Default::default()), &target, reference, inputs.weights)?;
    let case = Case { gap: kind % 2 * 3, ..case };
    let output = if kind % 3 == 1 { Element::Bf16 } else { Element::F32 };
    let outcome = case.check(device, output).and_then(|_| case.check_dequantize(device, output));
    outcome.map_err(within(format!(
        "in transform {seed} ({mode}, {m}x{n}x{k}, {input}, blocks of {blocks:?})"
    )))
}
