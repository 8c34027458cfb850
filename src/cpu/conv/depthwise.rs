//! Convolutions in which an output channel reads one input channel, so that a lane is a channel
//! of both. With a byte product, a word has the codes of four taps along the width. Elsewhere codes
//! are staged as floats, in which their sums are small enough to be exact.
//!
//! A task works down a column of the output, `mc` pixels wide and `nc` channels deep.
//! It stages each line of the input once, in a ring that stays in cache.

use nibblesmith_dsl::ir::conv::{Filter, Geometry, Walk, position, positions};

use super::call::{Call, Room, cast, even_part};
use super::numbers::{Numbers, Sets};
use super::patches::{Line, Patch, Segment, end_of_vector};
use super::tiles::{HEIGHT, Kind, MicroPanels, Staged, Tiles, WIDTH, quad};
use crate::Result;

/// Sums of integers up to this are exact in `f32`.
pub(super) const GREATEST_SUM: u64 = 1 << f32::MANTISSA_DIGITS;

/// The staged inputs that an M block aims for. Long lines gain more than the first-level cache does.
const RING_BYTES: usize = 64 << 10;
const MOST_CHANNELS: usize = 256;
const MOST_PIXELS: usize = 64;
/// A task stages its first lines again, so it should have several more.
const LEAST_LINES: usize = 8;
const TASKS_PER_THREAD: usize = 4;

#[derive(Clone)]
pub(super) struct Depthwise {
    parts: Sets<MicroPanels>,
    nc: usize,
    /// The most pixels in an M block, and the most that its ring has.
    mc: usize,
    staged: usize,
    /// If the ring has quads, the most pixels of codes from which one line's are made.
    codes: Option<usize>,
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

    /// A line of quads: each output's first, then each one's second, and so on.
    fn of_quads(outputs: usize, taps: usize) -> Self {
        Self { dense: false, pixels: outputs * taps.div_ceil(4), output_step: 1, tap_step: outputs }
    }

    /// Makes a line of quads from a line of `codes`, for `outputs` with `taps`.
    /// A pixel has `stride` channels.
    #[inline(always)]
    fn interleave(&self, codes: &[u8], [outputs, taps, stride]: [usize; 3], quads: &mut [u32]) {
        let (codes, quads) = (codes.as_chunks::<WIDTH>().0, quads.as_chunks_mut::<WIDTH>().0);
        let vectors = stride / WIDTH;
        // Where the outputs' pixels adjoin, they are all one run.
        let (runs, len) =
            if self.output_step == 1 { (1, outputs * vectors) } else { (outputs, vectors) };
        for first in (0..taps).step_by(4) {
            // A tap past the last has a weight of zero, so any code serves.
            let starts =
                [0, 1, 2, 3].map(|tap| (first + tap).min(taps - 1) * self.tap_step * vectors);
            let quads = &mut quads[first / 4 * outputs * vectors..][..runs * len];
            for (run, quads) in quads.chunks_exact_mut(len).enumerate() {
                let codes = &codes[run * self.output_step * vectors..];
                let tap = |index: usize| &codes[starts[index]..][..len];
                let (a, b, c, d) = (tap(0), tap(1), tap(2), tap(3));
                for at in 0..len {
                    let (a, b, c, d) = (a[at], b[at], c[at], d[at]);
                    for (lane, quad) in quads[at].iter_mut().enumerate() {
                        *quad = u32::from_ne_bytes([a[lane], b[lane], c[lane], d[lane]]);
                    }
                    end_of_vector();
                }
            }
        }
    }
}

