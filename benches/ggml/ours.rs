//! Our side of the comparison, as a user's program.

#[path = "../../tests/common/formats.rs"]
mod formats;
mod serve;

use std::collections::VecDeque;

use nibblesmith::formats::MatMulNBits;
use nibblesmith::{Context, Kernel, Packed};
use serve::{Job, Library, Result};

#[derive(Kernel)]
#[kernel(weights = [ggml, ik], activations = i8)]
struct Blocks;

#[derive(Kernel)]
#[kernel(weights = MatMulNBits, activations = i8)]
#[only(width = 4)]
struct GroupedI8;

#[derive(Kernel)]
#[kernel(weights = MatMulNBits, activations = f32)]
#[only(width = 4)]
struct GroupedF32;

struct Ours<'a> {
    /// For each shape, the copies in the order of their turns.
    weights: Vec<VecDeque<Packed>>,
    /// One for each number of threads so far. The first is in use.
    contexts: Vec<Context>,
    m: usize,
    x: &'a [f32],
    y: Vec<f32>,
    y_len: usize,
}

fn main() -> Result<()> {
    let Some(job) = Job::from_arguments()? else { return Ok(()) };
    let copies = |&shape: &[usize; 2]| Ok(vec![pack(&job, shape)?; job.copies].into());
    let weights: Vec<VecDeque<Packed>> = job.shapes.iter().map(copies).collect::<Result<_>>()?;
    let is_tuned = weights.iter().any(|copies| copies[0].variant(1).is_tuned());
    let mut ours = Ours { weights, contexts: Vec::new(), m: 0, x: &job.x, y: Vec::new(), y_len: 0 };
    job.serve(if is_tuned { "tuned" } else { "untuned" }, &mut ours)
}

/// The format is one of ggml's or ik_llama.cpp's, or `nbits_GROUP_ACTIVATIONS`.
fn pack(job: &Job, [n, k]: [usize; 2]) -> Result<Packed> {
    let name = &job.format;
    if let ["nbits", group, activations] = name.split('_').collect::<Vec<_>>()[..] {
        let group: usize = group.parse()?;
        let block_bytes = group / 2 + size_of::<f32>();
        let (mut b, mut scales) = (Vec::new(), Vec::new());
        for block in job.weights(n * k / group * block_bytes).chunks(block_bytes) {
            let (codes, scale) = block.split_last_chunk().ok_or("a block has no scale")?;
            b.extend(codes);
            scales.push(f32::from_ne_bytes(*scale));
        }
        let scales = scales[..].into();
        let weights = MatMulNBits { width: 4, group, b: &b, scales, zero_points: None };
        return Ok(match activations {
            "i8" => GroupedI8::pack(weights, [n, k])?,
            _ => GroupedF32::pack(weights, [n, k])?,
        });
    }
    let format = formats::all().find(|format| format.name == name);
    let format = format.ok_or_else(|| format!("no format is named {name}"))?;
    Ok(Blocks::pack_as(name, &format.repeated(&job.blocks, [n, k]), [n, k])?)
}

impl Library for Ours<'_> {
    fn configure(&mut self, m: usize, threads: usize) -> Result<()> {
        match self.contexts.iter().position(|context| context.threads() == threads) {
            Some(index) => self.contexts.swap(0, index),
            None => self.contexts.insert(0, Context::with_threads(threads)?),
        }
        let widest = self.weights.iter().map(|copies| copies[0].shape()[0]).max().unwrap_or(0);
        // Not zeros, whose pages would be mapped within the time.
        self.y.resize(m * widest, 1.0);
        self.m = m;
        Ok(())
    }

    fn multiply(&mut self, shape: usize) -> Result<()> {
        self.weights[shape].rotate_left(1);
        let w = &self.weights[shape][0];
        let [y_len, x_len] = w.shape().map(|size| self.m * size);
        self.y_len = y_len;
        Ok(self.contexts[0].matmul(w, &self.x[..x_len], &mut self.y[..y_len])?)
    }

    fn outputs(&self) -> Result<Vec<f32>> {
        Ok(self.y[..self.y_len].to_vec())
    }
}
