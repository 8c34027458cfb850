//! SciPy's Hadamard matrices, on either side of weights that are the identity.

use nibblesmith::formats::F32;
use nibblesmith::{Kernel, Transform};

use crate::case::Case;

#[derive(Kernel)]
#[kernel(weights = F32)]
#[tiling(m = 1)]
struct Linear;

pub fn check(case: &Case) {
    assert_eq!(case.op, "hadamard");
    let (x, k) = (case.tensor("x").elements(f32::from_le_bytes), case.tensor("x").shape[1]);
    let u = case.optional("u").map(|u| Vec::from_iter(u.numbers().iter().map(|&u| u as f32)));
    let block = case.params["block"].as_u64().unwrap() as usize;
    let mut identity = vec![0; 4 * k * k];
    for row in 0..k {
        identity[4 * row * (k + 1)..][..4].copy_from_slice(&1.0_f32.to_le_bytes());
    }
    let with_u = u.as_ref().map_or(Transform::new(), |u| Transform::new().input_vector(u));
    for transform in [with_u.clone().input_hadamard(block), with_u.output_hadamard(block)] {
        let mut y = vec![f32::NAN; x.len()];
        let w = Linear::pack_transformed(&identity, &transform, [k, k]).unwrap();
        w.matmul(&x, &mut y).unwrap();
        case.expect("out", y);
    }
}
