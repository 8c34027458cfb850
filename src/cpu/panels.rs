//! The packer: from any scheme's records to the layout that kernels read.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use half::{bf16, f16};
use nibblesmith_dsl::cpu::panel::{CodeSlice, Coding, LINE, PanelField, PanelLayout, Source};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::{FloatFormat, QUAD};
use nibblesmith_dsl::ir::record::{PANEL, RecordLayout, Words};
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::codebooks::join_indices;
use super::placement::Placement;
use super::row_terms::RowTerms;
use super::tensor_scales::TensorScales;
use crate::sys::error::ensure;
use crate::sys::memory::{self, Buffer};
use crate::sys::pool::Pool;
use crate::{Error, Result};

/// The fewest bytes that are worth handing to another thread.
const TASK_BYTES: usize = 256 << 10;

/// The blocks between two copies of a row's scale in the mode `quantized`.
const QUANTIZED_REPEAT: usize = 8;

/// Writes the records of one block of the rows of a panel: `(first row, rows, block, words)`.
pub(crate) type ReadRows<'a> = &'a (dyn Fn(usize, usize, usize, &mut [Words]) + Sync);

/// A matrix as whole panels, one after another. Rows past its end are zero.
#[derive(Clone)]
pub struct Panels {
    pub(crate) data: Buffer,
    pub(crate) n: usize,
    /// Columns, as the caller counts them.
    pub(crate) k: usize,
    /// Columns as kernels count them: whole blocks.
    pub(crate) places: usize,
    /// Weights in a block of a row.
    pub(crate) block: usize,
    pub(crate) panel_bytes: usize,
    /// Its records have the matrix's levels and gain.
    pub(crate) layout: Arc<PanelLayout>,
    /// Where the columns go; `None` if each is in its own place.
    pub(crate) placement: Option<Arc<Placement>>,
    pub(crate) given: Arc<Given>,
    /// The terms of each panel, in the mode `quantized` and no other.
    pub(crate) row_terms: Option<Arc<[RowTerms]>>,
    pub(crate) tensor_scales: TensorScales,
}

/// What micro-kernels learn of a matrix at run time. `templates/simd/stream.rs.tera` has its twin.
#[repr(C)]
pub(crate) struct Given {
    levels: [f32; 256],
    gain: f32,
    repeat: u32,
    /// The formats of the scale, the float zero and the offset: 0 for `f16`, 1 for `bf16`, 2 for `f32`.
    formats: [u8; 3],
}

impl Given {
    fn new(matrix: &Matrix) -> Self {
        Self {
            levels: std::array::from_fn(|code| matrix.levels.get(code).copied().unwrap_or(0.0)),
            gain: matrix.gain,
            repeat: matrix.repeat as u32,
            formats: matrix.formats.map(|format| match format {
                FloatFormat::F16 => 0,
                FloatFormat::Bf16 => 1,
                _ => 2,
            }),
        }
    }
}

impl Panels {
    /// Packs `n` rows of `k` weights, which are whole blocks in order.
    pub fn pack(
        signature: &Signature,
        [n, k]: [usize; 2],
        read: impl Fn(usize, usize, usize, &mut [Words]) + Sync,
    ) -> Result<Self> {
        let block = signature.numerics().block;
        ensure!(k.is_multiple_of(block), "k = {k} is not a multiple of the block length {block}");
        Self::pack_matrix(signature, Matrix::new([n, k]), read)
    }

    /// Packs `matrix`. `read(row, block, lane, words)` writes the record of one block of places
    /// into a lane.
    pub fn pack_matrix(
        signature: &Signature,
        matrix: Matrix,
        read: impl Fn(usize, usize, usize, &mut [Words]) + Sync,
    ) -> Result<Self> {
        // Only this loop is compiled for each scheme, so that its reader is inlined.
        Self::pack_rows(signature, matrix, &|first, rows, block, words| {
            (0..rows).for_each(|lane| read(first + lane, block, lane, words));
        })
    }

