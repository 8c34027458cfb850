//! Uniform memory for the parameters of dispatches.
//!
//! When recorded work runs is unknown, so nothing is ever overwritten. Equal parameters share a
//! place, so a model's later tokens write nothing. A full page is let go, and wgpu frees it after
//! its last use.

use std::collections::HashMap;
use std::num::NonZeroU64;

use wgpu::{Buffer, BufferUsages, Device, Queue};

use super::device::{allocate, checked};
use crate::Result;

const PAGE_BYTES: u64 = 256 << 10;

/// WebGPU's default alignment of uniform bindings.
const ALIGNMENT: u64 = 256;

#[derive(Default)]
pub struct Parameters {
    page: Option<Buffer>,
    used: u64,
    offsets: HashMap<Vec<u32>, u64>,
}

pub struct Uniform {
    pub buffer: Buffer,
    pub offset: u64,
    pub size: NonZeroU64,
}

impl Parameters {
    pub fn place(&mut self, device: &Device, queue: &Queue, words: &[u32]) -> Result<Uniform> {
        let size = (4 * words.len() as u64).max(1).next_multiple_of(16);
        let place = |page: &Buffer, offset| {
            let size = NonZeroU64::new(size).expect("it was rounded up from 1 or more");
            Ok(Uniform { buffer: page.clone(), offset, size })
        };
        let page = match (&self.page, self.offsets.get(words)) {
            (Some(page), Some(&offset)) => return place(page, offset),
            (Some(page), None) if self.used + size <= PAGE_BYTES => page,
            _ => {
                let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
                let page = allocate(device, "parameters", PAGE_BYTES, usage)?;
                *self = Self::default();
                self.page.insert(page)
            }
        };
        let offset = self.used;
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        checked(device, "writing parameters", || {
            queue.write_buffer(page, offset, &bytes);
        })?;
        self.used += size.next_multiple_of(ALIGNMENT);
        self.offsets.insert(words.into(), offset);
        place(page, offset)
    }
}
