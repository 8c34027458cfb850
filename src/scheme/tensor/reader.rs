//! From tensors to records.
//!
//! What a group shares is worked out beforehand, so that every error is found before packing
//! starts. Codes are read as they are needed, from where their row and their column say.

use nibblesmith_dsl::ir::formula::Kind;
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::{FloatFormat, Map, Numerics, QUAD};
use nibblesmith_dsl::ir::record::{PANEL, RecordLayout, Words};
use nibblesmith_dsl::ir::tensor::{BLOCK, Case, DECODED, Declaration, Expr};
use nibblesmith_dsl::ir::types::Type;

use super::bound::Bound;
use super::codes::Codes;
use super::evaluate::Evaluator;
use super::groups::{Groups, LIST_BYTES, Placing};
use super::rings::Views;
use super::stored::Stored;
use super::tables::Tables;
use super::value::Value;
use super::window::Window;
use crate::scheme::packing::PanelRecords;
use crate::scheme::records::{Read, Records};
use crate::sys::memory;
use crate::{Error, Result};

/// Whether a kernel has code for some numerics, and the error for the labels of a case that it lacks.
pub(crate) type Compiled<'c> = (&'c dyn Fn(&Numerics) -> bool, &'c dyn Fn(&str) -> Error);

/// For reading without a kernel.
pub(crate) const ANY_CASE: Compiled = (&|_| true, &|case| Error::new(case));

/// Checks an `[n, k]` matrix, with one of `values` for each member of the scheme.
pub fn open<'a>(
    declaration: &'a Declaration,
    values: &[Value<'a>],
    shape: [usize; 2],
) -> Result<Records<'a>> {
    open_for(declaration, values, &Window::all(shape), ANY_CASE)
}

/// Like [`open`], for a window that lies within its matrix.
pub fn open_window<'a>(
    declaration: &'a Declaration,
    values: &[Value<'a>],
    window: &Window,
) -> Result<Records<'a>> {
    open_for(declaration, values, window, ANY_CASE)
}

pub(crate) fn open_for<'a>(
    declaration: &'a Declaration,
    values: &[Value<'a>],
    window: &Window,
    compiled: Compiled,
) -> Result<Records<'a>> {
    let records = Bound::new(declaration, values, window.whole).and_then(|mut bound| {
        let mut groups = bound.check()?;
        if window.shape() != window.whole {
            bound.narrow(window);
            groups = Groups::new(&bound)?;
        }
        records(&bound, choose(&bound, &groups, compiled)?, &groups)
    });
    records.map_err(|error| error.about(&declaration.name))
}

/// As [`TensorScheme::dequantize`](super::TensorScheme::dequantize).
pub fn dequantize(
    declaration: &Declaration,
    values: &[Value],
    shape: [usize; 2],
) -> Result<Vec<f32>> {
    open(declaration, values, shape)?.dequantize()
}

/// The cases that a scheme may have with these values. They differ only in their block.
pub(crate) fn cases<'d>(declaration: &'d Declaration, values: &[Value]) -> Result<Vec<&'d Case>> {
    Ok(Bound::new(declaration, values, [0, 0])?.cases)
}

/// The first block that the scheme lists which packs nearly as small as any.
fn choose<'d>(bound: &Bound<'d, '_>, groups: &Groups, (has, lack): Compiled) -> Result<&'d Case> {
    let bits = |case: &Case| {
        let (places, repeat) =
            if case.block == DECODED { (bound.k, 1) } else { groups.measure(case.block) };
        let shared = if case.block == DECODED { 0 } else { places.div_ceil(case.block * repeat) };
        places * case.numerics.code_bits as usize + 32 * shared
    };
    let cases: Vec<&Case> =
        bound.cases.iter().copied().filter(|case| has(&case.numerics)).collect();
    let least = cases.iter().map(|case| bits(case)).min().unwrap_or(0);
    cases.into_iter().find(|case| bits(case) <= least + least / 20).ok_or_else(|| {
        let labels = bound.declaration.labels(bound.cases[0]).into_iter();
        let labels = labels
            .filter(|label| label.0 != "block")
            .map(|(key, value)| format!("{key} = {value}"));
        lack(&labels.collect::<Vec<_>>().join(", "))
    })
}

fn records<'a>(bound: &Bound<'a, 'a>, case: &'a Case, groups: &Groups) -> Result<Records<'a>> {
    let (numerics, form) = (&case.numerics, bound.form);
    let mut matrix = Matrix::new([bound.n, bound.k]);
    if numerics.map == Map::Given {
        let unused = vec![0.0; 1 << numerics.code_bits];
        matrix.levels = if groups.cells.is_empty() { unused } else { bound.levels(0)? };
    }
    if groups.cells.is_empty() {
        return Ok(Records::new(numerics, matrix, |_, _, _, words: &mut [Words]| {
            words.fill([0; PANEL])
        }));
    }
    if case.block == DECODED {
        return Ok(Records::new(numerics, matrix, decoded(bound)?));
    }
    if let Some(gain) = &form.gain {
        matrix.gain = Evaluator::once(bound).floats(gain)?[0];
    }
    // Groups are padded to whole blocks, so a row may have many more places than columns.
    memory::require(groups.measure(case.block).0, LIST_BYTES, "the order of columns")?;
    let Placing { columns, cells, repeat } = groups.place(case.block);
    let codes = if form.computed.is_some() {
        Source::Trellis(Views::new(bound, RecordLayout::new(numerics), &columns)?.into())
    } else {
        let padding = harmless_code(&numerics.bound_to(&matrix));
        Source::Codes(Codes::new(bound, &columns, case.block, padding)?)
    };
    let shared = shared_words(bound, numerics, &groups.representatives(), &mut matrix)?;
    let is_in_order = columns.iter().zip(0..bound.k as u32).all(|(&column, place)| column == place);
    (matrix.columns, matrix.repeat) = ((!is_in_order).then_some(columns), repeat);
    let tables = Tables::new(bound, numerics, &groups.representatives())?;
    Ok(Records::new(
        numerics,
        matrix,
        Reader { leading: case.block / QUAD, codes, shared, tables, cells },
    ))
}

