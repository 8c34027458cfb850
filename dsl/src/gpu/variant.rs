//! The choices that change a GPU kernel's speed, and the order of its sums.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::bound::Rounding;
use super::layout::Layout;
use super::{Arithmetic, Backend, Contender, Element, Family, Target, cuda, wgsl};

/// A configuration for one type of activations. Written `cuda-f16_mma_m16_p2_w4_s4_k2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Variant {
    /// The type of `x`. Codes of either sign count as `u8` for a family that [takes](Family::takes_codes)
    /// them, and else as `f16`, which holds them less their zero point.
    pub input: Element,
    /// The kernel family, its tile and its split-K.
    pub config: Config,
}

/// A back end's tunable values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Config {
    /// For a CUDA kernel.
    Cuda(cuda::Config),
    /// For a WGSL kernel.
    Wgsl(wgsl::Config),
}

/// What a variant is chosen for.
#[derive(Clone, Copy)]
pub struct Problem<'a> {
    /// The layout of the weights.
    pub layout: &'a Layout,
    /// The device.
    pub target: &'a Target,
    /// The type of `x`.
    pub input: Element,
    /// M, N and K.
    pub shape: [usize; 3],
}

impl Config {
    /// The back end that it belongs to.
    pub fn backend(self) -> Backend {
        match self {
            Self::Cuda(_) => Backend::Cuda,
            Self::Wgsl(_) => Backend::Wgsl,
        }
    }

    /// The tile, as its family describes it.
    pub fn family(&self) -> &dyn Family {
        match self {
            Self::Cuda(config) => config.tile.family(),
            Self::Wgsl(config) => config.tile.family(),
        }
    }

    /// The most blocks that share the K of one tile.
    pub fn split(self) -> usize {
        match self {
            Self::Cuda(config) => config.split,
            Self::Wgsl(config) => config.split,
        }
    }

    /// The name of its own [body](super::Body). Configurations share one if they differ only in
    /// constants, which a plan writes in front of it.
    pub fn body(self) -> String {
        match self {
            Self::Cuda(config) => config.tile.body().into(),
            Self::Wgsl(config) => config.tile.body(),
        }
    }
}

impl Variant {
    /// What it rounds before it multiplies.
    pub fn rounding(self) -> Rounding {
        match self.config.family().arithmetic() {
            Arithmetic::Floats => Rounding::Nothing,
            Arithmetic::Mode => Rounding::OfMode,
            Arithmetic::Scaled => Rounding::Weights(self.input),
        }
    }

    /// Its kind, if that is meant to replace defaults once it has passed `verify` on a GPU.
    pub fn contender(self) -> Option<Contender> {
        match self.config {
            Config::Cuda(config) => config.tile.contender(),
            Config::Wgsl(config) => config.tile.is_fused().then_some(Contender::Fused),
        }
    }
}

impl Problem<'_> {
    /// Whether `x` is codes, which are to be multiplied as integers.
    pub fn has_codes(&self) -> bool {
        self.input == Element::U8
    }

    /// Whether `variant` gives the right answer within the device's limits.
    pub fn allows(&self, variant: Variant) -> bool {
        let family = variant.config.family();
        variant.input == self.input
            && variant.config.backend() == self.target.backend
            && (1..=family.max_split()).contains(&variant.config.split())
            && family.fits(self)
    }

    /// What runs if nothing was tuned.
    pub fn default(&self) -> Variant {
        self.default_among(|_| true)
    }

    /// The same, for an operation that can run only the [contenders](Contender) that it `accepts`.
    pub fn default_among(&self, accepts: fn(&dyn Family) -> bool) -> Variant {
        let config = match self.target.backend {
            Backend::Cuda => Config::Cuda(cuda::Config::default_for(self, accepts)),
            Backend::Wgsl => Config::Wgsl(wgsl::Config::default_for(self)),
        };
        Variant { input: self.input, config }
    }

    /// The most promising variant of this kind, if it suits the problem.
    pub fn contender(&self, kind: Contender) -> Option<Variant> {
        match self.target.backend {
            Backend::Cuda => {
                let config = Config::Cuda(cuda::Config::guess(kind, self)?);
                Some(Variant { input: self.input, config })
            }
            Backend::Wgsl => self.candidates().into_iter().find(|it| it.contender() == Some(kind)),
        }
    }

    /// The same for each kind.
    pub fn contenders(&self) -> Vec<Variant> {
        Contender::ALL.into_iter().filter_map(|kind| self.contender(kind)).collect()
    }

    /// The variants that are worth timing, the default first.
    pub fn candidates(&self) -> Vec<Variant> {
        let configs: Vec<_> = match self.target.backend {
            Backend::Cuda => cuda::Config::candidates(self).into_iter().map(Config::Cuda).collect(),
            Backend::Wgsl => wgsl::Config::candidates(self).into_iter().map(Config::Wgsl).collect(),
        };
        let (default, variants) = (
            self.default(),
            configs.into_iter().map(|config| Variant { input: self.input, config }),
        );
        let others = variants.filter(|variant| *variant != default && self.allows(*variant));
        [default].into_iter().chain(others).collect()
    }
}

impl Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}_", self.config.backend(), self.input)?;
        match self.config {
            Config::Cuda(config) => config.fmt(f),
            Config::Wgsl(config) => config.fmt(f),
        }
    }
}

impl FromStr for Variant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (backend, rest) = text.split_once('-')?;
            let (input, config) = rest.split_once('_')?;
            let config = match backend.parse().ok()? {
                Backend::Cuda => Config::Cuda(cuda::Config::parse(config)?),
                Backend::Wgsl => Config::Wgsl(wgsl::Config::parse(config)?),
            };
            Some(Self { input: input.parse().ok()?, config })
        };
        parse().ok_or_else(|| {
            format!("`{text}` is no GPU variant; one looks like `cuda-f16_mma_m16_p2_w4_s4_k2`")
        })
    }
}
