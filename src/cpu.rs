//! What this processor is and what it can run.

use std::sync::LazyLock;

use nibblesmith_dsl::lock::Device;
use nibblesmith_dsl::variant::Isa;

/// The features of `isa` that this processor lacks; empty if it can run it.
pub fn missing_features(isa: Isa) -> Vec<&'static str> {
    isa.features().iter().copied().filter(|feature| !has_feature(feature)).collect()
}

/// This processor, as lock files and the tuner's database name it.
pub fn device() -> &'static Device {
    static DEVICE: LazyLock<Device> = LazyLock::new(identify);
    &DEVICE
}

#[cfg(target_arch = "x86_64")]
fn has_feature(feature: &str) -> bool {
    macro_rules! detect {
        ($($name:tt)*) => { match feature { $($name => is_x86_feature_detected!($name),)* _ => false } };
    }
    detect!("avx2" "fma" "f16c" "avxvnni" "avx512f" "avx512bw" "avx512vl" "avx512vnni" "avx512vbmi" "gfni")
}

#[cfg(not(target_arch = "x86_64"))]
fn has_feature(_: &str) -> bool {
    false
}

#[cfg(target_arch = "x86_64")]
fn identify() -> Device {
    use std::arch::x86_64::__cpuid as cpuid;

    let words = |registers: &[u32]| {
        let bytes = registers.iter().flat_map(|register| register.to_le_bytes());
        let text: String = bytes
            .map(|byte| if byte.is_ascii_graphic() && byte != b'#' { byte.into() } else { ' ' })
            .collect();
        text.split_whitespace().map(String::from).collect::<Vec<_>>()
    };
    let (maker, version) = (cpuid(0), cpuid(1).eax);
    let vendor = words(&[maker.ebx, maker.edx, maker.ecx]).concat().to_lowercase();
    let vendor = vendor.trim_start_matches("genuine").trim_start_matches("authentic");
    let family = (version >> 8 & 15) + (version >> 20 & 255);
    let model = version >> 4 & 15 | version >> 12 & 0xf0;
    let last_leaf = cpuid(0x8000_0000).eax;
    let brand = (0x8000_0002..=last_leaf.min(0x8000_0004)).map(cpuid);
    let brand: Vec<u32> = brand.flat_map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]).collect();
    Device {
        microarchitecture: format!("{vendor}-{family}-{model}"),
        name: words(&brand).join(" "),
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn identify() -> Device {
    Device { microarchitecture: std::env::consts::ARCH.into(), name: "generic".into() }
}
