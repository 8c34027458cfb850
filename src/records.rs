//! One matrix of any scheme, as packers read it.

use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::record::{PANEL, Words};

use crate::kernel::KernelSpec;
use crate::mapped::Mapped;
use crate::tensor::internal::Value;
use crate::{Result, Scheme, TensorScheme, choice, tensor};

/// A matrix that has passed every check, and the reader of its records.
pub struct Records<'a> {
    /// What it adds to its numerics.
    pub matrix: Matrix,
    numerics: &'a Numerics,
    reader: Box<dyn Read + 'a>,
    /// Those of its tensors that lie in mapped files. They leave the resident set with it.
    mapped: Vec<Mapped<'a>>,
    /// The length of a row, if there is one tensor and it holds row after row.
    row_bytes: Option<usize>,
}

/// How much of a long matrix is packed between two releases.
const RELEASE_BYTES: usize = 16 << 20;

pub(crate) trait Read: Send + Sync {
    fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]);

    fn read_rows(&self, first: usize, rows: usize, block: usize, words: &mut [Words]) {
        (0..rows).for_each(|lane| self.read(first + lane, block, lane, words));
    }
}

impl<F: Fn(usize, usize, usize, &mut [Words]) + Send + Sync> Read for F {
    #[inline(always)]
    fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        self(row, block, lane, words);
    }
}

impl<'a> Records<'a> {
    pub(crate) fn new(numerics: &'a Numerics, matrix: Matrix, reader: impl Read + 'a) -> Self {
        Self { matrix, numerics, reader: Box::new(reader), mapped: Vec::new(), row_bytes: None }
    }

    /// Says that it reads `bytes`, which hold row after row.
    pub(crate) fn in_rows(self, bytes: &'a [u8]) -> Self {
        let row_bytes = bytes.len().checked_div(self.matrix.n);
        Self { mapped: Vec::from_iter(Mapped::new(bytes)), row_bytes, ..self }
    }

    /// Now and then releases the mapped rows before the panel that starts at row `first`.
    pub(crate) fn release_before(&self, first: usize) {
        let ([mapped], Some(row_bytes)) = (&self.mapped[..], self.row_bytes) else { return };
        let run = RELEASE_BYTES.div_ceil(row_bytes).next_multiple_of(PANEL);
        if first.is_multiple_of(run) {
            // Other threads may still be in the last run, and bring some of it back.
            mapped.release(first.saturating_sub(2 * run) * row_bytes..first * row_bytes);
        }
    }

    /// The numerics of its records.
    pub fn numerics(&self) -> &'a Numerics {
        self.numerics
    }

    /// Writes the record of one block of places into a lane.
    pub fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        self.reader.read(row, block, lane, words);
    }

    /// The same for the first `rows` of the panel that starts at row `first`, which is faster.
    pub fn read_rows(&self, first: usize, rows: usize, block: usize, words: &mut [Words]) {
        self.reader.read_rows(first, rows, block, words);
    }
}

/// A scheme of either kind. A kernel names it, so that a wrong `weights` gets this advice.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a scheme",
    note = "add `#[derive(Scheme)]` to `{Self}`"
)]
pub trait AnyScheme {
    /// Something to name.
    const IS_SCHEME: () = ();

    /// A hash of its name and numerics, which a kernel compares with those that it was given.
    const IDENTITY: u64;
}

#[diagnostic::do_not_recommend]
impl<S: Scheme> AnyScheme for S {
    const IDENTITY: u64 = <S as Scheme>::IDENTITY;
}

/// What a kernel packs: the bytes of blocks, or the struct of a tensor scheme.
pub trait Weights<'a> {
    /// Checks an `[n, k]` matrix, and picks the one of a kernel's `specs` that multiplies by it.
    fn open(
        self,
        specs: &'static [KernelSpec],
        shape: [usize; 2],
    ) -> Result<(&'static KernelSpec, Records<'a>)>;
}

impl<'a> Weights<'a> for &'a [u8] {
    fn open(
        self,
        specs: &'static [KernelSpec],
        shape: [usize; 2],
    ) -> Result<(&'static KernelSpec, Records<'a>)> {
        let spec = choice::only(specs, "pack_as")?;
        Ok((spec, spec.open(self, shape)?))
    }
}

impl<'a, S: TensorScheme<'a>> Weights<'a> for S {
    fn open(
        self,
        specs: &'static [KernelSpec],
        shape: [usize; 2],
    ) -> Result<(&'static KernelSpec, Records<'a>)> {
        // As text, since a level may be NaN.
        let find = |numerics: &Numerics| {
            let wanted = numerics.to_string();
            specs.iter().find(|spec| spec.signature().numerics().to_string() == wanted)
        };
        let (kernel, has) = (specs[0].kernel(), |numerics: &Numerics| find(numerics).is_some());
        let values = self.values();
        let mapped = values.iter().filter_map(|value| match value {
            Value::Tensor(_, bytes) => Mapped::new(bytes),
            _ => None,
        });
        let records = Records {
            mapped: mapped.collect(),
            ..tensor::open_for(S::declaration(), &values, shape, (kernel, &has))?
        };
        Ok((find(records.numerics()).expect("only what is compiled is chosen"), records))
    }
}
