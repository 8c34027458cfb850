//! Computed decoding: stored bits give each weight a *state*, a hash scatters it over a word, and the
//! parts of that word add up to the code or the level. A sum of scattered parts is nearly Gaussian,
//! like the weights, so it serves as a codebook far too large for a table.

use std::fmt::{self, Display};

use super::{FloatFormat, Hash, Map, Numerics, QUAD, Trellis};
use crate::ir::formula::{byte_sum, half_sum};

/// Weights that are decoded at a time, and whose signs share a word. It divides the block.
pub const BATCH: usize = 32;

/// How codes or levels are calculated from stored bits.
#[derive(Clone, Debug, PartialEq)]
pub struct Computed {
    /// The width of a state.
    pub state_bits: u32,
    /// Where the states come from.
    pub states: States,
    /// From a state to a word.
    pub hash: Hash,
    /// From that word to the code or the level.
    pub sum: Sum,
}

/// The stored bits that make a weight's state.
#[derive(Clone, Debug, PartialEq)]
pub enum States {
    /// This many consecutive weights share an index: 4, 8 or 16. The hash's constants tell them apart.
    Indices(usize),
    /// Each weight has a window of a ring.
    Trellis(Trellis),
}

/// What is made of a hash.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sum {
    /// The sum of its bytes is the code.
    Code,
    /// The same, but a stored sign says on which side of this code it lies: set is below.
    SignedCode(u8),
    /// The level is the sum of its bytes plus this. The map is [`Map::Computed`].
    Bytes(i32),
    /// The level is the sum of its halves as `f16`, in `f32`. The map is [`Map::Computed`].
    Halves,
}

impl Computed {
    /// The widest index. Its quantizer keeps every row.
    pub const MAX_INDEX_BITS: u32 = 16;

    /// The widest window. Its quantizer visits every state for every weight.
    pub const MAX_WINDOW_BITS: u32 = 20;

    /// Its trellis, if it has one.
    pub fn trellis(&self) -> Option<&Trellis> {
        if let States::Trellis(trellis) = &self.states { Some(trellis) } else { None }
    }

    /// Whether it gives levels, which have no code.
    pub fn gives_levels(&self) -> bool {
        matches!(self.sum, Sum::Bytes(_) | Sum::Halves)
    }

    /// No sum of the hash's bytes is greater.
    pub fn greatest_byte_sum(&self) -> u32 {
        byte_sum(self.hash.possible_bits(self.state_bits))
    }

    /// A bound on the magnitude of the levels that it gives itself.
    pub fn peak(&self) -> f32 {
        match self.sum {
            Sum::Halves => half_sum(self.hash.possible_bits(self.state_bits) & 0x7fff_7fff),
            Sum::Bytes(lowest) => (self.greatest_byte_sum() as i32 + lowest).max(-lowest) as f32,
            Sum::Code | Sum::SignedCode(_) => 0.0,
        }
    }

    /// Where the state of weight `i` of a block starts, in the words that its record has.
    pub fn state_bit(&self, i: usize) -> usize {
        match &self.states {
            States::Indices(weights) => i / weights * self.state_bits as usize,
            States::Trellis(trellis) => {
                32 * (i / trellis.columns()) * trellis.view_words(self.state_bits)
                    + trellis.offset(i)
            }
        }
    }

    /// The words of a record that have the states of a block: indices end to end, or a view of each ring.
    /// Signs follow, with those of quad `q` of a [`BATCH`] in bit `q` of the bytes of a word.
    pub fn state_words(&self, block: usize) -> usize {
        match &self.states {
            States::Indices(_) => self.state_bit(block).div_ceil(32),
            States::Trellis(it) => block / it.columns() * it.view_words(self.state_bits),
        }
    }

    /// The words of a record that have its states and its signs.
    pub fn record_words(&self, block: usize) -> usize {
        let has_signs = matches!(self.sum, Sum::SignedCode(_));
        self.state_words(block) + if has_signs { block / BATCH } else { 0 }
    }

    /// The size of a packed block of a panel, in lines of 16 words. Indices and signs lie as in
    /// records, with a row in each lane. A trellis has its rings instead, tile column by tile column.
    pub fn lines(&self, block: usize) -> usize {
        self.trellis().map_or(self.record_words(block), |trellis| block * trellis.width() / 32)
    }

    /// The codes for the states of weights from `first` on, before any sign; or the bits of their levels.
    pub fn outputs<const N: usize>(&self, states: &[u32; N], first: usize) -> [u32; N] {
        let words = self.hash.apply(states, first);
        match self.sum {
            Sum::Code | Sum::SignedCode(_) => words.map(byte_sum),
            Sum::Bytes(lowest) => words.map(|it| ((byte_sum(it) as i32 + lowest) as f32).to_bits()),
            Sum::Halves => words.map(|word| half_sum(word).to_bits()),
        }
    }

