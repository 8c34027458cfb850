//! An M block of patches times plain weights. It serves layers too shallow for the blocks of a matmul,
//! and each phase of a transposed convolution.

use std::ops::Range;

use nibblesmith_dsl::ir::conv::{Filter, Geometry, Walk, positions};

use super::call::{Call, Room, cast, even_part};
use super::in_place::{self, CACHED_WEIGHT_BYTES, Classes, SUM_BYTES};
use super::numbers::{Numbers, Sets};
use super::patches::{Patch, Segment};
use super::tiles::{Kind, MicroPanels, Staged, Tiles, WIDTH, pair, quad};
use crate::Result;
use crate::cpu::driver::chunks;
use crate::sys::memory;

/// The patches that an M block may keep in the second-level cache.
const M_BLOCK_BYTES: usize = 192 << 10;
const UNCACHED_ROWS: usize = 128;
const MOST_ROWS: usize = 192;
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
    in_place: Option<Classes>,
}

impl Direct {
    pub fn pack(filter: &Filter, tiles: &Tiles, weights: &Numbers) -> Result<Self> {
        let ([_, k], n) = (filter.matrix(), filter.group_outputs());
        // The order of integer sums is free, and this one is gathered fastest.
        let (kind, channels_last) = match weights {
            Numbers::Floats(_) => (Kind::Float, filter.channels_last),
            Numbers::Integers(_) => (tiles.integer_kind(), true),
        };
        let in_place = Classes::new(filter).filter(|_| kind == Kind::Quads);
        // Gathered patches are one run, and need no total for each tap.
        let taps = if in_place.is_some() { filter.taps() } else { 1 };
        let (per_word, mut steps) = (kind.per_word(), 0);
        let parts = Sets::new(filter, channels_last, |columns| {
            steps = steps.max(columns.len().div_ceil(per_word));
            let group = |group: usize| {
                let shape = [
                    n,
                    columns.len().div_ceil(per_word),
                    if columns.is_empty() { 1 } else { taps },
                ];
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
        let rows = if cached { (SUM_BYTES / (4 * nc)).min(MOST_ROWS) } else { UNCACHED_ROWS };
        let rows = rows.min(M_BLOCK_BYTES / (4 * stride));
        let mc = (rows / kind.height()).max(1) * kind.height();
        Ok(Self { parts, kind, channels_last, stride, mc, nc, in_place })
    }

    pub fn bytes(&self) -> usize {
        self.parts.all().flatten().map(MicroPanels::bytes).sum()
    }

    /// The scratch of one thread.
    pub fn room(&self) -> usize {
        let gathering =
            Room::bytes::<u32>(self.mc * self.stride) + Room::bytes::<f32>(self.mc * self.nc);
        gathering.max(self.in_place.as_ref().map_or(0, Classes::room))
    }

    pub fn run(&self, call: &Call, scratch: &mut [u8]) {
        if let Some((in_place, x)) = self.in_place.as_ref().zip(in_place::input(call)) {
            return in_place.run(call, x, self.parts.of(&call.geometry.walks([0; 3])), scratch);
        }
        let Geometry { filter, batch, .. } = call.geometry;
        let (n, stride, nc) = (filter.group_outputs(), self.stride, self.nc);
        for phase in positions(call.geometry.phases()) {
            let walks = call.geometry.walks(phase);
            let rows = batch * walks.iter().map(|walk| walk.outputs).product::<usize>();
            let shape = [rows, n, self.kind.per_word() * stride];
            let split = call.split(filter.groups, shape, [self.mc, self.kind.height(), 4 * WIDTH]);
            let tasks = split.tasks();
            call.for_each(filter.groups * tasks, (scratch, self.room()), &|task, mut room| {
                let (group, [rows, columns]) = (task / tasks, split.task(task % tasks));
                let words = room.take::<u32>(self.mc * stride);
                let values = room.take::<f32>(self.mc * nc);
                let x = self.patches(call, &walks, group, rows.clone(), words);
                for columns in chunks(columns, nc) {
                    let mut target = call.target(rows.clone(), group * n, columns, values);
                    self.parts.of(&walks)[group].multiply(x, &mut target);
                    if call.geometry.phases() == [1; 3] {
                        call.finish_target(target);
                        continue;
                    }
                    let (columns, stride) = (target.columns(), target.stride);
                    for (before, segment) in Segment::all(&walks, rows.clone()) {
                        let values = &mut values[before * stride..];
                        call.finish_segment(&walks, segment, columns.clone(), values, stride);
                    }
                }
            });
        }
    }

    /// The patches of a group for `rows`, gathered in `words`.
    fn patches<'a>(
        &self,
        call: &Call,
        walks: &[Walk; 3],
        group: usize,
        rows: Range<usize>,
        words: &'a mut [u32],
    ) -> Staged<'a> {
        let Call { input, tiles, geometry, .. } = call;
        let (patch, stride) =
            (Patch::of(&geometry.filter, walks, group, self.channels_last), self.stride);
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
