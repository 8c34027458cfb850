//! Keeps `generated/` current. `NIBBLESMITH_UPDATE=1 cargo test --test generated` rewrites it.

use std::path::Path;

use nibblesmith::affine::{Affine, Burn, Granularity, I4x2};
use nibblesmith::formats::{Iq4Nl, Q4_0, Q4K, Q6K, Q8_0};
use nibblesmith::gpu::{Dialect, Element, Fused, Matmul, Plan, Scales, Target, Tensor};
use nibblesmith::{Epilogue, Kernel, Scheme};
use nibblesmith_dsl::cpu::variant::{Isa, Tile};

#[test]
fn the_samples_are_what_the_templates_give() {
    let samples = [
        ("q4_0_i8_avx2", Q4_0::NUMERICS, "i8/32", "avx2_1x16_direct avx2_4x16_expanded"),
        ("q4_k_i8_avx512vnni", Q4K::NUMERICS, "i8/256", "avx512vnni_2x32_direct"),
        ("q6_k_i8_avxvnni", Q6K::NUMERICS, "i8/256", "avxvnni_1x16_direct"),
        ("q4_0_i8_i8mm", Q4_0::NUMERICS, "i8/32", "i8mm_1x16_direct i8mm_2x16_expanded"),
        ("q4_0_i16_avx2", Q4_0::NUMERICS, "i16/32", "avx2_1x16_direct avx2_4x16_expanded"),
        ("q8_0_quantized_avx2", Q8_0::NUMERICS, "quantized", "avx2_4x16_expanded"),
        (
            "iq4_nl_f32_portable",
            Iq4Nl::NUMERICS,
            "f32",
            "portable_1x16_direct portable_4x16_expanded",
        ),
    ];
    for (name, numerics, mode, tiles) in samples {
        let signature = format!("{numerics} activations={mode}").parse().unwrap();
        let tiles: Vec<Tile> = tiles.split(' ').map(|tile| tile.parse().unwrap()).collect();
        let source = nibblesmith_templates::source(&signature, tiles[0].isa, &tiles);
        check(&format!("simd/{name}.rs"), &source);
    }
}

#[derive(Kernel)]
#[kernel(weights = Q4_0, activations = i8, backends = [wgsl, cuda])]
struct Integers;

#[derive(Kernel)]
#[kernel(weights = Q4K, activations = f32, backends = [wgsl, cuda])]
struct Floats;

#[derive(Epilogue)]
#[epilogue(silu(acc + bias[n]))]
struct Gate<'a> {
    bias: &'a [f32],
}

fn plan<K: Kernel>(target: &Target, m: usize, epilogue: &Fused<()>) -> Plan {
    let rows = Tensor::new((), Element::F16, m * 256);
    Matmul::new::<K>(target, [256, 256]).unwrap().plan(&rows, epilogue, &rows).unwrap()
}

#[test]
fn the_wgsl_samples_are_what_plans_give() {
    let browser = Target::wgsl().subgroups(Some(Dialect::Browser)).packed_dot(true).f16(true);
    let gate = Gate::on_gpu(Tensor::new((), Element::F32, 256));
    check("wgsl/q4_0_i8_matvec.wgsl", plan::<Integers>(&browser, 1, &gate).source());
    check("wgsl/q4_k_f32_tiled.wgsl", plan::<Floats>(&Target::wgsl(), 16, &Fused::none()).source());
}

#[test]
fn the_cuda_samples_are_what_plans_give() {
    let (target, gate) = (Target::cuda(), Gate::on_gpu(Tensor::new((), Element::F32, 256)));
    check("cuda/q4_0_i8_matvec.cu", plan::<Integers>(&target, 1, &gate).source());
    check("cuda/q4_k_f32_mma.cu", plan::<Floats>(&target, 16, &Fused::none()).source());
}

#[test]
fn the_affine_samples_are_current() {
    check("simd/affine_f32_avx2.rs", &nibblesmith_templates::affine::source(Isa::Avx2, "f32"));
    let affine = Affine::<I4x2>::new(Granularity::Group { axis: 1, size: 32 });
    let [values, scales] = [256 * 256, 256 * 8].map(|len| Tensor::new((), Element::F16, len));
    let scales = Scales::new(scales).with_zero_points(Tensor::new((), Element::I8, 256 * 8));
    let cuda = affine.plan_quantize(&Target::cuda(), &values, &[256, 256], Some(&scales));
    check("cuda/affine_quantize_f16_i4.cu", cuda.unwrap().source());
    let wgsl = Burn::Affine.plan_dequantize(&Target::wgsl(), &Tensor::new((), Element::F32, 256));
    check("wgsl/affine_dequantize_burn.wgsl", wgsl.unwrap().source());
}

#[test]
fn the_conv_sample_is_current() {
    check("simd/conv_avx2.rs", &nibblesmith_templates::conv::source(Isa::Avx2));
}

fn check(name: &str, source: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("generated").join(name);
    if std::env::var_os("NIBBLESMITH_UPDATE").is_some() {
        std::fs::write(&path, source).unwrap();
    }
    let current = std::fs::read_to_string(&path).is_ok_and(|stored| stored == source);
    assert!(current, "{name} is stale; run `NIBBLESMITH_UPDATE=1 cargo test --test generated`");
}
