//! What nibblesmith's derives, runtime and tuner agree on. Not a stable interface.
//!
//! The feature `parse` adds the front end, which turns declarations into these types.
#![forbid(unsafe_code)]

pub mod cpu;
pub mod description;
#[cfg(feature = "parse")]
pub mod front;
pub mod gpu;
pub mod ir;
pub mod lock;

/// Part of every fingerprint. Raise it when a change to the templates or the driver makes
/// stored measurements obsolete.
pub const GENERATOR_VERSION: u32 = 1;

/// The greatest common divisor.
pub fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Whether two spellings name the same scheme, as `Q4K` and `q4_k` do.
pub fn same_name(a: &str, b: &str) -> bool {
    fn plain(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|letter| !"_-".contains(*letter)).flat_map(char::to_lowercase)
    }
    plain(a).eq(plain(b))
}

/// FNV-1a, which unlike the standard hasher is the same in every Rust release.
pub fn stable_hash(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
