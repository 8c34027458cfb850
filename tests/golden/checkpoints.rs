//! Tensor schemes against the libraries that write them: decoded, and through packed kernels.

use nibblesmith::formats::*;
use nibblesmith::{Floats, Kernel, Packed, TensorScheme};

use crate::case::Case;

/// Declares the kernels of a scheme, and checks the case with its settings. Tensors are loaded by
/// name.
macro_rules! run {
    ($case:expr, $scheme:ident { $($settings:tt)* }, $($(#[$only:meta])? $kernel:ident = $mode:ident),*) => {{
        let case: &Case = $case;
        let tensors = $scheme { $($settings)* }.load(|name| {
            let tensor = case.optional(if name == "b" { "B" } else { name })?;
            Some((tensor.dtype.to_string(), &tensor.bytes[..]))
        });
        let (tensors, shape) = (tensors.unwrap(), [0, 1].map(|axis| number(&case.params["shape"][axis])));
        let weights = tensors.lend().dequantize(shape).unwrap();
        if case.optional("y").is_some() {
            case.expect("y", weights.iter().copied());
        }
        $(
            #[derive(Kernel)]
            #[kernel(weights = $scheme, activations = $mode)]
            $(#[$only])?
            #[tiling(m = 1)]
            struct $kernel;
            let packed = $kernel::pack(tensors.lend(), shape).unwrap();
            check_packed(case, &packed, &weights, stringify!($mode) == "f32");
        )*
    }};
}

pub fn number(value: &serde_json::Value) -> usize {
    value.as_u64().expect("a whole number") as usize
}

pub fn check(case: &Case) {
    assert!(matches!(&case.op[..], "decode" | "matmul"), "nothing runs the op `{}`", case.op);
    let param = |name: &str| number(&case.params[name]);
    let (width, group) = (param("bits"), case.params["group"].as_u64().unwrap_or(0) as usize);
    match case.text("format") {
        "gptq" => run!(
            case,
            Gptq {
                width,
                zero_bias: 1,
                qweight: &[],
                qzeros: &[],
                scales: Floats::default(),
                g_idx: &[]
            },
            #[only(block = 32)]
            Exact = f32,
            #[only(block = 32)]
            Bytes = i8
        ),
        "awq_gemm" => {
            run!(case, Awq { group, ..Default::default() }, Exact = f32, Bytes = i8, Pairs = i16)
        }
        "matmul_nbits"
            if case.optional("zero_points").is_some_and(|zeros| zeros.dtype.bitsize() > 8) =>
        {
            run!(case, MatMulNBitsFloatZeros { width, group, ..Default::default() }, Exact = f32)
        }
        "matmul_nbits" => {
            run!(case, MatMulNBits { width, group, ..Default::default() }, Exact = f32, Bytes = i8)
        }
        "mlx_affine" => {
            run!(case, Mlx { width, group, ..Default::default() }, Exact = f32, Bytes = i8)
        }
        "pack_quantized" => run!(
            case,
            PackQuantized { width, group, ..Default::default() },
            #[only(block = 32)]
            Exact = f32,
            #[only(block = 32)]
            Bytes = i8
        ),
        "bnb_nf4" | "bnb_fp4" if case.optional("nested_absmax").is_some() => {
            let (nested_group, offset) = (param("nested_group"), &case.params["nested_offset"]);
            let nested_offset = offset.as_f64().unwrap() as f32;
            run!(
                case,
                Bnb4Nested { group, nested_group, nested_offset, ..Default::default() },
                Exact = f32
            )
        }
        "bnb_nf4" | "bnb_fp4" => run!(case, Bnb4 { group, ..Default::default() }, Exact = f32),
        "fp8_block" => {
            let [rows, group] = [0, 1].map(|axis| number(&case.params["block"][axis]));
            run!(case, Fp8Block { rows, group, ..Default::default() }, Exact = f32)
        }
        "mxfp4_e2m1" => run!(case, MxE2m1 { ..Default::default() }, Exact = f32, Bytes = i8),
        "mxfp6_e2m3" => run!(case, MxE2m3 { ..Default::default() }, Exact = f32, Bytes = i8),
        "mxfp6_e3m2" => run!(case, MxE3m2 { ..Default::default() }, Exact = f32),
        "mxfp8_e4m3" => run!(case, MxE4m3 { ..Default::default() }, Exact = f32),
        "mxfp8_e5m2" => run!(case, MxE5m2 { ..Default::default() }, Exact = f32),
        "nvfp4_two_level" => {
            let per_tensor_scale = case.tensor("per_tensor_scale").numbers()[0] as f32;
            run!(
                case,
                Nvfp4Scaled { per_tensor_scale, ..Default::default() },
                Exact = f32,
                Bytes = i8
            )
        }
        other => panic!("no scheme reads the format `{other}`"),
    }
}

/// Rows read back exactly, and products are as near as the mode allows.
pub fn check_packed(case: &Case, packed: &Packed, weights: &[f32], is_exact: bool) {
    let [n, k] = packed.shape();
    let mut row = vec![0.0_f32; k];
    for (index, expected) in weights.chunks(k).enumerate() {
        packed.dequantize_row(index, &mut row).unwrap();
        assert_eq!(row, expected, "row {index}");
    }

    let made_up = || (0..2 * k).map(|at| (at * 37 % 101) as f32 / 50.0 - 1.0).collect();
    let x: Vec<f32> = case.optional("a").map_or_else(made_up, |a| a.elements(f32::from_le_bytes));
    let mut y = vec![f32::NAN; x.len() / k * n];
    packed.matmul(&x, &mut y).unwrap();
    if is_exact && case.op == "matmul" {
        case.expect("out", y.iter().copied());
    }
    for (at, &got) in y.iter().enumerate() {
        let (x, w) = (&x[at / n * k..][..k], &weights[at % n * k..][..k]);
        let expected: f64 = x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
        let peak = x.iter().fold(0.0, |peak, x| x.abs().max(peak));
        // Rounding an activation to 8 bits moves it by at most 1/254 of the greatest.
        let share = if is_exact { 1e-5 } else { 1.0 / 250.0 };
        let bound = share * peak * w.iter().map(|w| w.abs()).sum::<f32>();
        assert!(
            (f64::from(got) - expected).abs() <= bound.into(),
            "y[{at}] is {got}, not {expected}"
        );
    }
}

#[test]
fn the_tables_for_quantizing_are_those_of_bitsandbytes() {
    for (name, table) in [("nf4", Bnb4::NF4), ("fp4", Bnb4::FP4)] {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/checkpoints");
        let case = Case::read(format!("{folder}/bnb_{name}.safetensors").as_ref());
        case.expect("quant_map", table.iter().copied());
    }
}
