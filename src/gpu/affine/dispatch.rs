//! Grids, bindings and parameter words.

use std::ops::Range;

use super::parameters::{cuda, wgsl};
use super::program::{Specialization, THREADS};
use crate::Result;
use crate::gpu::parameters::Table;
use crate::gpu::{Backend, Binding, Dispatch, Resource};
use crate::sys::error::ensure;
use crate::values::affine::internal::{Axis, Direction, Tiling};

/// What a binding's offset is a multiple of.
const ALIGNMENT: u64 = 256;
/// So many elements of any type are a multiple of that alignment, and fill whole workgroups.
const ALIGNED_ELEMENTS: usize = 1024;
const WEBGPU_WORKGROUPS: usize = 65535;

/// Where the scales, or the zero points, are.
#[derive(Clone, Copy)]
pub(super) enum Place {
    /// There is only one value, with these bits.
    Word(u64),
    /// In an input, from this index on.
    Buffer { input: usize, bits: usize, first: usize },
}

pub(super) struct Work<'a> {
    pub kernel: Specialization,
    pub tiling: &'a Tiling,
    pub range: [i64; 2],
    /// Where the scales are, and where the zero points are.
    pub places: [Place; 2],
    pub binding_bytes: usize,
}

impl Work<'_> {
    pub fn dispatches(&self) -> Result<Vec<Dispatch>> {
        let (backend, elements) = (self.kernel.backend, self.tiling.elements);
        let (most, share) = if backend == Backend::Cuda {
            (i32::MAX as u64 * (THREADS * self.kernel.group()) as u64, usize::MAX)
        } else {
            // The widest of all is a 64-bit zero point for each element.
            let fit = self.binding_bytes.saturating_sub(2 * ALIGNMENT as usize) / 8;
            let share = fit.min(WEBGPU_WORKGROUPS * THREADS) / ALIGNED_ELEMENTS;
            (u32::MAX.into(), share.max(1) * ALIGNED_ELEMENTS)
        };
        ensure!(elements as u64 <= most, "{backend} takes up to {most} elements, not {elements}");
        // An empty tensor of Burn's still has its parameters written.
        let starts = (0..elements.max(self.kernel.trailer_words.min(1))).step_by(share);
        starts
            .map(|start| self.dispatch(start..elements.min(start.saturating_add(share))))
            .collect()
    }

    fn dispatch(&self, elements: Range<usize>) -> Result<Dispatch> {
        let kernel = &self.kernel;
        let (mut from_bits, mut to_bits) = (kernel.real.bits(), kernel.encoding.width() as usize);
        if kernel.direction == Direction::Dequantize {
            (from_bits, to_bits) = (to_bits, from_bits);
        }
        let mut bindings = vec![
            self.cover(Binding::read(Resource::Input(0), 0), &elements, from_bits),
            self.cover(Binding::write(Resource::Output(0), 0), &elements, to_bits),
        ];
        let mut threads = elements.len().div_ceil(kernel.group());
        if kernel.trailer_words > 0 && elements.end == self.tiling.elements {
            let results = &mut bindings[1].bytes;
            *results = results.next_multiple_of(4) + 4 * kernel.trailer_words as u64;
            threads += 1;
        }

        let blocks = if kernel.rank == 0 { 0..1 } else { self.tiling.blocks_near(&elements) };
        let [scale, zero] = self.places.map(|place| match place {
            Place::Word(bits) => bits,
            Place::Buffer { input, bits, first } => {
                let used = first + blocks.start..first + blocks.end;
                let binding = self.cover(Binding::read(Resource::Input(input), 0), &used, bits);
                bindings.push(binding);
                (first as u64).wrapping_sub(binding.offset * 8 / bits as u64)
            }
        });
        if elements.is_empty() {
            // A binding cannot be empty, and the input is never read.
            bindings[0] = bindings[2];
        }
        let largest = bindings.iter().map(|binding| binding.bytes).max().unwrap_or(0);
        ensure!(
            largest <= self.binding_bytes as u64,
            TooLarge,
            "a dispatch needs {largest} bytes of one buffer, but a binding is limited to {}",
            self.binding_bytes
        );
        Ok(Dispatch {
            entry: "convert",
            grid: [threads.div_ceil(THREADS) as u32, 1, 1],
            threads: THREADS as u32,
            shared_bytes: 0,
            bindings,
            parameters: self.parameters(&elements, scale, zero),
        })
    }

    /// Moves `binding` onto these fields of its buffer. WGSL sees whole words.
    fn cover(&self, binding: Binding, fields: &Range<usize>, bits: usize) -> Binding {
        let unit = if self.kernel.backend == Backend::Cuda { 1 } else { 4 };
        let offset = fields.start as u64 * bits as u64 / 8 / ALIGNMENT * ALIGNMENT;
        let end = (fields.end as u64 * bits as u64).div_ceil(8).next_multiple_of(unit);
        Binding { offset, bytes: end - offset, ..binding }
    }

    fn parameters(&self, elements: &Range<usize>, scale: u64, zero: u64) -> Vec<u32> {
        let (backend, [low, high]) = (self.kernel.backend, self.range);
        let axes = self.tiling.axes.iter().take(self.kernel.rank.max(1));
        if backend == Backend::Cuda {
            let axis = |axis: &Axis| cuda::Axis {
                length: axis.len as u64,
                block: axis.block as u64,
                stride: axis.stride as u64,
            };
            let (count, axes) = (elements.len() as u64, axes.map(axis).collect());
            return cuda::Parameters { count, scale, zero, low, high, axes }.words(backend);
        }
        let parameters = wgsl::Parameters {
            first: elements.start as u32,
            count: elements.len() as u32,
            scale: scale as u32,
            zero: zero as u32,
            low: low as u32,
            high: high as u32,
            axes: axes
                .map(|axis| [axis.len, axis.block, axis.stride, 0].map(|size| size as u32))
                .collect(),
        };
        parameters.words(backend)
    }
}
