//! Winograd's F(2x2, 3x3) in integers: a *square* of 2 x 2 outputs takes 16 products of each
//! channel instead of 36.
//!
//! With the weights' transform doubled along both axes, every value is an integer that fits
//! `i16`, and the result is exactly four times the sum. Only that must fit `i32`: wrapping on the
//! way cancels.

use std::array::from_fn;
use std::num::Wrapping;
use std::ops::{Add, Range, Sub};

use nibblesmith_dsl::ir::conv::{Filter, Integers, Walk, position};

use super::call::{Call, Room, cast, even_part};
use super::patches::{Patch, Segment, end_of_vector};
use super::tiles::{HEIGHT, Kind, MicroPanels, Scales, Staged, Target, Tiles, WIDTH, pair};
use crate::Result;
use crate::cpu::driver::chunks;
use crate::sys::memory;

/// The greatest sum of which four times fits.
pub(super) const GREATEST_SUM: u64 = i32::MAX as u64 / 4;

/// The inputs of a square, and its products.
const POINTS: usize = 16;
/// The transformed inputs that an M block may keep in the second-level cache.
const M_BLOCK_BYTES: usize = 272 << 10;
const MOST_SQUARES: usize = 28;
const MAX_NC: usize = 64;
/// Words between the products of squares. The extra line spreads them over the cache's sets.
const PRODUCTS_STRIDE: usize = POINTS * MAX_NC + WIDTH;

#[derive(Clone)]
pub(super) struct Winograd {
    /// For each N block of output channels, a matrix for each point: the order of their use.
    points: MicroPanels,
    nc: usize,
    /// Input channels, in whole vectors.
    channels: usize,
    /// Words between the inputs of squares, with an extra line too.
    stride: usize,
    mc: usize,
}

impl Winograd {
    /// Whether the filter has the form, and enough channels to pay for the transforms.
    pub fn suits(filter: &Filter) -> bool {
        let [depth, plane @ ..] = filter.axes;
        plane.iter().all(|axis| (axis.taps, axis.stride, axis.dilation) == (3, 1, 1))
            && (depth.taps, filter.groups, filter.transposed) == (1, 1, false)
            && filter.group_inputs.min(filter.outputs) >= WIDTH
    }

    pub fn pack(filter: &Filter, tiles: &Tiles, weights: &Integers) -> Result<Self> {
        let ([n, k], inputs) = (filter.matrix(), filter.group_inputs);
        let spread = |[a, b, c]: [i16; 3]| [2 * a, a + b + c, a - b + c, 2 * c];
        let transform = |index: usize| {
            let (row, channel) = (&weights.levels[index / inputs * k..], index % inputs);
            let line = |y| spread(from_fn(|x| row[filter.column(channel, [0, y, x])].into()));
            let lines: [_; 3] = from_fn(line);
            from_fn(|x| spread(lines.map(|line| line[x])))
        };
        let transformed: Vec<[[i16; 4]; 4]> =
            memory::collect((0..n * inputs).map(transform), "the transformed weights")?;
        let nc = even_part(n, MAX_NC, WIDTH);
        let shape = [n.next_multiple_of(nc) * POINTS, inputs.div_ceil(2), 1];
        let points = MicroPanels::new(tiles, Kind::Pairs, shape, |index, step| {
            let [first, point, column] = position([0, POINTS, nc], index);
            let row = transformed.get((first * nc + column) * inputs..).unwrap_or_default();
            pair(step, inputs.min(row.len()), |channel| row[channel][point % 4][point / 4])
        })?;
        let channels = inputs.next_multiple_of(WIDTH);
        let stride = POINTS * channels / 2 + WIDTH;
        let mc = (M_BLOCK_BYTES / (4 * stride) / HEIGHT * HEIGHT).clamp(HEIGHT, MOST_SQUARES);
        Ok(Self { points, nc, channels, stride, mc })
    }

    pub fn bytes(&self) -> usize {
        self.points.bytes()
    }

    /// The scratch of one thread.
    pub fn room(&self) -> usize {
        Room::bytes::<u32>(self.mc * (self.stride + PRODUCTS_STRIDE + 4 * MAX_NC))
    }

    pub fn run(&self, call: &Call, scratch: &mut [u8]) {
        let (filter, stride) = (&call.geometry.filter, self.stride);
        let walks = call.geometry.walks([0; 3]);
        let of_squares =
            |walk: Walk| Walk { outputs: walk.outputs.div_ceil(2), stride: 2, taps: 4, ..walk };
        let squares = [walks[0], of_squares(walks[1]), of_squares(walks[2])];
        let patch = Patch { tap_stride: self.channels, ..Patch::of(filter, &squares, 0, true) };
        let count =
            call.geometry.batch * squares.iter().map(|walk| walk.outputs).product::<usize>();
        let split = call.split(1, [count, filter.outputs, 2 * stride], [self.mc, HEIGHT, self.nc]);
        call.for_each(split.tasks(), (scratch, self.room()), &|task, mut room| {
            let [rows, columns] = split.task(task);
            let words = room.take::<u32>(self.mc * stride);
            let products = room.take::<f32>(self.mc * PRODUCTS_STRIDE);
            let sums = room.take::<f32>(self.mc * 4 * MAX_NC);
            for (before, segment) in Segment::all(&squares, rows.clone()) {
                let out = cast(&mut words[before * stride..][..segment.count * stride]);
                call.input.gather(call.tiles, &patch, segment.line(&squares), out, 2 * stride);
                call.tiles.vectors.run(
                    #[inline(always)]
                    || {
                        for square in out.chunks_exact_mut(2 * stride) {
                            transform_inputs(square.as_chunks_mut().0, self.channels / WIDTH);
                        }
                    },
                );
            }
            for columns in chunks(columns, self.nc) {
                for point in 0..POINTS {
                    let first = columns.start * POINTS + point * self.nc;
                    let words = &words[point * self.channels / 2..];
                    let x = Staged::new(words, stride, rows.len());
                    let (channels, sums) =
                        (first..first + columns.len(), &mut products[point * MAX_NC..]);
                    let target = call.target(rows.clone(), 0, channels, sums);
                    self.points.multiply(
                        x,
                        &mut Target { scales: None, stride: PRODUCTS_STRIDE, ..target },
                    );
                }
                for (before, segment) in Segment::all(&squares, rows.clone()) {
                    let products = cast(&mut products[before * PRODUCTS_STRIDE..]);
                    finish(call, &walks, segment, columns.clone(), products, sums);
                }
            }
        });
    }
}