    /// The codes, or the bits of the levels, of a batch from weight `first` of a block on. `word`
    /// gives the [words of its record](Self::record_words).
    pub fn batch(&self, block: usize, first: usize, word: impl Fn(usize) -> u32) -> [u32; BATCH] {
        let width = self.state_bits as usize;
        let states = std::array::from_fn(|i| {
            let bit = self.state_bit(first + i);
            let pair = u64::from(word((bit + width - 1) / 32)) << 32 | u64::from(word(bit / 32));
            (pair >> (bit % 32)) as u32 & ((1 << width) - 1)
        });
        let mut outputs = self.outputs(&states, first);
        if let Sum::SignedCode(middle) = self.sum {
            let (signs, middle) = (word(self.state_words(block) + first / BATCH), middle.into());
            for (i, code) in outputs.iter_mut().enumerate() {
                let (distance, sign) = (code.abs_diff(middle), signs >> Self::sign_bit(i) & 1);
                *code = if sign == 1 { middle - distance } else { middle + distance };
            }
        }
        outputs
    }

    /// The bit of its batch's word that has the sign of weight `i`.
    pub fn sign_bit(i: usize) -> usize {
        i % QUAD * 8 + i % BATCH / QUAD
    }

    /// Checks all that does not depend on the rest of the numerics.
    pub fn check(&self) -> Result<(), String> {
        let (most, period) = match &self.states {
            States::Indices(weights @ (4 | 8 | 16)) => (Self::MAX_INDEX_BITS, *weights),
            States::Indices(weights) => {
                return Err(format!("a hashed index serves 4, 8 or 16 weights, not {weights}"));
            }
            States::Trellis(_) => (Self::MAX_WINDOW_BITS, 1),
        };
        if !(1..=most).contains(&self.state_bits) {
            return Err(format!("what is hashed has 1 to {most} bits, not {}", self.state_bits));
        }
        self.trellis().map(|trellis| trellis.validate(self.state_bits)).transpose()?;
        self.hash.validate()?;
        if self.hash.period() > period {
            return Err("the constants of a hash are the same for every index or window".into());
        }
        let greatest = self.greatest_byte_sum();
        let (holds, rule) = match self.sum {
            Sum::Code => (greatest <= 255, "a code is a sum of bytes of at most 255"),
            Sum::SignedCode(middle) => (
                middle < 128 && greatest <= 2 * u32::from(middle) && self.trellis().is_none(),
                "signs go with indices, and mirror the codes about one in their upper half",
            ),
            Sum::Bytes(lowest) => {
                ((-2048..=1024).contains(&lowest), "add -2048 to 1024 to a sum of bytes")
            }
            Sum::Halves => {
                let halves = self.hash.possible_bits(self.state_bits);
                let is_finite = |bits: u32| FloatFormat::F16.value(bits & 0xffff).is_finite();
                (
                    is_finite(halves) && is_finite(halves >> 16),
                    "a half of this hash may be infinite or NaN; clear a bit of each exponent with `&`",
                )
            }
        };
        holds.then_some(()).ok_or(rule.into())
    }

    pub(super) fn validate(&self, numerics: &Numerics) -> Result<(), String> {
        self.check()?;
        let least = self.trellis().map_or(BATCH, Trellis::columns).max(BATCH);
        if !numerics.block.is_power_of_two() || !(least..=256).contains(&numerics.block) {
            return Err("with hashed codes, a block has 32, 64, 128 or 256 weights".into());
        }
        let greatest = match self.sum {
            Sum::SignedCode(middle) => 2 * u32::from(middle),
            _ => self.greatest_byte_sum(),
        };
        // Padding is stored as zeros, which may hash to any code.
        let suits = match &numerics.map {
            Map::Computed => self.gives_levels(),
            Map::Given | Map::Plain(_) => false,
            Map::Floats(levels) if levels.iter().any(|level| !level.is_finite()) => false,
            _ => !self.gives_levels() && greatest >> numerics.code_bits == 0,
        };
        suits.then_some(()).ok_or("every hashed code has a finite level that is known".into())
    }

    /// From the text that it displays as, or from the whole text of some numerics.
    pub fn parse(text: &str) -> Option<Self> {
        let part = |key: &str| text.split(' ').find_map(|word| word.strip_prefix(key));
        let (state_bits, states) = part("states=")?.split_once('/')?;
        let sum = part("sum=")?;
        Some(Self {
            state_bits: state_bits.parse().ok()?,
            states: match states.parse() {
                Ok(weights) => States::Indices(weights),
                Err(_) => States::Trellis(Trellis::parse(states)?),
            },
            hash: Hash::parse(part("hash=")?)?,
            sum: match sum.split_once(':').unwrap_or((sum, "")) {
                ("code", "") => Sum::Code,
                ("signed", middle) => Sum::SignedCode(middle.parse().ok()?),
                ("bytes", lowest) => Sum::Bytes(lowest.parse().ok()?),
                ("halves", "") => Sum::Halves,
                _ => return None,
            },
        })
    }
}

impl Display for Computed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.states {
            States::Indices(weights) => write!(f, "states={}/{weights}", self.state_bits),
            States::Trellis(trellis) => write!(f, "states={}/{trellis}", self.state_bits),
        }?;
        write!(f, " hash={} sum=", self.hash)?;
        match self.sum {
            Sum::Code => write!(f, "code"),
            Sum::SignedCode(middle) => write!(f, "signed:{middle}"),
            Sum::Bytes(lowest) => write!(f, "bytes:{lowest}"),
            Sum::Halves => write!(f, "halves"),
        }
    }
}