/// The code for padding: that of the finite level nearest to 0.
fn harmless_code(numerics: &Numerics) -> u32 {
    (0..1 << numerics.code_bits)
        .filter(|_| numerics.map != Map::Rows)
        .min_by_key(|&code| numerics.level(code).abs().to_bits())
        .unwrap_or(0)
}

/// The words of each cell, and where each goes in a record. Sets the formats of `matrix`.
fn shared_words(
    bound: &Bound,
    numerics: &Numerics,
    cells: &[u32],
    matrix: &mut Matrix,
) -> Result<Vec<(usize, Stored)>> {
    let (layout, form, mut shared) = (RecordLayout::new(numerics), bound.form, Vec::new());
    if let Some((part, zero)) = layout.zero.zip(form.zero.as_ref()) {
        shared.push((part.first, Stored::integers(bound, cells, zero)?));
    }
    let floats = [
        Some((layout.scale.float, &form.scale)),
        layout.float_zero.zip(form.zero.as_ref()),
        layout.offset.map(|parts| parts.float).zip(form.offset.as_ref()),
    ];
    for ((float, declared), format) in
        floats.into_iter().zip(numerics.floats()).zip(&mut matrix.formats)
    {
        let Some(((part, expr), declared)) = float.zip(declared) else { continue };
        let stored = match (declared.format, expr.kind) {
            (FloatFormat::E4m3, Kind::Read(read)) => byte_scales(bound, cells, read, expr)?,
            _ => {
                let stored = Stored::floats(bound, cells, expr)?;
                // A tensor's own type comes first, so that the experts of a layer agree.
                let is_own =
                    |ty| matches!(expr.kind, Kind::Read(read) if bound.type_of(read) == ty);
                let is_bf16 = is_own(Type::Float(FloatFormat::Bf16)) || is_own(Type::E8M0);
                *format = if is_bf16 { FloatFormat::Bf16 } else { stored.narrowest_format() };
                stored
            }
        };
        shared.push((part.first, stored));
    }
    Ok(shared)
}

/// Kernels read these bytes as they are, and know no NaN among them.
fn byte_scales(bound: &Bound, cells: &[u32], read: usize, expr: &Expr) -> Result<Stored> {
    let stored = Stored::bits(bound, cells, read)?;
    let Some((n, cell)) = stored.position(|bits| bits & 0x7f == 0x7f) else { return Ok(stored) };
    let (n, k) = (bound.origin[0] + n, bound.origin[1] + cells[cell] as usize);
    let text = bound.declaration.text(expr);
    Err(Error::new(format!("the scale `{text}` is NaN at n = {n}, k = {k}")))
}

/// The weights themselves, as plain floats.
fn decoded<'a>(bound: &Bound) -> Result<impl Read + use<'a>> {
    let (k, columns) = (bound.k, (0..bound.k as u32).collect::<Vec<_>>());
    let weights = Stored::floats(bound, &columns, &bound.form.weight())?;
    Ok(move |row: usize, block: usize, lane: usize, words: &mut [Words]| {
        for (word, column) in words[..BLOCK].iter_mut().zip(block * BLOCK..) {
            word[lane] = if column < k { weights.get(row, column) } else { 0 };
        }
        words[BLOCK][lane] = 1.0_f32.to_bits();
    })
}

struct Reader<'a> {
    /// The words of a record that hold its codes.
    leading: usize,
    codes: Source<'a>,
    shared: Vec<(usize, Stored)>,
    tables: Tables,
    /// The cell of each block.
    cells: Vec<usize>,
}

enum Source<'a> {
    Codes(Codes<'a>),
    Trellis(Box<Views<'a>>),
}

impl Read for Reader<'_> {
    fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        match &self.codes {
            Source::Codes(codes) => codes.read(row, block, lane, &mut words[..self.leading]),
            Source::Trellis(views) => views.read_codes(row, lane, block, words),
        }
        for (word, stored) in &self.shared {
            words[*word][lane] = stored.get(row, self.cells[block]);
        }
        self.tables.read(row, self.cells[block], lane..lane + 1, words);
    }

    fn read_rows(
        &self,
        first: usize,
        rows: usize,
        block: usize,
        records: &mut PanelRecords,
    ) -> Result<()> {
        match &self.codes {
            Source::Codes(codes) => codes.read_rows(first, rows, block, self.leading, records)?,
            Source::Trellis(views) if records.stores_codes => {
                (0..rows)
                    .for_each(|lane| views.read_codes(first + lane, lane, block, records.words()));
            }
            Source::Trellis(views) => views.read(first, 0..rows, block, records.words()),
        }
        let (words, cell) = (records.words(), self.cells[block]);
        for (word, stored) in &self.shared {
            words[*word] = stored.rows(first, rows, cell);
        }
        self.tables.read(first, cell, 0..rows, words);
        Ok(())
    }
}