/// Turns the products of a segment of squares into two segments of outputs.
fn finish(
    call: &Call,
    walks: &[Walk; 3],
    squares: Segment,
    columns: Range<usize>,
    products: &[u32],
    sums: &mut [f32],
) {
    let Scales { x_scale, channels: scales, .. } = call.scales.expect("the weights are integers");
    let stride = columns.len().next_multiple_of(WIDTH);
    let (scales, (upper, lower)) =
        (&scales[columns.start..][..stride], sums.split_at_mut(2 * squares.count * stride));
    call.tiles.vectors.run(
        #[inline(always)]
        || {
            let lines = upper.chunks_exact_mut(2 * stride).zip(lower.chunks_exact_mut(2 * stride));
            for (products, (upper, lower)) in products.chunks(PRODUCTS_STRIDE).zip(lines) {
                let ((a, b), (c, d)) = (upper.split_at_mut(stride), lower.split_at_mut(stride));
                let products = products.as_chunks().0.first_chunk().expect("a whole square");
                transform_products(products, (x_scale, scales), a, b, c, d);
            }
        },
    );
    let [layer, y, x] = squares.position;
    let count = (2 * squares.count).min(walks[2].outputs - 2 * x);
    for (line, values) in (2 * y..walks[1].outputs).zip([upper, lower]) {
        let segment = Segment { image: squares.image, position: [layer, line, 2 * x], count };
        call.finish_segment(walks, segment, columns.clone(), values, stride);
    }
}

/// Transforms a square's inputs in place. Each point has `vectors` vectors of channels.
#[inline(always)]
fn transform_inputs(square: &mut [[i16; WIDTH]], vectors: usize) {
    #[inline(always)]
    fn mix([a, b, c, d]: [Vector; 4]) -> [Vector; 4] {
        [a - c, b + c, c - b, b - d]
    }
    let square = &mut square[..POINTS * vectors];
    for vector in 0..vectors {
        let at = |y: usize, x: usize| (4 * y + x) * vectors + vector;
        let mut lines = [[Vector([0; WIDTH]); 4]; 4];
        for (y, line) in lines.iter_mut().enumerate() {
            let point = |x| Vector(square[at(y, x)]);
            *line = mix([point(0), point(1), point(2), point(3)]);
        }
        for x in 0..4 {
            let column = mix([lines[0][x], lines[1][x], lines[2][x], lines[3][x]]);
            for (y, point) in column.into_iter().enumerate() {
                square[at(y, x)] = point.0;
            }
        }
        end_of_vector();
    }
}

/// Writes a square's four outputs, row by row. As arguments, they are known not to overlap.
#[inline(always)]
fn transform_products(
    products: &[[u32; MAX_NC]; POINTS],
    (x_scale, scales): (f32, &[f32]),
    a: &mut [f32],
    b: &mut [f32],
    c: &mut [f32],
    d: &mut [f32],
) {
    let len = scales.len().min(MAX_NC);
    let (a, b, c, d) = (&mut a[..len], &mut b[..len], &mut c[..len], &mut d[..len]);
    let mix = |[a, b, c, d]: [Wrapping<u32>; 4]| [a + b + c, b - c - d];
    for channel in 0..len {
        let point = |index: usize| Wrapping(products[index][channel]);
        let line =
            |y: usize| mix([point(4 * y), point(4 * y + 1), point(4 * y + 2), point(4 * y + 3)]);
        let lines = [line(0), line(1), line(2), line(3)];
        let column = |x: usize| mix([lines[0][x], lines[1][x], lines[2][x], lines[3][x]]);
        let real = |sum: Wrapping<u32>| (sum.0 as i32 >> 2) as f32 * x_scale * scales[channel];
        let (left, right) = (column(0), column(1));
        (a[channel], b[channel]) = (real(left[0]), real(right[0]));
        (c[channel], d[channel]) = (real(left[1]), real(right[1]));
    }
}

/// Its arithmetic wraps, since lanes past the last channel hold anything.
#[derive(Clone, Copy)]
struct Vector([i16; WIDTH]);

impl Add for Vector {
    type Output = Self;

    #[inline(always)]
    fn add(mut self, other: Self) -> Self {
        self.0.iter_mut().zip(other.0).for_each(|(a, b)| *a = a.wrapping_add(b));
        self
    }
}

impl Sub for Vector {
    type Output = Self;

    #[inline(always)]
    fn sub(mut self, other: Self) -> Self {
        self.0.iter_mut().zip(other.0).for_each(|(a, b)| *a = a.wrapping_sub(b));
        self
    }
}
