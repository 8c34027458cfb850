//! CUDA devices. Work is timed between two events, as replays of a captured graph.

use anyhow::Result;
use cudarc::driver::sys::{CUdevice_attribute, CUevent_flags};
use cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream, DriverError};
use nibblesmith::cuda::{Context, Packed, open};
use nibblesmith::gpu::Plan;
use nibblesmith::internal::cuda::{nvrtc_version, run, use_cache};
use nibblesmith::internal::gpu::description;
use nibblesmith_check::gpu::cuda::{Cuda, failed, faulted, input, output};
use nibblesmith_check::gpu::{Array, refused};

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
