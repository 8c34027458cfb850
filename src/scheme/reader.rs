//! Runs a block scheme's reader, on the blocks of a panel's rows side by side.
//!
//! Each lane's block is loaded as words. From there on all lanes are treated alike:
//!
//! ```text
//! block, header -+-> shared fields -> digits -+-> codes, indices and copied floats -+-> record
//!                +----------------------------+-> inputs -> a table or a calculation -+
//! ```

use std::ops::Range;
use std::sync::OnceLock;

use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::reader::{Batch, Calculation, Expansion, Gather, Move, Reader};
use nibblesmith_dsl::ir::record::{RecordLayout, Words};
use nibblesmith_dsl::ir::wire::Wire;

use super::calculation;
use super::codebooks::CodeLookups;
use super::moves::{Moves, load_lane, look_up};

/// A calculation that reads no more bits than this becomes a table.
const MAX_TABLE_BITS: u32 = 8;

/// The reader of a block scheme, ready to run.
pub struct BlockReader {
    pub(super) layout: RecordLayout,
    /// The scratch has the words of the block, then those of the header, then those of digits.
    /// They are the *sources*. Inputs follow.
    block_words: usize,
    header_words: usize,
    source_words: usize,
    input_words: usize,
    /// From the block to the fields that digits share, as inputs.
    shared: Moves,
    digits: Vec<DigitLookup>,
    /// From the sources to the record.
    copies: Moves,
    /// From the sources to the inputs of `calculated`.
    inputs: Moves,
    calculated: Vec<Calculated>,
    pub(super) codes: CodeLookups,
}

/// Looks up as many digits of each of some shared fields as fit one word.
struct DigitLookup {
    table: Vec<u32>,
    inputs: Range<usize>,
    first_source: usize,
}

/// Words of the record whose inputs lie one after another.
struct Calculated {
    method: Method,
    first_input: usize,
    words: Vec<usize>,
}

enum Method {
    /// Each word has one input, which is all the bits that it depends on.
    Table(Vec<u32>),
    /// Each word has this many inputs.
    Calculation(Calculation, usize),
}

/// Where each byte that a [`Gather`] may read lies in the sources: the word, the lowest bit in it, and
/// how many of the byte's bits are there. The others are zero.
struct Bytes(Vec<(usize, u32, u32)>);

impl Bytes {
    /// Adds the bits of `gather` to the last target of `moves`, from bit `to` on.
    fn gather(&self, gather: &Gather, to: u32, moves: &mut Moves) {
        for &Move { byte, shift, mask } in &gather.moves {
            for place in (0..u32::BITS).filter(|place| mask >> place & 1 == 1) {
                let at = 8 * byte + place.strict_add_signed(shift) as usize;
                let ((word, lowest, width), bit) = (self.0[at / 8], at as u32 % 8);
                if bit < width {
                    moves.add_bits(word, lowest + bit, to + place, 1);
                }
            }
        }
    }
}

impl BlockReader {
    /// `header_bytes` of what `reader` reads are the header of the row.
    pub fn new(reader: &Reader, numerics: &Numerics, header_bytes: usize) -> Self {
        let (layout, block_bytes) = (RecordLayout::new(numerics), reader.bytes - header_bytes);
        let (block_words, header_words) = (block_bytes.div_ceil(4), header_bytes.div_ceil(4));
        let stored = (0..block_bytes).chain(4 * block_words..4 * block_words + header_bytes);
        let mut bytes = Bytes(stored.map(|at| (at / 4, at as u32 % 4 * 8, 8)).collect());
        let mut ready = Self {
            block_words,
            header_words,
            source_words: block_words + header_words,
            input_words: 0,
            shared: Moves::default(),
            digits: Vec::new(),
            copies: Moves::default(),
            inputs: Moves::default(),
            calculated: Vec::new(),
            codes: CodeLookups::new(&layout, u32::MAX),
            layout,
        };
        reader.expansions.iter().for_each(|expansion| ready.add_digits(expansion, &mut bytes));
        reader.batches.iter().for_each(|batch| ready.add_batch(batch, &bytes));
        ready
    }

