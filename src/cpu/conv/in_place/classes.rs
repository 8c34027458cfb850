//! A direct convolution in place. The pixels of an M block are sorted into *classes* by which of
//! their taps are inside the input, such as the interior, an edge or a corner. A tile takes any
//! pixels of one class, and skips the taps that are padding.

use std::ops::Range;

use nibblesmith_dsl::ir::conv::{Filter, Geometry, Walk};

use super::{CACHED_WEIGHT_BYTES, SUM_BYTES, TILE_COLUMNS};
use crate::cpu::conv::call::{Call, Room, even_part};
use crate::cpu::conv::patches::within;
use crate::cpu::conv::tiles::{Kind, MicroPanels, Staged, WIDTH};
use crate::cpu::driver::chunks;

const MOST_ROWS: usize = 240;
const MOST_COLUMNS: usize = 256;

/// The first and the end of the taps along each axis, and then the number of pixels.
type Class = [usize; 7];

#[derive(Clone)]
pub(in crate::cpu::conv) struct Classes {
    /// MC and NC, if the tiles store sums and if they store codes.
    blocks: [[usize; 2]; 2],
    taps: usize,
}

impl Classes {
    /// `None` unless a tap is whole words, and enough of them to pay for a loop of their own.
    pub fn new(filter: &Filter) -> Option<Self> {
        let ([_, k], taps, n) = (filter.matrix(), filter.taps(), filter.group_outputs());
        let is_long = taps == 1 || filter.group_inputs >= WIDTH;
        let blocks = if n * k > CACHED_WEIGHT_BYTES {
            [[MOST_ROWS, TILE_COLUMNS]; 2]
        } else {
            let nc =
                even_part(n, MOST_COLUMNS, if n > MOST_COLUMNS { TILE_COLUMNS } else { WIDTH });
            [[(SUM_BYTES / (4 * nc)).min(MOST_ROWS), nc], [MOST_ROWS, n]]
        };
        (filter.group_inputs.is_multiple_of(4) && is_long && !filter.transposed)
            .then_some(Self { blocks, taps })
    }

    /// The scratch of one thread.
    pub fn room(&self) -> usize {
        Room::bytes::<f32>(self.blocks[0][0] * self.blocks[0][1])
            + Room::bytes::<[usize; 3]>(MOST_ROWS)
            + Room::bytes::<Class>(MOST_ROWS)
            + Room::bytes::<[usize; 3]>(self.taps)
    }

    /// `matrices` has one for each group.
    pub fn run(&self, call: &Call, x: &[u8], matrices: &[MicroPanels], scratch: &mut [u8]) {
        let (geometry, shape @ [_, n, _]) = (call.geometry, call.geometry.product());
        let [mc, nc] = self.blocks[usize::from(call.codes.is_some())];
        let (walks, pixel) = (geometry.walks([0; 3]), call.input.strides.pixel);
        let split = call.split(matrices.len(), shape, [mc, Kind::Quads.height(), TILE_COLUMNS]);
        let (tasks, is_pointwise) = (split.tasks(), call.is_pointwise());
        call.for_each(matrices.len() * tasks, (scratch, self.room()), &|task, mut room| {
            let (group, [rows, columns]) = (task / tasks, split.task(task % tasks));
            let sums = room.take::<f32>(self.blocks[0][0] * self.blocks[0][1]);
            let pixels = room.take::<usize>(3 * MOST_ROWS).as_chunks_mut().0;
            let classes = room.take::<usize>(7 * MOST_ROWS).as_chunks_mut().0;
            let runs = room.take::<usize>(3 * self.taps).as_chunks_mut().0;
            let classes = match is_pointwise {
                true => &[],
                false => classify(geometry, &walks, rows.clone(), pixels, classes),
            };
            let x = x.get(group * geometry.filter.group_inputs..).unwrap_or_default();
            for columns in chunks(columns, nc) {
                let mut target = call.target(rows.clone(), group * n, columns, sums);
                if is_pointwise {
                    let x = Staged::new(&x[rows.start * pixel..], pixel, rows.len());
                    matrices[group].multiply(x, &mut target);
                }
                let mut pixels = &*pixels;
                for class @ &[.., count] in classes {
                    let own = pixels.split_off(..count).expect("they were counted");
                    let x = Staged::in_runs(x, pixel, own, runs_of(geometry, class, runs));
                    matrices[group].multiply(x, &mut target);
                }
                call.finish_target(target);
            }
        });
    }
}