    /// The size of the packed weights.
    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    /// A matrix of some of its rows, which are whole panels, in the same memory.
    pub(crate) fn part(&self, rows: Range<usize>) -> Self {
        let panels = rows.start / PANEL..rows.end / PANEL;
        let terms = |terms: &Arc<[RowTerms]>| terms.get(panels.clone()).unwrap_or_default().into();
        Self {
            data: self.data.part(panels.start * self.panel_bytes..panels.end * self.panel_bytes),
            n: rows.len(),
            layout: self.layout.clone(),
            placement: self.placement.clone(),
            given: self.given.clone(),
            row_terms: self.row_terms.as_ref().map(terms),
            tensor_scales: self.tensor_scales.part(rows.clone()),
            ..*self
        }
    }

    /// Like [`pack_matrix`](Self::pack_matrix), for a reader of a panel's rows at once.
    pub fn pack_rows(signature: &Signature, mut matrix: Matrix, read: ReadRows) -> Result<Self> {
        let numerics = signature.numerics();
        matrix.validate(numerics).map_err(Error::new)?;
        let is_quantized = signature.mode() == Mode::Quantized;
        if is_quantized && numerics.repeats {
            // A row has one scale, so any number is right. K blocks end only where it is stored.
            matrix.repeat = QUANTIZED_REPEAT;
        }
        let mut layout = PanelLayout::of(signature, &matrix);
        layout.record = RecordLayout::new(&numerics.bound_to(&matrix));
        let (n, k, places, block) = (matrix.n, matrix.k, matrix.places(numerics), numerics.block);
        let (panels, blocks) = (n.div_ceil(PANEL), places / block);
        ensure!(
            blocks.checked_mul(layout.bytes).and_then(|most| most.checked_mul(panels)).is_some(),
            TooLarge,
            "{n} x {k} weights are too many to address"
        );
        let row_terms =
            is_quantized.then(|| RowTerms::new(signature, &matrix, read)).transpose()?;
        let panel_bytes = layout.bytes_of(blocks);
        let mut data = Buffer::new(panels * panel_bytes)?;
        if !data.is_empty() {
            Writer::new(&layout).write_all([n, blocks], read, &mut data)?;
        }
        Ok(Self {
            data,
            n,
            k,
            places,
            block,
            panel_bytes,
            layout: Arc::new(layout),
            given: Arc::new(Given::new(&matrix)),
            row_terms,
            tensor_scales: TensorScales::new(&[matrix.tensor_scale], n),
            placement: Placement::new(matrix, places)?.map(Arc::new),
        })
    }
}

/// What writing a block needs of the layout, worked out once: blocks can be tiny.
struct Writer<'a> {
    layout: &'a PanelLayout,
    fields: Vec<PanelField>,
    /// For each line of codes, the slices in it and the word of the record that each comes from.
    lines: Vec<Vec<(usize, CodeSlice)>>,
}

impl<'a> Writer<'a> {
    fn new(layout: &'a PanelLayout) -> Self {
        let block = layout.record.numerics().block;
        let mut lines = vec![Vec::new(); block / layout.step * layout.step_lines];
        for quad in 0..block / QUAD {
            let (step, in_step) = (quad / layout.quads.len(), quad % layout.quads.len());
            for slice in &layout.quads[in_step] {
                if let Source::Line(line) = slice.source {
                    lines[step * layout.step_lines + line].push((quad, *slice));
                }
            }
        }
        Self { layout, fields: layout.fields().collect(), lines }
    }

