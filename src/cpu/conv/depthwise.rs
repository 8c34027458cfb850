//! Convolutions in which an output channel reads one input channel, so that a lane is a channel
//! of both. With a byte product, a tile gathers the codes of four taps in each word. Elsewhere codes
//! are staged as floats, in which their sums are small enough to be exact.
//!
//! Unless the input is read in place, a task works down a column of the output, `mc` pixels wide and
//! `nc` channels deep. It stages each line of the input once, in a ring that stays in cache.

use nibblesmith_dsl::ir::conv::{Filter, Geometry, Walk, position, positions};

use super::call::{Call, Room, TASKS_PER_THREAD, cast, even_part};
use super::in_place;
use super::job::Slide;
use super::numbers::{Numbers, Sets};
use super::patches::{Line, Patch, Segment};
use super::tiles::{HEIGHT, Kind, MicroPanels, Staged, Tiles, WIDTH, quad};
use crate::Result;
use crate::cpu::driver::split::neighbouring;

/// Sums of integers up to this are exact in `f32`.
pub(super) const GREATEST_SUM: u64 = 1 << f32::MANTISSA_DIGITS;

/// The staged inputs that an M block aims for. Long lines gain more than the first-level cache does.
const RING_BYTES: usize = 64 << 10;
const MOST_CHANNELS: usize = 256;
const MOST_PIXELS: usize = 64;
/// A task stages its first lines again, so it should have several more.
const LEAST_LINES: usize = 8;

#[derive(Clone)]
pub(super) struct Depthwise {
    parts: Sets<MicroPanels>,
    nc: usize,
    /// The most pixels in an M block, and the most that its ring has.
    mc: usize,
    staged: usize,
    kind: Kind,
    taps: usize,
}

/// How a line of the input is staged for an M block: each pixel once, or, if the taps are too far
/// apart for that, once for each tap. Distances count staged pixels.
struct Staging {
    dense: bool,
    pixels: usize,
    output_step: usize,
    tap_step: usize,
}

impl Staging {
    fn new(outputs: usize, [taps, stride, dilation]: [usize; 3]) -> Self {
        let reach = taps.saturating_sub(1) * dilation + 1;
        let extent = (outputs - 1).saturating_mul(stride).saturating_add(reach);
        if extent <= outputs * taps {
            Self { dense: true, pixels: extent, output_step: stride, tap_step: dilation }
        } else {
            Self { dense: false, pixels: outputs * taps, output_step: taps, tap_step: 1 }
        }
    }
}

impl Depthwise {
    pub fn pack(filter: &Filter, tiles: &Tiles, weights: &Numbers) -> Result<Self> {
        let ([n, taps], axis) = (filter.matrix(), filter.axes[2]);
        let has_quads = matches!(weights, Numbers::Integers(_)) && tiles.isa.has_byte_dot();
        let is_3x3 = filter.axes.map(|axis| axis.taps) == [1, 3, 3];
        let slides = is_3x3 && axis.dilation == 1 && axis.stride <= 2 && !filter.transposed;
        let kind = match (has_quads, slides) {
            (true, true) => Kind::DepthwiseColumns,
            (true, false) => Kind::DepthwiseQuads,
            (false, _) => Kind::Depthwise,
        };
        let parts = Sets::new(filter, true, |columns| {
            let steps = columns.len().div_ceil(kind.per_word());
            MicroPanels::new(tiles, kind, [n, steps, 1], |channel, step| {
                let at = |tap: usize| channel * taps + columns[tap];
                match (weights, kind) {
                    (Numbers::Floats(weights), _) => weights[at(step)].to_bits(),
                    (Numbers::Integers(weights), Kind::DepthwiseColumns) => {
                        quad(0, 3, |line| weights.levels[at(3 * line + step)])
                    }
                    (Numbers::Integers(weights), Kind::DepthwiseQuads) => {
                        quad(step, columns.len(), |tap| weights.levels[at(tap)])
                    }
                    (Numbers::Integers(weights), _) => {
                        f32::from(weights.levels[at(step)]).to_bits()
                    }
                }
            })
        })?;
        let (lines, stride) = (taps / axis.taps, if filter.transposed { 1 } else { axis.stride });
        let staged = |mc| lines * Staging::new(mc, [axis.taps, stride, axis.dilation]).pixels;
        let fitting = (RING_BYTES / (4 * staged(HEIGHT)) / WIDTH).max(1) * WIDTH;
        let nc = even_part(n, fitting.min(MOST_CHANNELS), WIDTH);
        let widths = (HEIGHT..=MOST_PIXELS).step_by(HEIGHT);
        let mc = widths.take_while(|mc| 4 * staged(*mc) * nc <= RING_BYTES).last();
        let mc = mc.unwrap_or(HEIGHT);
        Ok(Self { parts, nc, mc, staged: staged(mc), kind, taps })
    }

    /// The size of a staged value: a code or a float.
    fn value_bytes(&self) -> usize {
        size_of::<u32>() / self.kind.per_word()
    }

    pub fn bytes(&self) -> usize {
        self.parts.all().map(MicroPanels::bytes).sum()
    }

