//! The way of a token through the transformer, as one CUDA graph. A prompt replays it for each token.
#![allow(unsafe_code, reason = "the example launches kernels of its own")]

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use nibblesmith::Kernel;
use nibblesmith::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nibblesmith::cuda::cudarc::driver::{
    CudaFunction, CudaGraph, CudaSlice, CudaStream, LaunchArgs, LaunchConfig, PushKernelArg,
};
use nibblesmith::cuda::{self, Context, Packed};
use nibblesmith::gpu::Fused;
use nibblesmith::model::Model;

use crate::attention::{Pairing, Rotation};
use crate::model::{Llama, Residual, Silu, Weights};
use crate::sizes::Sizes;

/// The threads in a block of `kernels.cu`.
const THREADS: u32 = 128;

type Floats = CudaSlice<f32>;

pub struct Cuda {
    /// It refers to the memory and the programs of the next two, so it is dropped first.
    graph: CudaGraph,
    pass: Pass,
    pub gpu: Context,
    embedding: nibblesmith::Packed,
    /// The tokens in the cache, and the most that it holds.
    length: usize,
    room: usize,
}

/// All that a token's pass reads and writes.
struct Pass {
    stream: Arc<CudaStream>,
    weights: Weights<Packed, Floats>,
    normalize: CudaFunction,
    remember: CudaFunction,
    attend: CudaFunction,
    /// The sines and cosines of every position.
    turns: Floats,
    /// Each layer's keys and values, as `[position][channel]`.
    caches: Vec<[Floats; 2]>,
    position: CudaSlice<u32>,
    x: Floats,
    normed: Floats,
    qkv: [Floats; 3],
    scores: Floats,
    hidden: Floats,
    logits: Floats,
}

impl Cuda {
    /// Loads the model onto the first GPU, for texts of up to `tokens`.
    pub fn load<K: Kernel>(file: &Model, tokens: usize) -> Result<Self> {
        let device = cuda::open(0)?;
        // SAFETY: the one stream below orders every use of this context's memory.
        unsafe { device.disable_event_tracking() };
        let stream = device.new_stream()?;
        let mut gpu = Context::new(stream.clone())?;
        let pack = |name: &str| Ok(gpu.load::<K>(file, name)?);
        let weights = Weights::load(file, pack, |gains| Ok(stream.clone_htod(&gains)?))?;
        let embedding = K::load(file, &weights.embedding)?;
        let room = tokens.min(weights.sizes.longest_text);
        let mut pass = Pass::new(stream.clone(), &mut gpu, weights, room)?;

        gpu.compile_ahead(|gpu| pass.queue(gpu))?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let queued = pass.queue(&mut gpu);
        let graph = stream.end_capture(CUgraphInstantiate_flags(0));
        queued?;
        let graph = graph?.context("nothing was captured")?;
        Ok(Self { graph, pass, gpu, embedding, length: 0, room })
    }
}

impl Llama for Cuda {
    fn read(&mut self, tokens: &[usize], predictions: usize) -> Result<Vec<f32>> {
        let (pass, end, room) = (&mut self.pass, self.length + tokens.len(), self.room);
        ensure!(end <= room, "{end} tokens are more than the {room} that there is room for");
        let (mut row, mut logits) = (vec![0.0; pass.x.len()], Vec::new());
        for token in tokens {
            self.embedding.dequantize_row(*token, &mut row)?;
            pass.stream.memcpy_htod(&row, &mut pass.x)?;
            pass.stream.memcpy_htod(&[u32::try_from(self.length)?], &mut pass.position)?;
            self.graph.launch()?;
            self.length += 1;
            if end - self.length < predictions {
                logits.extend(pass.stream.clone_dtoh(&pass.logits)?);
            }
        }
        Ok(logits)
    }

    fn forget(&mut self) {
        self.length = 0;
    }

    fn vocabulary(&self) -> usize {
        self.pass.logits.len()
    }
}