    /// What a derive calls: the reader in `cell`, which is made from the bytes of its `steps` and the
    /// text of its `numerics` on first use.
    pub fn derived(
        cell: &'static OnceLock<Self>,
        steps: &[u8],
        numerics: &str,
        header_bytes: usize,
    ) -> &'static Self {
        let written = "the derive writes what the runtime reads";
        cell.get_or_init(|| {
            let reader = Reader::from_bytes(steps).expect(written);
            Self::new(&reader, &numerics.parse().expect(written), header_bytes)
        })
    }

    fn add_digits(&mut self, Expansion { rows, shared, digits }: &Expansion, bytes: &mut Bytes) {
        let inputs = self.input_words..self.input_words + shared.len();
        for (input, gather) in inputs.clone().zip(shared) {
            self.shared.target(input, gather.flip);
            bytes.gather(gather, 0, &mut self.shared);
        }
        let width = rows.iter().flatten().fold(1, |all, digit| all | digit).ilog2() + 1;
        let per_word = (u32::BITS / width) as usize;
        bytes.0.extend(digits.iter().map(|&(field, place)| {
            let word = self.source_words + place / per_word * shared.len() + field;
            (word, (place % per_word) as u32 * width, width)
        }));
        for first in (0..rows[0].len()).step_by(per_word) {
            let entry = |row: &Vec<u8>| {
                let digits = row[first..].iter().take(per_word);
                digits.rfold(0, |later, &digit| later << width | u32::from(digit))
            };
            let (table, first_source) = (rows.iter().map(entry).collect(), self.source_words);
            self.digits.push(DigitLookup { table, inputs: inputs.clone(), first_source });
            self.source_words += shared.len();
        }
        self.input_words = inputs.end;
    }

    fn add_batch(&mut self, Batch { calculation, words }: &Batch, bytes: &Bytes) {
        let copy = match *calculation {
            Calculation::Copy { flip } => Some((0, flip)),
            Calculation::Unsigned { input } => Some((input, 0)),
            _ => None,
        };
        if let Some((input, flip)) = copy {
            for word in words {
                self.copies.target(word.index, word.inputs[input].flip ^ flip);
                bytes.gather(&word.inputs[input], 0, &mut self.copies);
            }
            return;
        }
        let width = |input: usize| {
            let gathers = words.iter().map(|word| &word.inputs[input]);
            let masks = gathers.flat_map(|it| it.moves.iter().map(|it| it.mask).chain([it.flip]));
            u32::BITS - masks.fold(0, |all, mask| all | mask).leading_zeros()
        };
        let widths = Vec::from_iter((0..words[0].inputs.len()).map(width));
        let (first_input, bits) = (self.input_words, widths.iter().sum::<u32>());
        let method = if bits <= MAX_TABLE_BITS {
            let starts =
                Vec::from_iter((0..widths.len()).map(|input| widths[..input].iter().sum::<u32>()));
            for word in words {
                let gathers = word.inputs.iter().zip(&starts);
                let flip = gathers.clone().fold(0, |all, (gather, to)| all | gather.flip << to);
                self.add_input(flip);
                gathers.for_each(|(gather, &to)| bytes.gather(gather, to, &mut self.inputs));
            }
            let entry = |index: u32| {
                let cut = |(start, width): (&u32, &u32)| [index >> start & ((1 << width) - 1)];
                calculation::word(calculation, &Vec::from_iter(starts.iter().zip(&widths).map(cut)))
                    [0]
            };
            Method::Table((0..1 << bits).map(entry).collect())
        } else {
            for gather in words.iter().flat_map(|word| &word.inputs) {
                self.add_input(gather.flip);
                bytes.gather(gather, 0, &mut self.inputs);
            }
            Method::Calculation(calculation.clone(), widths.len())
        };
        let words = words.iter().map(|word| word.index).collect();
        self.calculated.push(Calculated { method, first_input, words });
    }

    fn add_input(&mut self, flip: u32) {
        self.inputs.target(self.input_words, flip);
        self.input_words += 1;
    }

    /// The numerics of its records.
    pub fn numerics(&self) -> &Numerics {
        self.layout.numerics()
    }

    /// Writes every word of a record into `lane`, or as many as `words` has. `block` may go on past
    /// its end, and missing bytes are zero.
    pub fn read(&self, block: &[u8], header: &[u8], lane: usize, words: &mut [Words]) {
        let scratch_words = self.scratch_words().max(self.codes.scratch_words);
        let mut all = vec![[0]; self.layout.words + scratch_words];
        let (record, scratch) = all.split_at_mut(self.layout.words);
        self.load(block, header, 0, scratch);
        self.run(scratch, record);
        self.codes.run(1, record, scratch);
        words.iter_mut().zip(record).for_each(|(words, [word])| words[lane] = *word);
    }

    pub(super) fn scratch_words(&self) -> usize {
        self.source_words + self.input_words
    }

    /// Puts a block, and the header of its row, into one lane of the scratch.
    #[inline(always)]
    pub(super) fn load<const LANES: usize>(
        &self,
        block: &[u8],
        header: &[u8],
        lane: usize,
        scratch: &mut [[u32; LANES]],
    ) {
        let (block_words, rest) = scratch.split_at_mut(self.block_words);
        load_lane(block, 0, lane, block_words);
        if self.header_words > 0 {
            load_lane(header, 0, lane, &mut rest[..self.header_words]);
        }
    }

    /// Writes the records of the loaded blocks, without the codes of codebooks.
    pub(super) fn run<const LANES: usize>(
        &self,
        scratch: &mut [[u32; LANES]],
        words: &mut [[u32; LANES]],
    ) {
        let (sources, inputs) = scratch.split_at_mut(self.source_words);
        self.shared.write(sources, inputs);
        for DigitLookup { table, inputs: fields, first_source } in &self.digits {
            look_up(table, &inputs[fields.clone()], &mut sources[*first_source..]);
        }
        self.copies.write(sources, words);
        self.inputs.write(sources, inputs);
        for Calculated { method, first_input, words: targets } in &self.calculated {
            let inputs = &inputs[*first_input..];
            for (index, &target) in targets.iter().enumerate() {
                match method {
                    Method::Table(table) => {
                        look_up(table, &inputs[index..=index], &mut words[target..])
                    }
                    Method::Calculation(step, count) => {
                        words[target] = calculation::word(step, &inputs[index * count..]);
                    }
                }
            }
        }
    }
}