    /// Writes `n` rows of `blocks` blocks. A task has whole *groups*: blocks that share fields.
    fn write_all(
        &self,
        [n, blocks]: [usize; 2],
        read: ReadRows,
        mut data: &mut [u8],
    ) -> Result<()> {
        let (layout, repeat) = (self.layout, self.layout.repeat);
        let row_groups = blocks.div_ceil(repeat);
        let groups = n.div_ceil(PANEL) * row_groups;
        let task_groups = TASK_BYTES.div_ceil(layout.bytes_of(repeat));
        let start = |group: usize| {
            group / row_groups * layout.bytes_of(blocks)
                + layout.bytes_of(group % row_groups * repeat)
        };
        let chunk = |first: usize| {
            let len = start(groups.min(first + task_groups)) - start(first);
            Mutex::new(data.split_off_mut(..len).expect("the groups make up the data"))
        };
        let chunks = memory::collect((0..groups).step_by(task_groups).map(chunk), "packing")?;
        Pool::global().for_each(chunks.len(), &|_, task| {
            let mut chunk = chunks[task].lock().expect("each chunk is taken once");
            let (mut out, mut words) = (&mut chunk[..], vec![[0; PANEL]; layout.words]);
            let group = task * task_groups;
            let (mut first, mut index) = (group / row_groups * PANEL, group % row_groups * repeat);
            while !out.is_empty() {
                let end = blocks.min(index + repeat);
                for block in index..end {
                    if n - first < PANEL {
                        words.fill([0; PANEL]);
                    }
                    read(first, PANEL.min(n - first), block, &mut words);
                    if block == index {
                        self.write_fields(&mut words, out);
                        out = &mut out[layout.codes_at..];
                    }
                    self.write_codes(&words, out);
                    out = &mut out[layout.code_bytes()..];
                }
                (first, index) = if end == blocks { (first + PANEL, 0) } else { (first, end) };
            }
        });
        Ok(())
    }

    fn write_fields(&self, words: &mut [Words], out: &mut [u8]) {
        self.layout.lookups.iter().for_each(|lookup| join_indices(lookup, words));
        for field in &self.fields {
            let values = &mut words[field.part.first..][..field.count];
            encode(field.coding, values.as_flattened_mut());
            write_field(field, values, &mut out[field.at..]);
        }
    }

    fn write_codes(&self, words: &[Words], out: &mut [u8]) {
        for (out, slices) in out.as_chunks_mut::<LINE>().0.iter_mut().zip(&self.lines) {
            let mut line = [0; PANEL];
            for (quad, slice) in slices {
                for (lane, codes) in line.iter_mut().zip(&words[*quad]) {
                    *lane |= slice.store(*codes);
                }
            }
            out.copy_from_slice(line.map(u32::to_ne_bytes).as_flattened());
        }
    }
}

/// Leaves what is stored of each word in its low bits.
fn encode(coding: Coding, words: &mut [u32]) {
    let words = words.iter_mut();
    match coding {
        Coding::Steps(small) => {
            words
                .for_each(|word| *word = word.saturating_sub(small.min as u32) / small.step as u32);
        }
        Coding::Narrowed(FloatFormat::F16) => {
            words.for_each(|word| *word = f16::from_f32(f32::from_bits(*word)).to_bits().into());
        }
        Coding::Narrowed(FloatFormat::Bf16) => {
            words.for_each(|word| *word = bf16::from_f32(f32::from_bits(*word)).to_bits().into());
        }
        _ => {}
    }
}

fn write_field(field: &PanelField, values: &[Words], out: &mut [u8]) {
    fn write<const BYTES: usize>(out: &mut [u8], rows: impl Iterator<Item = [[u8; BYTES]; PANEL]>) {
        let containers = out.as_chunks_mut().0.as_chunks_mut().0;
        containers.iter_mut().zip(rows).for_each(|(out, row)| *out = row);
    }
    let mask = u32::MAX >> (32 - field.bits);
    let rows = values.chunks(field.per_container()).map(|values| {
        let mut containers = [0; PANEL];
        for (index, values) in values.iter().enumerate() {
            for (container, value) in containers.iter_mut().zip(values) {
                *container |= (value & mask) << (index * field.bits);
            }
        }
        containers
    });
    match field.container_bytes() {
        1 => write(out, rows.map(|row| row.map(|container| [container as u8]))),
        2 => write(out, rows.map(|row| row.map(|container| (container as u16).to_ne_bytes()))),
        _ => write(out, rows.map(|row| row.map(u32::to_ne_bytes))),
    }
}