impl Pass {
    fn new(
        stream: Arc<CudaStream>,
        gpu: &mut Context,
        weights: Weights<Packed, Floats>,
        room: usize,
    ) -> Result<Self> {
        let sizes @ Sizes { width, heads, .. } = weights.sizes;
        let module = gpu.compile(&source(&sizes))?;
        let floats = |count| stream.alloc_zeros::<f32>(count);
        let channels = heads.keys * heads.width;
        let cache = |_| Ok([floats(room * channels)?, floats(room * channels)?]);
        let rotation = Rotation::new(0..room, heads.width, sizes.rotation_base);
        Ok(Self {
            normalize: module.load_function("normalize")?,
            remember: module.load_function("remember")?,
            attend: module.load_function("attend")?,
            turns: stream.clone_htod(rotation.turns.concat().as_flattened())?,
            caches: (0..sizes.layers).map(cache).collect::<Result<_>>()?,
            position: stream.alloc_zeros(1)?,
            x: floats(width)?,
            normed: floats(width)?,
            qkv: [floats(width)?, floats(channels)?, floats(channels)?],
            scores: floats(heads.queries * room)?,
            hidden: floats(sizes.feed_forward)?,
            logits: floats(sizes.vocabulary)?,
            weights,
            stream,
        })
    }

    /// Queues the way from the embedding in `x` to the logits.
    fn queue(&mut self, gpu: &mut Context) -> Result<()> {
        let Self { stream, weights, position, x, normed, qkv: [q, k, v], hidden, .. } = self;
        let is_dry_run = gpu.is_dry_run();
        let launch = |blocks: usize, kernel: &mut LaunchArgs| -> Result<()> {
            let (grid_dim, block_dim) = ((blocks as u32, 1, 1), (THREADS, 1, 1));
            if !is_dry_run {
                // SAFETY: each call below has the arguments of its kernel, `new` made the buffers
                // for the sizes in the source, and `read` keeps the position within them.
                unsafe {
                    kernel.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 })
                }?;
            }
            Ok(())
        };
        let normalize = |x: &Floats, gains: &Floats, y: &mut Floats| {
            launch(1, stream.launch_builder(&self.normalize).arg(x).arg(gains).arg(y))
        };
        let heads = weights.sizes.heads.queries;

        for (layer, [keys, values]) in weights.layers.iter().zip(&mut self.caches) {
            normalize(x, &layer.attention_norm, normed)?;
            let matrices = [&layer.query, &layer.key, &layer.value];
            gpu.matmul_each(&*normed, matrices.into_iter().zip([&mut *q, k, v]))?;

            let mut remember = stream.launch_builder(&self.remember);
            remember.arg(&*position).arg(&self.turns).arg(&mut *q).arg(&*k).arg(&*v);
            launch(heads, remember.arg(&mut *keys).arg(&mut *values))?;
            let mut attend = stream.launch_builder(&self.attend);
            attend.arg(&*position).arg(&mut *q).arg(&*keys).arg(&*values);
            launch(heads, attend.arg(&mut self.scores))?;
            gpu.matmul_with(&layer.attention_output, &*q, Residual::on_gpu(), &mut *x)?;

            normalize(x, &layer.feed_forward_norm, normed)?;
            let (gate, up) = ((&layer.gate, Silu::on_gpu()), (&layer.up, Fused::none()));
            gpu.matmul_gated(&*normed, gate, up, &mut *hidden)?;
            gpu.matmul_with(&layer.down, &*hidden, Residual::on_gpu(), &mut *x)?;
        }
        normalize(x, &weights.norm, normed)?;
        Ok(gpu.matmul(&weights.output, &*normed, &mut self.logits)?)
    }
}

/// The example's own kernels, for a model of these sizes.
fn source(sizes: &Sizes) -> String {
    let Sizes { width, heads, pairing, epsilon, .. } = *sizes;
    format!(
        "constexpr int THREADS = {THREADS}, WIDTH = {width};\n\
         constexpr int QUERY_HEADS = {}, KEY_HEADS = {}, HEAD_WIDTH = {};\n\
         constexpr bool PAIRS_HALVES = {};\n\
         constexpr float EPSILON = {epsilon:e}f;\n{}",
        heads.queries,
        heads.keys,
        heads.width,
        pairing == Pairing::Halves,
        include_str!("kernels.cu")
    )
}
