//! The packer: from any scheme's records to the layout that kernels read.

use std::ops::Range;
use std::sync::Arc;

use nibblesmith_dsl::cpu::panel::PanelLayout;
use nibblesmith_dsl::cpu::space::MAX_PANELS;
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::{FloatFormat, Map};
use nibblesmith_dsl::ir::record::{PANEL, RecordLayout, Words};
use nibblesmith_dsl::ir::signature::{Mode, Signature};
use nibblesmith_dsl::ir::transform::Transform;

use super::placement::Placement;
use super::row_tables;
use super::row_terms::RowTerms;
use super::tensor_scales::TensorScales;
use super::writer::Writer;
use crate::scheme::packing::{ReadRows, by_panel};
use crate::scheme::records::Records;
use crate::sys::error::ensure;
use crate::sys::memory::Buffer;
use crate::{Error, Result};

/// The blocks between two copies of a row's scale in the mode `quantized`.
const QUANTIZED_REPEAT: usize = 8;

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
    /// One, or under `Map::Rows` one for each panel and for those that a last tile reads past the end.
    pub(crate) given: Arc<[Given]>,
    /// The terms of each panel, in the mode `quantized` and no other.
    pub(crate) row_terms: Option<Arc<[RowTerms]>>,
    pub(crate) tensor_scales: TensorScales,
    pub(crate) transform: Transform,
}

/// What micro-kernels learn of a matrix at run time. `templates/simd/stream.rs.tera` has its twin.
#[derive(Clone)]
#[repr(C)]
pub(crate) struct Given {
    /// Under `Map::Rows`, the [differences](super::row_tables) of a panel's levels.
    pub levels: [u32; 256],
    gain: f32,
    repeat: u32,
    /// The formats of the scale, the float zero and the offset: 0 for `f16`, 1 for `bf16`, 2 for `f32`.
    formats: [u8; 3],
}

impl Given {
    fn new(matrix: &Matrix) -> Self {
        Self {
            levels: std::array::from_fn(|code| {
                matrix.levels.get(code).map_or(0, |level| level.to_bits())
            }),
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
        Self::pack_rows(signature, matrix, &by_panel(read))
    }

    /// Packs the matrix of `records`.
    pub fn pack_records(signature: &Signature, records: &Records) -> Result<Self> {
        Self::pack_rows(signature, records.matrix.clone(), &|first, rows, block, panel| {
            records.read_rows(first, rows, block, panel)
        })
    }

    /// The size of the packed weights.
    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    /// Which of `given` the panel of `row` has.
    pub(crate) fn given_at(&self, row: usize) -> usize {
        if self.layout.record.levels.is_empty() { 0 } else { row / PANEL }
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
            given: self.given[self.given_at(rows.start)..]
                .iter()
                .take(panels.len() + MAX_PANELS)
                .cloned()
                .collect(),
            row_terms: self.row_terms.as_ref().map(terms),
            tensor_scales: self.tensor_scales.part(rows.clone()),
            transform: Transform {
                output: self.transform.output.part(rows.clone()),
                ..self.transform.clone()
            },
            ..*self
        }
    }

    /// Like [`pack_matrix`](Self::pack_matrix), for a reader of a panel's rows at once.
    pub fn pack_rows(signature: &Signature, mut matrix: Matrix, read: ReadRows) -> Result<Self> {
        let numerics = signature.numerics();
        matrix.validate(numerics).map_err(Error::new)?;
        check_transform(signature, &matrix.transform)?;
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
        let given = match numerics.map {
            Map::Rows => row_tables::given(&layout.record, Given::new(&matrix), [n, blocks], read)?,
            _ => [Given::new(&matrix)].into(),
        };
        Ok(Self {
            data,
            n,
            k,
            places,
            block,
            panel_bytes,
            layout: Arc::new(layout),
            given,
            row_terms,
            tensor_scales: TensorScales::new(&[matrix.tensor_scale], n),
            transform: matrix.transform.clone(),
            placement: Placement::new(matrix, places)?.map(Arc::new),
        })
    }
}

/// Checks that the mode can have `transform`, on any back end.
pub(crate) fn check_transform(signature: &Signature, transform: &Transform) -> Result<()> {
    ensure!(
        signature.mode() != Mode::Quantized || !transform.has_input(),
        Unsupported,
        "these weights transform their input, which cannot be done to the codes of \
         `activations = quantized`; use `i8`, `i16` or `f32`"
    );
    Ok(())
}