/// The taps of a class, as far from each other as they are in the input.
fn runs_of<'a>(geometry: &Geometry, class: &Class, runs: &'a mut [[usize; 3]]) -> &'a [[usize; 3]] {
    let (Geometry { filter, input, .. }, mut found) = (geometry, 0);
    let ([layers, lines, across], [deep, down, along]) =
        ([0, 2, 4].map(|at| class[at]..class[at + 1]), filter.axes);
    let len = if filter.groups == 1 && along.dilation == 1 { across.len().max(1) } else { 1 };
    for layer in layers.clone() {
        for line in lines.clone() {
            for tap in across.clone().step_by(len) {
                let below = (layer - layers.start) * deep.dilation * input[1]
                    + (line - lines.start) * down.dilation;
                let pixel = below * input[2] + (tap - across.start) * along.dilation;
                let index = (layer * down.taps + line) * along.taps + tap;
                (runs[found], found) = ([pixel * filter.inputs(), index, len], found + 1);
            }
        }
    }
    &runs[..found]
}

/// Lists the output pixels `rows` class by class, each as the input pixel under its first tap that
/// is inside, and as its own place in `rows`.
fn classify<'a>(
    geometry: &Geometry,
    walks: &[Walk; 3],
    rows: Range<usize>,
    pixels: &mut [[usize; 3]],
    classes: &'a mut [Class],
) -> &'a [Class] {
    let (Geometry { input, output: [depth, height, width], .. }, mut listed, mut found) =
        (*geometry, 0, 0);
    let lines = rows.start / width..rows.end.div_ceil(width);
    for slice in lines.start / height..lines.end.div_ceil(height) {
        let (image, layer) = (slice / depth, slice % depth);
        let deep = Stretch::at(&walks[0], input[0], layer);
        let mut line = lines.start.saturating_sub(slice * height);
        let end = height.min(lines.end - slice * height);
        while line < end {
            let down = Stretch::at(&walks[1], input[1], line);
            let own_lines = line..end.min(down.outputs.end);
            let mut column = 0;
            while column < width {
                let (along, before) = (Stretch::at(&walks[2], input[2], column), listed);
                let has_taps = [&deep, &down, &along].iter().all(|it| !it.taps.is_empty());
                for line in own_lines.clone() {
                    let start = (slice * height + line) * width;
                    let own =
                        rows.start.max(start + column)..rows.end.min(start + along.outputs.end);
                    let (first, step) = if has_taps && !own.is_empty() {
                        let above =
                            (image * input[0] + deep.input(layer)) * input[1] + down.input(line);
                        (above * input[2] + along.input(own.start - start), walks[2].stride)
                    } else {
                        (0, 0)
                    };
                    for (index, pixel) in pixels[listed..][..own.len()].iter_mut().enumerate() {
                        *pixel = [first + index * step, own.start - rows.start + index, 0];
                    }
                    listed += own.len();
                }
                if listed > before {
                    let [a, b, c] = [&deep, &down, &along].map(|it| it.taps.clone());
                    classes[found] =
                        [a.start, a.end, b.start, b.end, c.start, c.end, listed - before];
                    found += 1;
                }
                column = along.outputs.end;
            }
            line = own_lines.end;
        }
    }
    &classes[..found]
}

/// Outputs along one axis that have the same taps inside the input.
struct Stretch {
    outputs: Range<usize>,
    taps: Range<usize>,
    /// The input under the first of those taps of the first output.
    origin: i64,
    stride: usize,
}

impl Stretch {
    /// The one that starts at `output`, for an input of `size`.
    fn at(walk: &Walk, size: usize, output: usize) -> Self {
        let Walk { stride, dilation, .. } = *walk;
        let under =
            |tap: usize| walk.origin + output as i64 * stride as i64 + tap as i64 * dilation as i64;
        let (taps, left) =
            (within(under(0), dilation, walk.taps, size as i64), walk.outputs - output);
        // It ends where the tap before the first comes inside, or the last one leaves.
        let inside = |tap: usize| within(under(tap), stride, left, size as i64);
        let enters = taps.start.checked_sub(1).map_or(left, |tap| inside(tap).start);
        let leaves = taps.end.checked_sub(1).map_or(left, |tap| inside(tap).end);
        Self {
            outputs: output..output + enters.min(leaves),
            origin: under(taps.start),
            taps,
            stride,
        }
    }

    /// The input under the first tap of one of its outputs.
    fn input(&self, output: usize) -> usize {
        self.origin as usize + (output - self.outputs.start) * self.stride
    }
}