    /// The scratch of one thread.
    pub fn room(&self) -> usize {
        let staging = Room::bytes::<u8>(self.staged * self.nc * self.value_bytes())
            + Room::bytes::<f32>(self.mc * self.nc)
            + Room::bytes::<usize>(self.taps.next_multiple_of(4));
        staging.max(in_place::lines::ROOM)
    }

    pub fn run(&self, call: &Call, scratch: &mut [u8]) {
        let Geometry { filter, batch, .. } = call.geometry;
        let has_words = filter.outputs == filter.groups && filter.outputs.is_multiple_of(4);
        if let Some(x) =
            in_place::input(call).filter(|_| self.kind == Kind::DepthwiseColumns && has_words)
        {
            return in_place::lines::run(
                call,
                x,
                self.parts.of(&call.geometry.walks([0; 3])),
                scratch,
            );
        }
        let threads = call.team.threads();
        for phase in positions(call.geometry.phases()) {
            let walks = call.geometry.walks(phase);
            let [depth, height, width] = walks.map(|walk| walk.outputs);
            let mc = even_part(width, self.mc, HEIGHT);
            let (m_blocks, n_blocks) = (width.div_ceil(mc), filter.outputs.div_ceil(self.nc));
            let columns = batch * depth * m_blocks * n_blocks;
            let wanted = if threads == 1 { 1 } else { threads * TASKS_PER_THREAD };
            let lines = height.div_ceil(wanted.div_ceil(columns)).max(LEAST_LINES);
            let cuts = height.div_ceil(lines);
            call.for_each(columns * cuts, (scratch, self.room()), &|task, room| {
                let task = neighbouring(task, columns * cuts, threads);
                let [slice, across, n_block] = position([0, m_blocks, n_blocks], task);
                let [image, layer, cut] = position([0, depth, cuts], slice);
                let position = [layer, cut * lines, across * mc];
                let top = Segment { image, position, count: mc.min(width - position[2]) };
                let lines = lines.min(height - position[1]);
                self.column(call, &walks, top, lines, n_block * self.nc, room);
            });
        }
    }

    /// Computes `lines` segments from `top` down, for the N block that starts at `first_channel`.
    fn column(
        &self,
        call: &Call,
        walks: &[Walk; 3],
        top: Segment,
        lines: usize,
        first_channel: usize,
        mut room: Room,
    ) {
        let ring = room.take::<u8>(self.staged * self.nc * self.value_bytes());
        let values = room.take::<f32>(self.mc * self.nc);
        let offsets = room.take::<usize>(self.taps.next_multiple_of(4));
        offsets.fill(0);

        let (filter, [deep, down, across]) = (&call.geometry.filter, walks);
        let channels = first_channel..filter.outputs.min(first_channel + self.nc);
        let stride = channels.len().next_multiple_of(WIDTH);
        let staging = Staging::new(top.count, [across.taps, across.stride, across.dilation]);
        let patch = Patch {
            taps: [1, 1, if staging.dense { 1 } else { across.taps }],
            dilation: [1, 1, across.dilation],
            first_channel,
            channels: channels.len(),
            repeat: filter.group_outputs(),
            tap_stride: stride,
            channel_stride: 1,
        };
        let pixel_bytes = stride * self.value_bytes();
        let slides = down.dilation == 1;
        for index in 0..lines {
            let mut segment = top;
            segment.position[1] += index;
            let turned = if slides { index * down.stride.min(down.taps) } else { 0 };
            let mut tap_offsets = offsets.iter_mut();
            for layer in 0..deep.taps {
                for tap in 0..down.taps {
                    let line_index = layer * down.taps + (turned + tap) % down.taps;
                    let start = line_index * staging.pixels * pixel_bytes;
                    for (tap, offset) in (0..across.taps).zip(&mut tap_offsets) {
                        *offset = start + tap * staging.tap_step * pixel_bytes;
                    }
                    if slides && index > 0 && tap + down.stride < down.taps {
                        continue;
                    }
                    let mut line = segment.line(walks);
                    line.origin[0] += (layer * deep.dilation) as i64;
                    line.origin[1] += (tap * down.dilation) as i64;
                    if staging.dense {
                        line = Line { count: staging.pixels, stride: 1, ..line };
                    }
                    let (out, step) = (&mut ring[start..], patch.taps[2] * stride);
                    match self.value_bytes() {
                        1 => call.input.gather::<u8>(call.tiles, &patch, line, out, step),
                        _ => call.input.gather::<f32>(call.tiles, &patch, line, cast(out), step),
                    }
                }
            }
            let step = staging.output_step.min(staging.pixels) * pixel_bytes;
            let starts;
            let x = if self.kind == Kind::DepthwiseColumns {
                starts = [[offsets[0], offsets[3], offsets[6]]];
                let slide = Slide {
                    origin: 0,
                    inputs: staging.pixels,
                    outputs: top.count,
                    stride: across.stride,
                };
                Staged::in_lines(ring, pixel_bytes, &starts, slide)
            } else {
                Staged::at_offsets(ring, step, top.count, offsets)
            };
            let first = call.first_row(walks, segment);
            let mut target = call.target(first..first + top.count, 0, channels.clone(), values);
            self.parts.of(walks).multiply(x, &mut target);
            if call.codes.is_none() {
                let stride = target.stride;
                call.finish_segment(walks, segment, channels.clone(), values, stride);
            }
        }
    }
}
