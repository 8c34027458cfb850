//! An M block of patches times plain weights. It serves layers too shallow for the blocks of a matmul,
//! and each phase of a transposed convolution.

use std::ops::Range;

use nibblesmith_dsl::ir::conv::{Filter, Geometry, Walk, positions};

use super::call::{Call, Room, Split, cast, even_part};
use super::numbers::{Numbers, Sets};
use super::patches::{Patch, Segment};
use super::tiles::{Kind, MicroPanels, Scales, Staged, Tiles, WIDTH, pair, quad};
use crate::Result;
use crate::cpu::driver::{Sums, chunks};
use crate::sys::memory;
use crate::values::element::Values;

/// The patches that an M block may keep in the second-level cache.
const M_BLOCK_BYTES: usize = 192 << 10;
/// The sums that it may keep in the first-level cache, unless the weights are too many to read so often.
const SUM_BYTES: usize = 24 << 10;
const CACHED_WEIGHT_BYTES: usize = 256 << 10;
const MOST_ROWS: usize = 128;
const MOST_COLUMNS: usize = 256;

#[derive(Clone)]
pub(super) struct Direct {
    /// For each set of taps, a matrix for each group.
    parts: Sets<Vec<MicroPanels>>,
    kind: Kind,
    /// The order of a patch.
    channels_last: bool,
    /// Words from patch to patch.
    stride: usize,
    mc: usize,
    nc: usize,
}

impl Direct {
    pub fn pack(filter: &Filter, tiles: &Tiles, weights: &Numbers) -> Result<Self> {
        let ([_, k], n) = (filter.matrix(), filter.group_outputs());
        // The order of integer sums is free, and this one is gathered fastest.
        let (kind, channels_last) = match weights {
            Numbers::Floats(_) => (Kind::Float, filter.channels_last),
            Numbers::Integers(_) => (tiles.integer_kind(), true),
        };
        let (per_word, mut steps) = (kind.per_word(), 0);
        let parts = Sets::new(filter, channels_last, |columns| {
            steps = steps.max(columns.len().div_ceil(per_word));
            let group = |group: usize| {
                let shape = [n, columns.len().div_ceil(per_word)];
                MicroPanels::new(tiles, kind, shape, |channel, step| {
                    let at = |index: usize| (group * n + channel) * k + columns[index];
                    match weights {
                        Numbers::Floats(weights) => weights[at(step)].to_bits(),
                        Numbers::Integers(weights) if kind == Kind::Quads => {
                            quad(step, columns.len(), |index| weights.levels[at(index)])
                        }
                        Numbers::Integers(weights) => {
                            pair(step, columns.len(), |index| weights.levels[at(index)].into())
                        }
                    }
                })
            };
            memory::try_collect((0..filter.groups).map(group), "packed weights")
        })?;
        let slack = if filter.group_inputs.is_multiple_of(WIDTH) { 0 } else { WIDTH / per_word };
        let nc = even_part(n, MOST_COLUMNS, if n > MOST_COLUMNS { 64 } else { WIDTH });
        let (stride, cached) = (steps + slack, 4 * n * steps <= CACHED_WEIGHT_BYTES);
        let rows = if cached { SUM_BYTES / (4 * nc) } else { MOST_ROWS };
        let rows = rows.min(MOST_ROWS).min(M_BLOCK_BYTES / (4 * stride));
        let mc = (rows / kind.height()).max(1) * kind.height();
        Ok(Self { parts, kind, channels_last, stride, mc, nc })
    }

    pub fn bytes(&self) -> usize {
        self.parts.all().flatten().map(MicroPanels::bytes).sum()
    }

    /// The scratch of one thread.
    pub fn room(&self) -> usize {
        Room::bytes::<u32>(self.mc * self.stride) + Room::bytes::<f32>(self.mc * self.nc)
    }

    pub fn run(&self, call: &Call, scratch: &mut [u8]) {
        let Geometry { filter, batch, .. } = call.geometry;
        let (n, stride, nc) = (filter.group_outputs(), self.stride, self.nc);
        for phase in positions(call.geometry.phases()) {
            let walks = call.geometry.walks(phase);
            let rows = batch * walks.iter().map(|walk| walk.outputs).product::<usize>();
            let threads = call.pool.threads().div_ceil(filter.groups);
            let split = Split::new(
                [rows, n, 2 * stride],
                [self.mc, self.kind.height(), 4 * WIDTH],
                threads,
            );
            let tasks = split.tasks();
            call.for_each(filter.groups * tasks, (scratch, self.room()), &|task, mut room| {
                let (group, (rows, columns)) = (task / tasks, split.task(task % tasks));
                let words = room.take::<u32>(self.mc * stride);
                let values = room.take::<f32>(self.mc * nc);
                let x = self.patches(call, &walks, group, rows.clone(), words);
                let scales =
                    call.scales.map(|it| Scales { channels: &it.channels[group * n..], ..it });
                for columns in chunks(columns, nc) {
                    let stride = columns.len().next_multiple_of(call.tiles.isa.lanes());
                    self.parts.of(&walks)[group].multiply(
                        x,
                        columns.clone(),
                        scales,
                        values,
                        stride,
                    );
                    let columns = group * n + columns.start..group * n + columns.end;
                    if call.geometry.phases() == [1; 3] {
                        (call.finish)(Sums { rows: rows.clone(), columns, stride, values });
                        continue;
                    }
                    for (before, segment) in Segment::all(&walks, rows.clone()) {
                        let values = &mut values[before * stride..];
                        call.finish_segment(&walks, segment, columns.clone(), values, stride);
                    }
                }
            });
        }
    }

    /// The patches of a group for `rows`: where they are, or gathered in `words`.
    fn patches<'a>(
        &self,
        call: &Call<'a>,
        walks: &[Walk; 3],
        group: usize,
        rows: Range<usize>,
        words: &'a mut [u32],
    ) -> Staged<'a> {
        let Call { input, tiles, geometry, .. } = call;
        let (patch, stride) =
            (Patch::of(&geometry.filter, walks, group, self.channels_last), self.stride);
        if let (Kind::Quads, Values::U8(codes)) = (self.kind, input.values)
            && patch.channels.is_multiple_of(4)
            && call.is_pointwise()
        {
            let first = rows.start * input.strides.pixel + patch.first_channel;
            return Staged::new(&codes[first..], input.strides.pixel / 4, rows.len());
        }
        for (before, segment) in Segment::all(walks, rows.clone()) {
            let (line, out) = (segment.line(walks), &mut words[before * stride..]);
            match self.kind {
                Kind::Quads => input.gather::<u8>(tiles, &patch, line, cast(out), 4 * stride),
                Kind::Pairs => input.gather::<i16>(tiles, &patch, line, cast(out), 2 * stride),
                _ => input.gather::<f32>(tiles, &patch, line, cast(out), stride),
            }
        }
        Staged::new(words, stride, rows.len())
    }
}
