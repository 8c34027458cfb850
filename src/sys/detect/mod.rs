//! What this processor is and what it can run.

mod identify;

use std::sync::LazyLock;

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::lock::Device;

/// The features of `isa` that this processor lacks; empty if it can run it.
pub fn missing_features(isa: Isa) -> Vec<&'static str> {
    isa.features().iter().copied().filter(|feature| !has_feature(feature)).collect()
}

/// The fastest set that this processor runs.
pub(crate) fn fastest_isa() -> Isa {
    fastest_with(has_feature)
}

fn fastest_with(has: impl Fn(&str) -> bool) -> Isa {
    let runs = |isa: &Isa| isa.features().iter().all(|feature| has(feature));
    Isa::ALL.into_iter().rfind(runs).unwrap_or(Isa::Portable)
}

/// This processor, as lock files and the tuner's database name it.
pub fn device() -> &'static Device {
    static DEVICE: LazyLock<Device> = LazyLock::new(identify::identify);
    &DEVICE
}

/// Whether writing past the caches is faster than through them. On Xeons from Skylake to Cooper Lake
/// it is slower.
pub(crate) fn streams_well() -> bool {
    device().microarchitecture != "intel-6-85"
}

#[cfg(target_arch = "x86_64")]
fn has_feature(feature: &str) -> bool {
    macro_rules! detect {
        ($($name:tt)*) => { match feature { $($name => is_x86_feature_detected!($name),)* _ => false } };
    }
    detect!("avx2" "fma" "f16c" "avxvnni" "avx512f" "avx512bw" "avx512vl" "avx512vnni" "avx512vbmi" "gfni")
}

#[cfg(target_arch = "aarch64")]
fn has_feature(feature: &str) -> bool {
    use std::arch::is_aarch64_feature_detected as has;

    match feature {
        // The kernels read bytes as words.
        "neon" => has!("neon") && cfg!(target_endian = "little"),
        "dotprod" => has!("dotprod"),
        "i8mm" => has!("i8mm"),
        _ => false,
    }
}

/// An engine refuses a whole WebAssembly module for one instruction that it lacks, so the build decides.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn has_feature(feature: &str) -> bool {
    let simd128 = cfg!(all(target_arch = "wasm32", target_feature = "simd128"));
    simd128
        && (feature == "simd128"
            || feature == "relaxed-simd" && cfg!(target_feature = "relaxed-simd"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No emulator has AVX-512, so these are lists of features.
    #[test]
    fn a_processor_that_has_part_of_a_set_falls_back_to_the_one_before() {
        let skylake = "avx2 fma f16c avx512f avx512bw avx512vl";
        let processors = [
            ("Ivy Bridge", "f16c".into(), Isa::Portable),
            ("Knights Mill", "avx2 fma f16c avx512f".into(), Isa::Avx2),
            ("Skylake", skylake.into(), Isa::Avx512),
            ("Cannon Lake", format!("{skylake} avx512vbmi"), Isa::Avx512),
            ("Cascade Lake", format!("{skylake} avx512vnni"), Isa::Avx512Vnni),
            ("Ice Lake", format!("{skylake} avx512vnni avx512vbmi gfni"), Isa::Avx512Vbmi),
            ("Alder Lake", "avx2 fma f16c avxvnni gfni".into(), Isa::AvxVnni),
        ];
        for (name, features, isa) in processors {
            assert_eq!(
                fastest_with(|one| features.split(' ').any(|its| its == one)),
                isa,
                "{name}"
            );
        }
    }
}
