//! Stacks experts as they come, so that the host holds one at a time.

use std::sync::Arc;

use nibblesmith_dsl::gpu::joint::MAX_EXPERTS;
use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::ir::numerics::FloatFormat;

use super::matrix::{DeviceMatrix, Stack};
use super::{Experts, Matmul, Target, packer};
use crate::scheme::records::Records;
use crate::spec::load::Pack;
use crate::spec::{KernelSpec, Weights};
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{Error, ErrorKind, Format, Kernel, Result};

/// Where the shards of experts go: a launcher's device, or for a [`Target`] the host's memory.
pub trait Store: Sized {
    /// One shard.
    type Buffer;
    /// The experts with their shards.
    type Packed;

    /// What the experts are packed for.
    fn device(&self) -> &Target;

    /// A buffer of zeros. `bytes` is a multiple of 4, and not 0.
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;

    /// Copies `bytes` into `buffer`, from byte `at` on. Both are multiples of 4.
    fn write(&self, buffer: &mut Self::Buffer, at: usize, bytes: &[u8]) -> Result<()>;

    /// Puts the two together.
    fn packed(experts: Experts, shards: Vec<Self::Buffer>) -> Self::Packed;
}

impl Store for Target {
    type Buffer = Vec<u8>;
    type Packed = (Experts, Vec<Vec<u8>>);

    fn device(&self) -> &Target {
        self
    }

    fn allocate(&self, bytes: usize) -> Result<Vec<u8>> {
        let mut buffer = memory::reserved(bytes, "packed experts")?;
        buffer.resize(bytes, 0);
        Ok(buffer)
    }

    fn write(&self, buffer: &mut Vec<u8>, at: usize, bytes: &[u8]) -> Result<()> {
        buffer[at..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn packed(experts: Experts, shards: Vec<Vec<u8>>) -> Self::Packed {
        (experts, shards)
    }
}

/// A stack in the making. Each expert may have its own tensor scale, gain, order of columns
/// and vectors of a transform.
pub struct Stacker<'a, S: Store> {
    store: &'a S,
    count: usize,
    /// The first expert, which all others must be like.
    first: Option<Experts>,
    /// Each expert's tensor scale and gain.
    factors: Vec<[f32; 2]>,
    /// Whether each expert gathers its columns, and its table.
    tables: Vec<(bool, Option<Arc<[u32]>>)>,
    shards: Vec<S::Buffer>,
}

impl<'a, S: Store> Stacker<'a, S> {
    /// For `count` experts.
    pub fn new(store: &'a S, count: usize) -> Result<Self> {
        ensure!(
            (1..=MAX_EXPERTS).contains(&count),
            TooLarge,
            "on a GPU a layer has 1 to {MAX_EXPERTS} experts, not {count}"
        );
        let (factors, tables, shards) = Default::default();
        Ok(Self { store, count, first: None, factors, tables, shards })
    }

    /// The experts of a tensor of the shape `[count, n, k]`, in the block scheme that `format` picks.
    pub(crate) fn of_blocks<K: Kernel>(
        store: &'a S,
        format: Format,
        bytes: &[u8],
        [count, n, k]: [usize; 3],
    ) -> Result<S::Packed> {
        format.with(K::specs(), |spec| {
            let mut stacker = Self::new(store, count)?;
            let too_many = || {
                ErrorKind::TooLarge
                    .error(format!("{count} experts of {n} rows are too many to address"))
            };
            // This checks the length, with the numbers that the caller gave.
            spec.open(bytes, [count.checked_mul(n).ok_or_else(too_many)?, k])?;
            let len = bytes.len() / count;
            for index in 0..count {
                stacker.push(spec, &spec.open(&bytes[index * len..][..len], [n, k])?)?;
            }
            stacker.finish()
        })
    }

    /// Experts of `shape` that each have weights of their own.
    pub(crate) fn of_each<'w, K: Kernel>(
        store: &'a S,
        experts: impl Iterator<Item: Weights<'w>>,
        shape: [usize; 2],
    ) -> Result<S::Packed> {
        let open =
            |(index, weights)| Weights::open(weights, K::specs(), shape).map_err(about(index));
        let mut all = memory::try_collect(experts.enumerate().map(open), "the experts")?;
        Self::of_all(store, all.len(), &mut |pack| {
            all.iter_mut().try_for_each(|(spec, records)| pack(spec, records))
        })
    }

    /// The experts that `each` hands over. A matrix keeps its scales in the narrowest float type
    /// that holds them, and a stack has one type. So where experts differ, `each` runs again, and
    /// all get `f32`.
    pub(super) fn of_all(
        store: &'a S,
        count: usize,
        each: &mut dyn FnMut(Pack) -> Result<()>,
    ) -> Result<S::Packed> {
        let mut is_wide = [false; 3];
        loop {
            let (mut stacker, mut first, was_wide) = (Self::new(store, count)?, None, is_wide);
            each(&mut |spec, records| {
                let formats = &mut records.matrix.formats;
                let first = *first.get_or_insert(*formats);
                for (at, format) in formats.iter_mut().enumerate() {
                    is_wide[at] |= *format != first[at];
                    *format = if is_wide[at] { FloatFormat::F32 } else { *format };
                }
                if is_wide == was_wide { stacker.push(spec, records) } else { Ok(()) }
            })?;
            if is_wide == was_wide {
                return stacker.finish();
            }
        }
    }

    /// Packs the next expert, and copies it to the store.
    pub fn push(&mut self, spec: &'static KernelSpec, records: &Records) -> Result<()> {
        let packed = Matmul::with_records(spec, self.store.device(), records);
        let (matmul, shards) = packed.map_err(about(self.factors.len()))?;
        self.push_packed(&matmul, &shards)
    }

