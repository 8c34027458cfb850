//! The programs of experts, of gated products and of several products at once.

use nibblesmith::formats::{Mxfp4, Q4K, Q6K};
use nibblesmith::gpu::{Element, Experts, Fused, Matmul, Plan, Target, Tensor};
use nibblesmith::internal::cuda::nvrtc_version;
use nibblesmith::{Epilogue, Format, Transform};

use super::{K, fault};

#[derive(nibblesmith::Kernel)]
#[kernel(weights = [Q4K, Q6K, Mxfp4], activations = i8, backends = cuda)]
struct Integers;

#[derive(nibblesmith::Kernel)]
#[kernel(weights = [Q4K, Q6K, Mxfp4], backends = cuda)]
struct Floats;

#[derive(Epilogue)]
#[epilogue(silu(acc + bias[n]))]
struct Gate<'a> {
    bias: &'a [f32],
}

fn tensor(len: usize) -> Tensor<()> {
    Tensor::new((), Element::Bf16, len)
}

/// Q, K and V, and a gated product, on `m` rows.
fn dense<L: nibblesmith::Kernel>(target: &Target, m: usize) -> Vec<Plan> {
    let matrix = |format, n| Matmul::new_as::<L>(format, target, [n, K]).unwrap();
    let (q, k, v, gate) =
        (matrix("q4_k", K), matrix("q4_k", 1024), matrix("q6_k", 1024), matrix("q4_k", 14336));
    let (x, narrow, none) = (&tensor(m * K), &tensor(m * 1024), &Fused::none());
    let each = Matmul::plan_each(x, &[(&q, none, x), (&k, none, narrow), (&v, none, narrow)]);
    let gated = Matmul::plan_gated(
        x,
        (&gate, &Gate::on_gpu(tensor(14336))),
        (&gate, none),
        &tensor(m * 14336),
    );
    [each.unwrap(), gated.unwrap()].concat()
}

/// A gated product and a plain one, on 16 experts that each get about `rows` rows.
fn experts<L: nibblesmith::Kernel>(
    target: &Target,
    (format, block_bytes): (&str, usize),
    rows: usize,
) -> Vec<Plan> {
    let (shape @ [count, n, k], m) = ([16, 256, 256], 16 * rows);
    let bytes = vec![0; count * n * block_bytes];
    let (w, _) = &Experts::with_weights_as::<L>(format, target, &bytes, shape).unwrap();
    let (choices, x, y) = (&Tensor::new((), Element::U32, m), &tensor(m / 8 * k), &tensor(m * n));
    let (gate, none) = (&Gate::on_gpu(tensor(count * n)), &Fused::none());
    let gated = Experts::plan_gated(choices, x, (w, gate), (w, none), y).unwrap();
    [gated, vec![w.plan(choices, x, none, y).unwrap()]].concat()
}

/// A product and the dequantizing of a matrix with a transform on both sides.
fn transformed<L: nibblesmith::Kernel>(target: &Target, m: usize, block: usize) -> Vec<Plan> {
    let (shape @ [n, k], ones) = ([128, 1024], [1.0; 1024]);
    let input = Transform::new().input_vector(&ones).input_hadamard(block);
    let transform = input.output_hadamard(128).output_vector(&ones[..n]);
    let weights = (Format::from("q4_k"), &vec![0; n * k / 256 * 144]);
    let (w, _) = Matmul::with_transformed::<L>(target, weights, &transform, shape).unwrap();
    let product = w.plan(&tensor(m * k), &Gate::on_gpu(tensor(n)), &tensor(m * n));
    vec![product.unwrap(), w.plan_dequantize(&tensor(n * k)).unwrap()]
}

/// The two architectures take turns. `NIBBLESMITH_TEST_ALL=1` gives both every program, of more sizes.
#[test]
fn they_do_not_spill() {
    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    let all = std::env::var_os("NIBBLESMITH_TEST_ALL").is_some();
    // On few multiprocessors, these small experts get the tiles of large ones.
    let (target, few) = (&Target::cuda(), &Target::cuda().processors(8));
    let [q4_k, q6_k, mxfp4] = [("q4_k", 144), ("q6_k", 210), ("mxfp4", 8 * 17)];
    let mut plans = vec![
        dense::<Integers>(target, 1),
        dense::<Floats>(target, 16),
        experts::<Integers>(few, q4_k, 1),
        experts::<Integers>(few, q4_k, 32),
        experts::<Floats>(few, mxfp4, 4),
        transformed::<Integers>(target, 1, 1024),
        transformed::<Floats>(target, 16, 128),
    ];
    for rows in [1, 4, 10, 32, 64].into_iter().filter(|_| all) {
        plans.extend([dense::<Integers>(target, rows), dense::<Floats>(target, rows)]);
        for format in [q4_k, q6_k, mxfp4] {
            plans.extend([
                experts::<Integers>(few, format, rows),
                experts::<Floats>(few, format, rows),
            ]);
        }
    }
    let mut faults = Vec::new();
    for (index, plans) in plans.iter().enumerate() {
        for (turn, plan) in (index..).zip(plans) {
            let architectures =
                [80, 90].into_iter().filter(|it| all || it / 10 % 2 == turn as u32 % 2);
            faults.extend(architectures.filter_map(|architecture| fault(plan, architecture)));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
