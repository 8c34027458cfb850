//! A depthwise convolution of 3 x 3 in place. Its tile slides along lines of the input, and fills in
//! the padding itself.

use nibblesmith_dsl::ir::conv::Geometry;

use super::{SUM_BYTES, TILE_COLUMNS};
use crate::cpu::conv::call::Call;
use crate::cpu::conv::job::Slide;
use crate::cpu::conv::tiles::{MicroPanels, Staged};
use crate::cpu::driver::chunks;

/// The outputs that a task aims for. Each vector of channels passes over their inputs.
const PIXELS: usize = 256;
const MOST_LINES: usize = 16;

/// The scratch of one thread.
pub(in crate::cpu::conv) const ROOM: usize = SUM_BYTES;

pub(in crate::cpu::conv) fn run(call: &Call, x: &[u8], matrix: &MicroPanels, scratch: &mut [u8]) {
    let Geometry { filter, batch, input, output: [depth, height, width], .. } = *call.geometry;
    let ([deep, down, along], n) = (call.geometry.walks([0; 3]), filter.outputs);
    // Where the input's line under a tap starts, for a line of the output counted over all images.
    let start = |line: usize, tap: usize| {
        let (slice, line) = (line / height, line % height);
        let z = deep.origin + (slice % depth) as i64 * deep.stride as i64;
        let y = down.origin + line as i64 * down.stride as i64 + (tap * down.dilation) as i64;
        let is_inside = (0..input[0] as i64).contains(&z) && (0..input[1] as i64).contains(&y);
        let above = || (slice / depth * input[0] + z as usize) * input[1] + y as usize;
        if is_inside { above() * input[2] * n } else { usize::MAX }
    };
    let most_lines = (PIXELS / width).clamp(1, MOST_LINES);
    let shape = [batch * depth * height * width, n, filter.taps()];
    let split = call.split(1, shape, [most_lines * width, width, TILE_COLUMNS]);
    call.for_each(split.tasks(), (scratch, ROOM), &|task, mut room| {
        let (sums, [rows, columns]) = (room.take::<f32>(SUM_BYTES / 4), split.task(task));
        let (mut starts, lines) = ([[0; 3]; MOST_LINES], rows.start / width..rows.end / width);
        for (starts, line) in starts.iter_mut().zip(lines.clone()) {
            *starts = [0, 1, 2].map(|tap| start(line, tap));
        }
        // Sums have room for whole lines, or else for part of one.
        let [mc, nc] = match call.codes {
            Some(_) => [rows.len(), n],
            None => [SUM_BYTES / (4 * TILE_COLUMNS), TILE_COLUMNS],
        };
        for own in chunks(0..lines.len(), (mc / width).max(1)) {
            for part in chunks(0..width, mc) {
                let origin = along.origin + (part.start * along.stride) as i64;
                let slide =
                    Slide { origin, inputs: input[2], outputs: part.len(), stride: along.stride };
                let first = rows.start + own.start * width + part.start;
                for columns in chunks(columns.clone(), nc) {
                    let x = x.get(columns.start..).unwrap_or_default();
                    let mut target =
                        call.target(first..first + own.len() * part.len(), 0, columns, sums);
                    matrix
                        .multiply(Staged::in_lines(x, n, &starts[own.clone()], slide), &mut target);
                    call.finish_target(target);
                }
            }
        }
    });
}
