//! CUDA devices. Work is timed between two events, as replays of a captured graph.

use anyhow::Result;
use cudarc::driver::sys::{CUdevice_attribute, CUevent_flags};
use cudarc::driver::{
    CudaContext, CudaGraph, CudaSlice, CudaStream, DriverError, LaunchConfig, PushKernelArg,
};
use nibblesmith::cuda::{Context, Packed, open};
use nibblesmith::gpu::{Backend, Plan};
use nibblesmith::internal::cuda::{nvrtc_version, run, use_cache};
use nibblesmith::internal::gpu::description;
use nibblesmith_check::gpu::cuda::{Cuda, failed, faulted, input, output};
use nibblesmith_check::gpu::{Array, refused};
use nibblesmith_dsl::gpu::Body;
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_templates::gpu_body;

use super::cubins::Cubins;
use super::timer::{Repeats, Timed};
use super::{Gpu, Listing};

/// Each worker has a context, which takes time and memory. Workers only run what others compiled.
const MOST_WORKERS: usize = 4;

pub fn describe(index: usize) -> Result<Gpu> {
    let device = open(index)?;
    let target = Context::new(device.default_stream())?.target().clone();
    let attribute =
        |attribute| device.attribute(attribute).map_err(failed("asking about the device"));
    let software = description(&target).device.microarchitecture == "software";
    let (major, minor) = device.compute_capability().map_err(failed("asking about the device"))?;
    let free_bytes = device.mem_get_info().map_err(failed("asking about the device"))?.0;
    let is_exclusive = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)? != 0;
    Ok(Gpu {
        index,
        target,
        software,
        compiler: format!("NVRTC {}", nvrtc_version()?),
        lacks_clock: None,
        compute_capability: Some((10 * major + minor) as u32),
        cache_bytes: Some(attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as u64),
        free_bytes: Some(free_bytes as u64),
        most_workers: if is_exclusive { 1 } else { (free_bytes >> 30).clamp(1, MOST_WORKERS) },
    })
}

pub fn list() -> Result<Vec<Listing>> {
    let _first = open(0)?;
    let count = CudaContext::device_count().map_err(failed("counting devices"))? as usize;
    let listing = |index| {
        let device = open(index).ok();
        Listing {
            name: device.as_ref().and_then(|device| device.name().ok()),
            gpu: describe(index),
        }
    };
    Ok((0..count).map(listing).collect())
}

pub fn open_with(index: usize, cubins: Cubins) -> Result<Cuda> {
    let device = open(index)?;
    // SAFETY: this process has one stream, which orders every use of its memory.
    unsafe { device.disable_event_tracking() };
    let mut cuda = Cuda::new(device.new_stream().map_err(failed("creating a stream"))?)?;
    use_cache(&mut cuda.context, cubins.folder());
    // SAFETY: the cache keeps code under the hash of its source and this device's architecture.
    Ok(unsafe { cuda.with_cubins(move |plan| cubins.get(plan)) })
}

impl Timed for Cuda {
    type Device = Self;
    type Recording = CudaGraph;

    fn device(&mut self) -> &mut Self {
        self
    }

    unsafe fn run(
        &mut self,
        plan: &Plan,
        w: &Packed,
        x: &Array<CudaSlice<u8>>,
        y: &mut Array<CudaSlice<u8>>,
    ) -> Result<()> {
        self.load(plan)?;
        // SAFETY: the caller's promise.
        unsafe { run(&mut self.context, plan, w, input(x), output(y)) }.map_err(refused)
    }

    fn time(
        &mut self,
        recording: &mut Option<CudaGraph>,
        repeats: Repeats,
        work: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<f64> {
        let graph = match recording {
            Some(graph) => graph,
            None => recording.insert(self.capture(work)?),
        };
        between_events(&self.stream, repeats, || graph.launch())
    }

    fn time_copy(
        &mut self,
        from: &CudaSlice<u8>,
        to: &mut CudaSlice<u8>,
        repeats: Repeats,
    ) -> Result<f64> {
        between_events(&self.stream, repeats, || self.stream.memcpy_dtod(from, to))
    }

    fn peaks(&mut self) -> Result<Option<[f64; 2]>> {
        const REPEATS: Repeats = Repeats { untimed: 1, timed: 4 };
        let (target, stream) = (description(self.context.target()), &self.stream);
        // On a GPU, a launch takes about a millisecond.
        let (blocks, turns): (u32, u32) = match &*target.device.microarchitecture {
            "software" => (1, 1),
            _ => (2 * target.processors as u32, 2048),
        };
        let launch =
            LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
        let module = self.context.compile(&peak_source())?;
        let gflops = |entry| {
            let function = module.load_function(entry).map_err(failed("loading a kernel"))?;
            let mut out = stream.alloc_zeros::<u32>(1).map_err(failed("allocating a word"))?;
            let queue = || {
                let mut call = stream.launch_builder(&function);
                call.arg(&mut out).arg(&turns);
                // SAFETY: these are the kernel's arguments and its threads, and it writes only that word.
                unsafe { call.launch(launch) }.map(drop)
            };
            let microseconds = between_events(stream, REPEATS, queue)?;
            let each = stream.clone_dtoh(&out).map_err(faulted)?[0];
            let products: f64 =
                [each, turns, blocks, 256, REPEATS.timed as u32].map(f64::from).iter().product();
            anyhow::Ok(2e-3 * products / microseconds)
        };
        Ok(Some([gflops("peak_bf16")?, gflops("peak_i8")?]))
    }
}

fn peak_source() -> String {
    let any = "block=32 bits=8 map=linear:-128 scale=f32/32 activations=f32"
        .parse()
        .expect("it is valid");
    let elements = gpu_body(&Layout::new(&any), &Body::Elements.name(Backend::Cuda));
    elements.expect("every kernel has this body") + include_str!("peak.cu")
}

fn between_events(
    stream: &CudaStream,
    repeats: Repeats,
    mut queue: impl FnMut() -> Result<(), DriverError>,
) -> Result<f64> {
    let mut milliseconds = || {
        let event = || stream.context().new_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        let (start, end) = (event()?, event()?);
        (0..repeats.untimed).try_for_each(|_| queue())?;
        start.record(stream)?;
        (0..repeats.timed).try_for_each(|_| queue())?;
        end.record(stream)?;
        start.elapsed_ms(&end)
    };
    Ok(1e3 * f64::from(milliseconds().map_err(faulted)?))
}
