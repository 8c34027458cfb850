//! What WebGPU asks of the buffers in a call.

use std::num::NonZeroU64;

use wgpu::{BufferBinding, BufferSlice, BufferUsages};

use crate::Result;
use crate::gpu::Binding;
use crate::sys::error::ensure;

/// A buffer in a call.
#[derive(Clone, Copy)]
pub struct Argument<'a> {
    /// What errors call the buffer.
    pub name: &'a str,
    pub buffer: BufferSlice<'a>,
}

impl<'a> Argument<'a> {
    /// The range that `binding` asks for.
    pub fn bind(&self, binding: &Binding, alignment: u32) -> Result<BufferBinding<'a>> {
        let (name, start, bytes) = (self.name, self.buffer.offset(), self.buffer.size());
        let buffer = self.buffer.buffer();
        ensure!(
            buffer.usage().contains(BufferUsages::STORAGE),
            "the buffer of {name} lacks the usage STORAGE"
        );
        ensure!(
            start.is_multiple_of(alignment.into()),
            "{name} starts at byte {start} of its buffer, which is not a multiple of {alignment}"
        );
        let needed = binding.offset.saturating_add(binding.bytes);
        ensure!(needed <= bytes, "{name} needs {needed} bytes, but its buffer has {bytes}");
        let size = NonZeroU64::new(binding.bytes).expect("plans bind nothing empty");
        Ok(BufferBinding { buffer, offset: start + binding.offset, size: Some(size) })
    }
}

/// WebGPU tracks whole buffers, so even ranges that do not overlap conflict.
pub fn check_apart(inputs: &[Argument], outputs: &[Argument]) -> Result<()> {
    for (index, output) in outputs.iter().enumerate() {
        for other in inputs.iter().chain(&outputs[..index]) {
            ensure!(
                other.buffer.buffer() != output.buffer.buffer(),
                "{} and {} are in one buffer, but one that is written must have no other use",
                other.name,
                output.name
            );
        }
    }
    Ok(())
}
