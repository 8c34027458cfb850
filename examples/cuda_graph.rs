//! Captures two quantized layers as a CUDA graph, and replays it on new activations:
//! `cargo run --release --features cuda --example cuda_graph`.

use anyhow::{Context as _, Result, ensure};
use nibblesmith::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nibblesmith::cuda::{self, Context};
use nibblesmith::{Kernel, Scheme, formats::Q4_0};

#[derive(Kernel)]
#[kernel(weights = Q4_0, backends = [cuda])]
struct Linear;

const WIDTH: usize = 64;

pub(crate) fn main() -> Result<()> {
    // The default stream cannot be captured. With any other, cudarc makes each call wait for
    // events of its buffers, and a capture cannot wait for an event from before it.
    let device = cuda::open(0)?;
    // SAFETY: this program has one stream, which orders every use of its memory.
    unsafe { device.disable_event_tracking() };
    let stream = device.new_stream()?;

    // The graph refers to the context's kernels and scratch, the weights and these buffers, so
    // all of them must outlive it.
    let mut gpu = Context::new(stream.clone())?;
    let shape = [WIDTH, WIDTH];
    let w = gpu.pack::<Linear>(&Q4_0::quantize(&[0.5; WIDTH * WIDTH], shape)?, shape)?;
    let buffer = || stream.alloc_zeros::<f32>(WIDTH);
    let (mut x, mut hidden, mut y) = (buffer()?, buffer()?, buffer()?);
    let mut layers = || {
        gpu.matmul(&w, &x, &mut hidden)?;
        gpu.matmul(&w, &hidden, &mut y)
    };

    // The first run compiles the kernels and allocates scratch.
    layers()?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    layers()?;
    let graph = stream.end_capture(CUgraphInstantiate_flags(0))?.context("nothing was captured")?;

    for value in [1.0f32, 3.0] {
        stream.memcpy_htod(&[value; WIDTH], &mut x)?;
        graph.launch()?;
        let y = stream.clone_dtoh(&y)?;
        stream.synchronize()?;
        println!("activations of {value} give {}", y[0]);
        let expected = value * 32.0 * 32.0;
        ensure!(y.iter().all(|y| (y / expected - 1.0).abs() < 0.01), "each should be {expected}");
    }
    Ok(())
}