    /// Copies the next expert to the store. `shards` are what `matmul` packed.
    pub fn push_packed(&mut self, matmul: &Matmul, shards: &[Vec<u8>]) -> Result<()> {
        let (index, count, expert) = (self.factors.len(), self.count, &matmul.matrix);
        ensure!(index < count, "there are more than the {count} experts that were announced");
        let first = match &mut self.first {
            Some(first) => &first.matrix,
            vacant => {
                let (matrix, chooser) = (stack_of(expert, count)?, matmul.chooser.clone());
                &vacant.insert(Experts { matrix, chooser }).matrix
            }
        };
        check_alike(first, expert).map_err(about(index))?;

        let (header, bytes) = (first.header.len(), first.bytes_of(first.n));
        let in_shard = index % first.stack.expect("it was stacked above").shard_experts;
        if in_shard == 0 {
            let mut shard = self.store.allocate(first.shard_bytes(self.shards.len()))?;
            if header > 0 {
                self.store.write(&mut shard, 0, &first.header)?;
            }
            self.shards.push(shard);
        }
        if let Some(shard) = self.shards.last_mut().filter(|_| bytes > 0) {
            self.store.write(shard, header + in_shard * bytes, &shards[0][header..][..bytes])?;
        }

        let alike = if expert.columns == first.columns { first } else { expert };
        self.tables.push((expert.form.gathers, alike.columns.clone()));
        self.factors.push([expert.tensor_scale, expert.gain.unwrap_or(1.0)]);
        Ok(())
    }

    /// The stack, once every expert was pushed.
    pub fn finish(self) -> Result<S::Packed> {
        let Self { store, count, first, factors, tables, mut shards } = self;
        let missing = || Error::new(format!("there are {} of {count} experts", factors.len()));
        let mut experts = first.filter(|_| factors.len() == count).ok_or_else(missing)?;
        let matrix = &mut experts.matrix;
        let stack = matrix.stack.as_mut().expect("the first expert was stacked");
        if tables.iter().any(|table| *table != tables[0]) {
            matrix.form.gathers = tables.iter().any(|(gathers, _)| *gathers);
            stack.expert_columns = matrix.form.words(matrix.n, matrix.places) as usize;
            let words = count.saturating_mul(stack.expert_columns);
            let mut all = memory::reserved(words, "the columns of experts")?;
            for (gathers, table) in &tables {
                all.extend(
                    (0..matrix.places as u32).take_while(|_| matrix.form.gathers && !gathers),
                );
                all.extend(table.as_deref().unwrap_or_default());
            }
            matrix.columns = Some(all.into());
        }
        for (index, (shard, own)) in shards.iter_mut().zip(stack.shards()).enumerate() {
            let bytes = factors[own].as_flattened().iter().flat_map(|factor| factor.to_le_bytes());
            store.write(shard, matrix.panels_end(index), &Vec::from_iter(bytes))?;
        }
        if let Some(columns) = &matrix.columns {
            let (bytes, limit) = (4 * columns.len(), matrix.target.binding_bytes);
            ensure!(
                bytes <= limit,
                TooLarge,
                "the columns and vectors of {count} experts take {bytes} bytes, but the device binds at most {limit}"
            );
            let mut table = store.allocate(bytes.max(4))?;
            store.write(&mut table, 0, &packer::table(columns))?;
            shards.push(table);
        }
        Ok(S::packed(experts, shards))
    }
}

fn about(index: usize) -> impl Fn(Error) -> Error {
    move |error| error.about(format_args!("expert {index}"))
}

/// Where `count` experts like this one lie.
fn stack_of(expert: &DeviceMatrix, count: usize) -> Result<DeviceMatrix> {
    let (bytes, limit) = (expert.bytes_of(expert.n), expert.target.binding_bytes);
    // The factors are rounded up to a vector.
    let fixed = expert.header.len() + VECTOR_BYTES - Stack::FACTOR_BYTES;
    let shard_experts = (limit.saturating_sub(fixed) / (bytes + Stack::FACTOR_BYTES)).min(count);
    ensure!(
        shard_experts > 0,
        TooLarge,
        "an expert takes {} bytes, but the device binds at most {limit}",
        fixed + bytes + Stack::FACTOR_BYTES
    );
    let mut stack = expert.clone();
    stack.stack = Some(Stack { count, shard_experts, expert_columns: 0 });
    Ok(stack)
}

/// One program reads all experts, so they may differ only in what it reads as data.
fn check_alike(first: &DeviceMatrix, expert: &DeviceMatrix) -> Result<()> {
    let (shape, own_shape) = ([first.n, first.k], [expert.n, expert.k]);
    ensure!(own_shape == shape, "it has the shape {own_shape:?}, but the first has {shape:?}");
    let (layout, own) = (&first.kernel.layout, &expert.kernel.layout);
    let groups =
        |matrix: &DeviceMatrix| matrix.kernel.layout.fields.first().map(|field| field.group);
    let difference = if !expert.form.has_transform_of(first.form) {
        "the parts or the Hadamard blocks of its transform"
    } else if first.kernel.reads(&expert.kernel) {
        if expert.places == first.places {
            return Ok(());
        }
        "the padding that its groups of columns need"
    } else if expert.kernel.fingerprint != first.kernel.fingerprint {
        "its format"
    } else if groups(expert) != groups(first) {
        "the length of its groups"
    } else if own.fields != layout.fields {
        "the float type of its scales, zero points or offsets"
    } else {
        "its table of levels"
    };
    Err(ErrorKind::Unsupported.error(format!(
        "it differs from the first in {difference}, which the experts of a layer must share on a GPU"
    )))
}