impl Depthwise {
    pub fn pack(filter: &Filter, tiles: &Tiles, weights: &Numbers) -> Result<Self> {
        let ([n, taps], axis) = (filter.matrix(), filter.axes[2]);
        let has_quads = matches!(weights, Numbers::Integers(_))
            && tiles.integer_kind() == Kind::Quads
            && !filter.transposed;
        let parts = Sets::new(filter, true, |columns| match weights {
            Numbers::Integers(weights) if has_quads => {
                let (lines, quads) = (columns.len() / axis.taps, axis.taps.div_ceil(4));
                MicroPanels::new(
                    tiles,
                    Kind::DepthwiseQuads,
                    [n, lines * quads],
                    |channel, step| {
                        let line = &columns[step / quads * axis.taps..];
                        quad(step % quads, axis.taps, |tap| {
                            weights.levels[channel * taps + line[tap]]
                        })
                    },
                )
            }
            _ => MicroPanels::new(tiles, Kind::Depthwise, [n, columns.len()], |channel, step| {
                let at = channel * taps + columns[step];
                match weights {
                    Numbers::Floats(weights) => weights[at].to_bits(),
                    Numbers::Integers(weights) => f32::from(weights.levels[at]).to_bits(),
                }
            }),
        })?;
        let (lines, stride) = (taps / axis.taps, if filter.transposed { 1 } else { axis.stride });
        let gathered = |mc| Staging::new(mc, [axis.taps, stride, axis.dilation]).pixels;
        let staged = |mc| match has_quads {
            true => lines * Staging::of_quads(mc, axis.taps).pixels,
            false => lines * gathered(mc),
        };
        let fitting = (RING_BYTES / (4 * staged(HEIGHT)) / WIDTH).max(1) * WIDTH;
        let nc = even_part(n, fitting.min(MOST_CHANNELS), WIDTH);
        let widths = (HEIGHT..=MOST_PIXELS).step_by(HEIGHT);
        let mc = widths.take_while(|mc| 4 * staged(*mc) * nc <= RING_BYTES).last();
        let mc = mc.unwrap_or(HEIGHT);
        let codes = has_quads.then(|| gathered(mc));
        Ok(Self { parts, nc, mc, staged: staged(mc), codes, taps })
    }

    pub fn bytes(&self) -> usize {
        self.parts.all().map(MicroPanels::bytes).sum()
    }

    /// The scratch of one thread.
    pub fn room(&self) -> usize {
        Room::bytes::<f32>(self.staged * self.nc)
            + Room::bytes::<f32>(self.mc * self.nc)
            + Room::bytes::<u8>(self.codes.unwrap_or(0) * self.nc)
            + Room::bytes::<usize>(self.taps)
    }

    pub fn run(&self, call: &Call, scratch: &mut [u8]) {
        let Geometry { filter, batch, .. } = call.geometry;
        let threads = call.pool.threads();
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
        let ring = room.take::<f32>(self.staged * self.nc);
        let values = room.take::<f32>(self.mc * self.nc);
        let codes = room.take::<u8>(self.codes.unwrap_or(0) * self.nc);
        let offsets = room.take::<usize>(self.taps);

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
        let quads = self.codes.map(|_| Staging::of_quads(top.count, across.taps));
        let (ring_line, steps) = match &quads {
            Some(quads) => (quads, across.taps.div_ceil(4)),
            None => (&staging, across.taps),
        };
        let slides = down.dilation == 1;
        for index in 0..lines {
            let mut segment = top;
            segment.position[1] += index;
            let turned = if slides { index * down.stride.min(down.taps) } else { 0 };
            let mut tap_offsets = offsets.iter_mut();
            for layer in 0..deep.taps {
                for tap in 0..down.taps {
                    let line_index = layer * down.taps + (turned + tap) % down.taps;
                    let start = line_index * ring_line.pixels * stride;
                    for (step, offset) in (0..steps).zip(&mut tap_offsets) {
                        *offset = start + step * ring_line.tap_step * stride;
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
                    let step = patch.taps[2] * stride;
                    if quads.is_none() {
                        call.input.gather(call.tiles, &patch, line, &mut ring[start..], step);
                        continue;
                    }
                    call.input.gather(call.tiles, &patch, line, codes, step);
                    let sizes = [top.count, across.taps, stride];
                    call.tiles.vectors.run(
                        #[inline(always)]
                        || staging.interleave(codes, sizes, cast(&mut ring[start..])),
                    );
                }
            }
            let step = ring_line.output_step.min(ring_line.pixels) * stride;
            let x = Staged { offsets, ..Staged::new(ring, step, top.count) };
            self.parts.of(walks).multiply(x, channels.clone(), call.scales, values, stride);
            call.finish_segment(walks, segment, channels.clone(), values, stride);
        }
    }
}
