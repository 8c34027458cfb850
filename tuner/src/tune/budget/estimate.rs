//! First guesses at how much a case matters and what it costs. The plan corrects the costs as it goes.

use super::plan::Costs;
use crate::base::lists::distinct;
use crate::base::machine;
use crate::carried::COMMON;
use crate::target::backend::Toolchain;
use crate::target::case::Case;
use crate::target::worker::copies_to_fill;

/// How much each case matters, without a model to tell. Programs spend their time on single tokens
/// and on whole prompts, and use few of the formats of a long list.
pub fn importance(cases: &[Case]) -> Vec<f64> {
    let kernels =
        distinct(cases.iter().map(|case| (&case.kernel.structs, case.kernel.fingerprint())));
    let of_case = |Case { kernel, size, .. }: &Case| {
        let is_common = COMMON.iter().any(|name| nibblesmith_dsl::same_name(name, &kernel.scheme));
        let listed = kernels.iter().filter(|(structs, _)| **structs == kernel.structs).count();
        let by_rows = match size.shape().m {
            1 => 4.0,
            2..256 => 1.0,
            _ => 2.0,
        };
        if is_common || kernel.structs.is_empty() { by_rows } else { by_rows / listed as f64 }
    };
    cases.iter().map(of_case).collect()
}

/// What the steps of `case` would take on a server of a few years ago.
pub fn costs(case: &Case, weight_mib: u64, toolchain: &Toolchain) -> Costs {
    let (numerics, cores) = (case.kernel.signature.numerics(), machine::cores());
    let reading_ns = match &case.tensor {
        None => 0.0,
        Some(tensor) if tensor.scheme.is_none() => 2.0,
        Some(_) if numerics.decoding.is_stored() => 20.0,
        Some(_) => 300.0,
    };
    let weights = case.shape().n as f64 * case.shape().k as f64;
    let bytes = case.packed_bytes();
    let copying = (bytes * copies_to_fill(weight_mib, bytes)) as f64 / 2e9;
    let (preparing, multiply_adds_a_second) = case.backend.estimate(case, toolchain);
    Costs {
        loading: 0.02 + weights * (0.6 + reading_ns / cores as f64) * 1e-9 + copying,
        preparing,
        call: case.cost() / multiply_adds_a_second,
    }
}
