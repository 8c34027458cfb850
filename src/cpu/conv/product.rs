//! A convolution as a matmul for each group, on the kernel's own tiles. Its rows are patches, which
//! the driver asks for one at a time.

use nibblesmith_dsl::cpu::variant::Variant;
use nibblesmith_dsl::ir::conv::{Filter, Geometry, Integers, Walk};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::QUAD;
use nibblesmith_dsl::ir::signature::Signature;

use super::call::Call;
use super::numbers::columns;
use super::patches::{Lane, Patch, Segment};
use super::tiles::WIDTH;
use super::weights::Read;
use crate::Result;
use crate::cpu::driver::source::Source;
use crate::cpu::driver::work::WorkingSet;
use crate::cpu::driver::{Activations, Plan, Sums, chunks};
use crate::cpu::panels::Panels;
use crate::spec::Routines;
use crate::sys::memory;
use crate::values::element::Values;

/// The patches that are prepared at once, for each thread, if they were `f32`.
const PASS_BYTES: usize = 2 << 20;
/// However long patches are, fewer would not pay for reading the weights.
const LEAST_ROWS: usize = 12;

#[derive(Clone)]
pub(super) struct Product {
    groups: Vec<Panels>,
    /// The order of a patch.
    channels_last: bool,
}

impl Product {
    /// `integers` are the same weights, if the activations are quantized.
    pub fn pack(
        filter: &Filter,
        (signature, matrix, read): (&Signature, &Matrix, Read),
        integers: Option<&Integers>,
    ) -> Result<Self> {
        let (numerics, n) = (signature.numerics(), filter.group_outputs());
        // The order of integer sums is free, so codes move to the one that is gathered fastest.
        let movable = integers.filter(|_| !filter.channels_last && numerics.decoding.is_stored());
        let order = columns(filter, [0; 3], true)?;
        let mut codes = [0; 256];
        for (code, level) in (0..=u8::MAX).zip(numerics.integer_levels().unwrap_or_default()) {
            codes[usize::from(level as u8)] = code;
        }
        let group = |group: usize| {
            let part = Matrix { n, ..matrix.clone() };
            Panels::pack_matrix(signature, part, |row, block, lane, words| {
                let row = group * n + row;
                read(row, block, lane, words);
                let Some(Integers { levels, .. }) = movable else { return };
                for (quad, word) in words[..numerics.block / QUAD].iter_mut().enumerate() {
                    let mut bytes = word[lane].to_le_bytes();
                    for (byte, place) in
                        bytes.iter_mut().zip(block * numerics.block + quad * QUAD..)
                    {
                        if let Some(column) = matrix.column(place) {
                            *byte =
                                codes[usize::from(levels[row * matrix.k + order[column]] as u8)];
                        }
                    }
                    word[lane] = u32::from_le_bytes(bytes);
                }
            })
        };
        let groups = memory::try_collect((0..filter.groups).map(group), "packed weights")?;
        Ok(Self { groups, channels_last: filter.channels_last || movable.is_some() })
    }

    pub fn bytes(&self) -> usize {
        self.groups.iter().map(Panels::bytes).sum()
    }

    fn pass_rows(&self, threads: usize) -> usize {
        (threads * PASS_BYTES / (size_of::<f32>() * self.groups[0].places)).max(LEAST_ROWS)
    }

    /// # Safety
    /// The contract of [`Plan::new`] holds for `tile`.
    pub unsafe fn scratch_bytes(
        &self,
        tile: (Variant, Routines),
        m: usize,
        threads: usize,
    ) -> usize {
        let panels = &self.groups[0];
        // SAFETY: the caller's promise.
        let plan = unsafe { Plan::new(panels, tile.0, tile.1) };
        let room = size_of::<f32>() * (panels.k + WIDTH);
        plan.scratch_bytes(m.min(self.pass_rows(threads)), threads, room)
    }

    /// # Safety
    /// The contract of [`Plan::new`] holds for `tile`.
    pub unsafe fn run(
        &self,
        tile: (Variant, Routines),
        call: &Call,
        scratch: &mut [u8],
    ) -> Result<()> {
        let (Geometry { filter, .. }, [m, n, k]) = (call.geometry, call.geometry.product());
        let walks = call.geometry.walks([0; 3]);
        let in_place = call.is_pointwise();
        let pass_rows = m.div_ceil(m.div_ceil(self.pass_rows(call.team.threads())));
        for (group, panels) in self.groups.iter().enumerate() {
            // SAFETY: the caller's promise.
            let plan = unsafe { Plan::new(panels, tile.0, tile.1) };
            let patch = Patch::of(filter, &walks, group, self.channels_last);
            for pass in chunks(0..m, pass_rows) {
                let patches = Patches { call, walks, patch, first: pass.start, k, in_place };
                let x = match call.scales {
                    Some(_) => Activations::Codes(&patches, call.input.codec.unsigned()),
                    None => Activations::Floats(&patches),
                };
                let work = plan.work(pass.len(), &mut WorkingSet::default());
                plan.run_stages(call.team.part(work), scratch, pass.len(), x, &|sums| {
                    let rows = pass.start + sums.rows.start..pass.start + sums.rows.end;
                    let columns = group * n + sums.columns.start..group * n + sums.columns.end;
                    (call.finish)(Sums { rows, columns, ..sums });
                })?;
            }
        }
        Ok(())
    }
}

/// The patches of one group, from the output pixel `first` on.
struct Patches<'a> {
    call: &'a Call<'a>,
    walks: [Walk; 3],
    patch: Patch,
    first: usize,
    k: usize,
    /// Whether each patch is the channels of the input pixel with its own index.
    in_place: bool,
}

impl Patches<'_> {
    fn patch<'a, T: Lane>(&self, all: Option<&'a [T]>, row: usize, room: &'a mut [T]) -> &'a [T] {
        let (Call { input, tiles, .. }, row) = (self.call, self.first + row);
        if let Some(all) = all.filter(|_| self.in_place) {
            return &all[row * input.strides.pixel + self.patch.first_channel..];
        }
        let line = Segment::at(&self.walks, row, 1).line(&self.walks);
        input.gather(tiles, &self.patch, line, room, 0);
        room
    }
}

impl Source for Patches<'_> {
    fn room(&self) -> usize {
        self.k + WIDTH
    }

    fn row<'a>(&'a self, row: usize, room: &'a mut [f32]) -> &'a [f32] {
        let all = if let Values::F32(all) = self.call.input.values { Some(all) } else { None };
        self.patch(all, row, room)
    }
}

impl Source<u8> for Patches<'_> {
    fn room(&self) -> usize {
        self.k + WIDTH
    }

    fn row<'a>(&'a self, row: usize, room: &'a mut [u8]) -> &'a [u8] {
        let all = if let Values::U8(all) = self.call.input.values { Some(all) } else { None };
        self.patch(all, row, room)
    }
}
