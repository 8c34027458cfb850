//! The inner loops for the CPU.

use nibblesmith_dsl::cpu::variant::Isa;

use super::render;
use crate::engine::{context, indent};
use crate::simd::target_feature;

const PORTABLE: &str = include_str!("../../affine/isa/portable.rs");
const AVX2: &str = include_str!("../../affine/isa/avx2.rs");
const AVX512: &str = include_str!("../../affine/isa/avx512.rs");
const X86_PACKING: &str = include_str!("../../affine/isa/x86_packing.rs");
const PLAIN_MEMORY: &str = include_str!("../../affine/isa/plain_memory.rs");
const X86_MEMORY: &str = include_str!("../../affine/isa/x86_memory.rs");

/// The elements of one iteration of a loop.
const STEP: usize = 32;
const PREFETCH_BYTES: usize = 2048;

/// The runtime's variants, with their bits.
const REALS: [(&str, usize); 4] = [("F64", 64), ("F32", 32), ("F16", 16), ("Bf16", 16)];
const INTEGER_BITS: [usize; 5] = [2, 4, 8, 16, 32];
/// The runtime's variants, with the bits of their mantissa.
const FP8: [(&str, usize); 2] = [("E4M3", 3), ("E5M2", 2)];

context! {
    // The runtime's variant, the word for it in operations, and the bytes of a step.
    struct Choice { variant: String, name: String, bytes: usize }
    // The encodings that are written alike.
    struct Storage {
        pattern: String,
        bits: usize,
        bytes: usize,
        float: bool,
        mantissa_bits: usize,
        bias: usize,
    }
    // A loop in which some fields of the job are constants. The pattern matches jobs that it fits.
    struct LoopCopy { function: &'static str, real: &'static str, pattern: String, fields: String }
    struct Module {
        isa: &'static str,
        float: &'static str,
        target_feature: String,
        inline_feature: String,
        step: usize,
        lanes: usize,
        parts: usize,
        parameter_bytes: usize,
        prefetch_bytes: usize,
        reals: Vec<Choice>,
        encodings: Vec<Choice>,
        roundings: Vec<Choice>,
        storages: Vec<Storage>,
        copies: Vec<LoopCopy>,
    }
}

/// A module for each set and arithmetic that has loops of its own, named like `avx2_f32`.
pub fn modules() -> String {
    let module = |(isa, float): (Isa, _)| {
        let only_on = isa.architecture().map(|name| format!("#[cfg(target_arch = \"{name}\")]"));
        let (only_on, source) = (only_on.unwrap_or_default(), source(isa, float));
        format!("{only_on}\nmod {isa}_{float} {{\nuse super::*;\n{source}}}\n")
    };
    let both = [Isa::Portable, Isa::Avx2].into_iter().flat_map(|isa| [(isa, "f32"), (isa, "f64")]);
    both.chain([(Isa::Avx512, "f32")]).map(module).collect()
}

/// `quantize` and `dequantize` for `isa`, with arithmetic in `float`.
pub fn source(isa: Isa, float: &'static str) -> String {
    let target_feature = target_feature(isa);
    let memory = if isa == Isa::Portable { PLAIN_MEMORY } else { X86_MEMORY };
    // Plain operations, once inlined, are vectorized with the features of their caller.
    let (operations, lanes, inline_feature) = match (isa, float) {
        (Isa::Portable, _) | (_, "f64") => (PORTABLE.into(), 1, "#[inline(always)]\n".into()),
        _ => {
            let own = if isa.is_avx512() { AVX512 } else { AVX2 };
            (format!("{own}\n{X86_PACKING}"), isa.lanes(), format!("#[inline]\n{target_feature}"))
        }
    };
    let operations = operations.replace("\nfn ", &format!("\n{inline_feature}fn "));

    let integers = INTEGER_BITS.map(|bits| ["U", "I"].map(|sign| (format!("{sign}{bits}"), bits)));
    let encodings = integers.into_iter().flatten().chain(FP8.map(|(name, _)| (name.into(), 8)));
    let rounding = |variant: &str, name: &str| Choice { name: name.into(), ..choice(variant, 0) };
    let module = Module {
        isa: isa.name(),
        float,
        target_feature,
        inline_feature,
        step: STEP,
        lanes,
        parts: STEP / lanes,
        parameter_bytes: STEP * if float == "f64" { 8 } else { 4 },
        prefetch_bytes: PREFETCH_BYTES,
        reals: REALS.map(|(variant, bits)| choice(variant, bits)).into(),
        encodings: encodings.map(|(variant, bits)| choice(&variant, bits)).collect(),
        roundings: vec![rounding("TiesToEven", "even"), rounding("TiesAway", "away")],
        storages: INTEGER_BITS.map(integer).into_iter().chain(FP8.map(fp8)).collect(),
        copies: if lanes > 1 { copies() } else { Vec::new() },
    };
    let kernels = render("module.rs", &module);
    indent(&format!("{kernels}\n{memory}\n// The operations on vectors.\n\n{operations}"))
}

/// Copies for the narrow types, which leave so little time for an element that branches count.
fn copies() -> Vec<LoopCopy> {
    const EVEN: &str = ", rounding: Some(Rounding::TiesToEven)";
    // The first of the encodings stands for all.
    let common: [(_, &[_], _); _] = [
        ("quantize", &["U16", "I16"], EVEN),
        ("quantize", &["U8", "I8"], EVEN),
        ("quantize", &["U4", "I4"], EVEN),
        ("quantize", &["U2", "I2"], EVEN),
        ("quantize", &["E4M3"], ""),
        ("dequantize", &["U8"], ""),
        ("dequantize", &["I8"], ""),
        ("dequantize", &["U4"], ""),
        ("dequantize", &["I4"], ""),
        ("dequantize", &["E4M3"], ""),
    ];
    let mut copies = Vec::new();
    for (function, encodings, rounding) in common {
        for real in ["F32", "F16", "Bf16"] {
            let [pattern, fields] = [encodings, &encodings[..1]].map(|encodings| {
                let encodings = encodings.join(" | Type::");
                format!("real: Precision::{real}, encoding: Type::{encodings}, arithmetic: Precision::F32{rounding}")
            });
            copies.push(LoopCopy { function, real, pattern, fields });
        }
    }
    copies
}

fn choice(variant: &str, bits: usize) -> Choice {
    Choice { variant: variant.into(), name: variant.to_lowercase(), bytes: STEP * bits / 8 }
}

fn integer(bits: usize) -> Storage {
    let pattern = format!("arm::U{bits} | arm::I{bits}");
    Storage { pattern, bits, bytes: STEP * bits / 8, float: false, mantissa_bits: 0, bias: 0 }
}

fn fp8((variant, mantissa_bits): (&str, usize)) -> Storage {
    let (pattern, bias) = (format!("arm::{variant}"), (1 << (6 - mantissa_bits)) - 1);
    Storage { pattern, float: true, mantissa_bits, bias, ..integer(8) }
}
