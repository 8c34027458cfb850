//! The choices that change a kernel's speed but never its result.

use std::fmt::{self, Display};
use std::str::FromStr;

/// An instruction set that kernels are generated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Isa {
    /// Plain Rust, for any target.
    Portable,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// AVX2 with the 256-bit byte dot product.
    AvxVnni,
    /// AVX-512 F, BW and VL.
    Avx512,
    /// AVX-512 with the byte dot product.
    Avx512Vnni,
    /// AVX-512 with VNNI, and with VBMI and GFNI, which permute bytes and their bits.
    Avx512Vbmi,
    /// Any AArch64.
    Neon,
    /// NEON with the byte dot product.
    DotProd,
    /// NEON with the dot product, and the product of small matrices of bytes.
    I8mm,
    /// WebAssembly's vectors.
    Simd128,
    /// WebAssembly's vectors with relaxed SIMD.
    RelaxedSimd,
}

impl Isa {
    /// Every set, and of each architecture the slowest first.
    pub const ALL: [Self; 11] = [
        Self::Portable,
        Self::Avx2,
        Self::AvxVnni,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Avx512Vbmi,
        Self::Neon,
        Self::DotProd,
        Self::I8mm,
        Self::Simd128,
        Self::RelaxedSimd,
    ];

    /// The sets that a processor of this `target_arch` may have.
    pub fn of(architecture: &str) -> impl Iterator<Item = Self> + Clone {
        Self::ALL
            .into_iter()
            .filter(move |isa| isa.architecture().is_none_or(|its| its == architecture))
    }

    /// The sets of the architecture that this program is built for.
    pub fn native() -> impl Iterator<Item = Self> + Clone {
        Self::of(std::env::consts::ARCH)
    }

    /// Its name in variants, flags and files.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avxvnni",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512vnni",
            Self::Avx512Vbmi => "avx512vbmi",
            Self::Neon => "neon",
            Self::DotProd => "dotprod",
            Self::I8mm => "i8mm",
            Self::Simd128 => "simd128",
            Self::RelaxedSimd => "relaxedsimd",
        }
    }

    /// The `target_arch` that it needs, if any.
    pub fn architecture(self) -> Option<&'static str> {
        match self {
            Self::Portable => None,
            Self::Avx2 | Self::AvxVnni | Self::Avx512 | Self::Avx512Vnni | Self::Avx512Vbmi => {
                Some("x86_64")
            }
            Self::Neon | Self::DotProd | Self::I8mm => Some("aarch64"),
            Self::Simd128 | Self::RelaxedSimd => Some("wasm32"),
        }
    }

    /// The target features that it needs.
    pub fn features(self) -> &'static [&'static str] {
        match self {
            Self::Portable => &[],
            Self::Avx2 => &["avx2", "fma", "f16c"],
            Self::AvxVnni => &["avx2", "fma", "f16c", "avxvnni"],
            Self::Avx512 => &["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl"],
            Self::Avx512Vnni => {
                &["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni"]
            }
            Self::Avx512Vbmi => &[
                "avx2",
                "fma",
                "f16c",
                "avx512f",
                "avx512bw",
                "avx512vl",
                "avx512vnni",
                "avx512vbmi",
                "gfni",
            ],
            Self::Neon => &["neon"],
            Self::DotProd => &["neon", "dotprod"],
            Self::I8mm => &["neon", "dotprod", "i8mm"],
            Self::Simd128 => &["simd128"],
            Self::RelaxedSimd => &["simd128", "relaxed-simd"],
        }
    }

    /// The 32-bit lanes of a vector.
    pub fn lanes(self) -> usize {
        match self {
            Self::Neon | Self::DotProd | Self::I8mm | Self::Simd128 | Self::RelaxedSimd => 4,
            Self::Avx2 | Self::AvxVnni => 8,
            Self::Portable | Self::Avx512 | Self::Avx512Vnni | Self::Avx512Vbmi => 16,
        }
    }

    /// Whether it has 32 registers of 512 bits.
    pub fn is_avx512(self) -> bool {
        matches!(self, Self::Avx512 | Self::Avx512Vnni | Self::Avx512Vbmi)
    }

    /// Whether one instruction adds the products of any unsigned and signed bytes to `i32` lanes.
    pub fn has_byte_dot(self) -> bool {
        matches!(self, Self::AvxVnni | Self::Avx512Vnni | Self::Avx512Vbmi)
    }
}

/// What is compiled: one micro-kernel. Written `avx2_4x16_direct`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tile {
    /// Its instruction set.
    pub isa: Isa,
    /// Rows of activations, and so of the output: MR.
    pub m: usize,
    /// Rows of weights, and so columns of the output: NR. They are whole panels.
    pub n: usize,
    /// Whether it reads panels that were expanded into scratch, rather than packed ones.
    pub expanded: bool,
}

/// A tile and how the driver runs it. Written `avx2_4x16_direct_k4096`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Variant {
    /// The micro-kernel.
    pub tile: Tile,
    /// The most of K that one call of the tile covers: KC. A call covers a block at least.
    pub depth: usize,
}

impl Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let source = if self.expanded { "expanded" } else { "direct" };
        write!(f, "{}_{}x{}_{source}", self.isa, self.m, self.n)
    }
}

impl Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}_k{}", self.tile, self.depth)
    }
}

impl FromStr for Isa {
    type Err = String;

    /// Ignores case, hyphens and underscores, so `AVX-512-VNNI` is understood.
    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text.to_lowercase().replace(['-', '_'], "");
        Self::ALL.into_iter().find(|isa| isa.name() == plain).ok_or_else(|| {
            format!(
                "`{text}` is no instruction set; the sets are {}",
                Self::ALL.map(Self::name).join(", ")
            )
        })
    }
}

impl FromStr for Tile {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let [isa, size, source] = text.split('_').collect::<Vec<_>>()[..] else { return None };
            let (m, n) = size.split_once('x')?;
            let expanded =
                ["direct", "expanded"].contains(&source).then_some(source == "expanded")?;
            Some(Self { isa: isa.parse().ok()?, m: m.parse().ok()?, n: n.parse().ok()?, expanded })
        };
        parse().ok_or_else(|| format!("`{text}` is no tile; one looks like `avx2_4x16_direct`"))
    }
}

impl FromStr for Variant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.rsplit_once("_k");
        let variant = parts.and_then(|(tile, depth)| {
            Some(Self { tile: tile.parse().ok()?, depth: depth.parse().ok()? })
        });
        variant.ok_or_else(|| {
            format!("`{text}` is no variant; one looks like `avx2_4x16_direct_k4096`")
        })
    }
}
