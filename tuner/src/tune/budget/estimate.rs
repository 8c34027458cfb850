//! First guesses at how much a case matters and what it costs. The plan corrects the costs as it goes.

use super::plan::Costs;
use crate::base::lists::distinct;
use crate::base::machine;
use crate::problem::selection::Activations;
use crate::scheme::builtin::COMMON;
use crate::target::case::Case;
use crate::target::hardware::Set;
use crate::target::worker::copies_to_fill;

/// Of each case, without a model to tell. Programs spend their time on single tokens and on whole
/// prompts, and use few of the formats of a long list.
pub fn importance(cases: &[Case]) -> Vec<f64> {
    let kernels =
        distinct(cases.iter().map(|case| (&case.kernel.structs, case.kernel.fingerprint())));
    let of_case = |Case { kernel, shape, .. }: &Case| {
        let is_common = COMMON.iter().any(|name| nibblesmith_dsl::same_name(name, &kernel.scheme));
        let listed = kernels.iter().filter(|(structs, _)| **structs == kernel.structs).count();
        let by_rows = match shape.m {
            1 => 4.0,
            2..256 => 1.0,
            _ => 2.0,
        };
        if is_common || kernel.structs.is_empty() { by_rows } else { by_rows / listed as f64 }
    };
    cases.iter().map(of_case).collect()
}

/// On a server of a few years ago.
pub fn costs(case: &Case, weight_mib: u64, has_rustc: bool) -> Costs {
    let (numerics, cores) = (case.kernel.signature.numerics(), machine::cores());
    let reading_ns = match &case.tensor {
        None => 0.0,
        Some(tensor) if tensor.scheme.is_none() => 2.0,
        Some(_) if numerics.decoding.is_stored() => 20.0,
        Some(_) => 300.0,
    };
    let weights = case.shape.n as f64 * case.shape.k as f64;
    let bytes = case.packed_bytes();
    let copying = (bytes * copies_to_fill(weight_mib, bytes)) as f64 / 2e9;
    let (preparing, multiply_adds_a_second) = match case.set {
        Set::Cpu(_) => {
            let rate = if case.kernel.activations() == Activations::F32 { 3e10 } else { 6e10 };
            (if has_rustc { 0.5 } else { 0.02 }, rate * case.threads.min(cores) as f64)
        }
        Set::Gpu(gpu, _) => (1.0, if gpu.software { 1e8 } else { 2e12 }),
    };
    Costs {
        loading: 0.02 + weights * (0.6 + reading_ns / cores as f64) * 1e-9 + copying,
        preparing,
        call: case.cost() / multiply_adds_a_second,
    }
}
