//! CUDA devices. Work is timed between two events, as replays of a captured graph.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context as _, Error, Result, anyhow};
use cudarc::driver::sys::{
    CUdevice_attribute, CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode,
};
use cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream, DriverError};
use nibblesmith::cuda::{Context, Input, Output, Packed, open};
use nibblesmith::gpu::{Matmul, Plan, Target};
use nibblesmith::internal::cuda::{load_cubin, nvrtc_version, run, upload};
use nibblesmith::internal::gpu::description;

use super::array::Array;
use super::cubins::Cubins;
use super::device::{Device, Repeats};
use super::epilogues::Finish;
use super::operations::Launcher;
use super::{Gpu, Listing};
use crate::target::candidate::FailureKind;

/// Each has a context, which takes time and memory. They only run what others compiled.
const MOST_WORKERS: usize = 4;

pub struct Cuda {
    context: Context,
    stream: Arc<CudaStream>,
    cubins: Cubins,
    loaded: HashSet<String>,
}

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

impl Cuda {
    pub fn open(index: usize, cubins: Cubins) -> Result<Self> {
        let device = open(index)?;
        // SAFETY: this process has one stream, which orders every use of its memory.
        unsafe { device.disable_event_tracking() };
        let stream = device.new_stream().map_err(failed("creating a stream"))?;
        Ok(Self { context: Context::new(stream.clone())?, stream, cubins, loaded: HashSet::new() })
    }

    fn load(&mut self, plan: &Plan) -> Result<()> {
        if !self.loaded.contains(plan.name()) {
            let cubin = self.cubins.get(plan)?;
            // SAFETY: the cache has it under the hash of the source, in this device's folder. A
            // damaged file can harm only this process, which exists to take that risk.
            unsafe { load_cubin(&mut self.context, plan, cubin) }
                .map_err(|error| FailureKind::Load.because(error))?;
            self.loaded.insert(plan.name().into());
        }
        Ok(())
    }

    fn capture(&mut self, mut work: impl FnMut(&mut Self) -> Result<()>) -> Result<CudaGraph> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        self.stream.begin_capture(mode).map_err(failed("capturing a graph"))?;
        let queued = work(self);
        let graph = self.stream.end_capture(CUgraphInstantiate_flags(0));
        queued?;
        let graph = graph.map_err(failed("capturing a graph"))?.context("the graph is empty")?;
        graph.upload().map_err(failed("uploading a graph"))?;
        Ok(graph)
    }

    fn between_events(
        &self,
        repeats: Repeats,
        mut queue: impl FnMut() -> Result<(), DriverError>,
    ) -> Result<f64> {
        let mut milliseconds = || {
            let event = || self.stream.context().new_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
            let (start, end) = (event()?, event()?);
            (0..repeats.untimed).try_for_each(|_| queue())?;
            start.record(&self.stream)?;
            (0..repeats.timed).try_for_each(|_| queue())?;
            end.record(&self.stream)?;
            start.elapsed_ms(&end)
        };
        Ok(1e3 * f64::from(milliseconds().map_err(faulted)?))
    }
}

impl Device for Cuda {
    type Buffer = CudaSlice<u8>;
    type Weights = Packed;
    type Recording = CudaGraph;

    fn target(&self) -> &Target {
        self.context.target()
    }

    fn launcher(&mut self) -> Launcher<'_> {
        Launcher::Cuda(&mut self.context, &self.stream)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<Self::Buffer> {
        self.stream
            .clone_htod(bytes)
            .map_err(failed(&format!("copying {} bytes to the device", bytes.len())))
    }

    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<u8>> {
        let bytes = self.stream.clone_dtoh(buffer).map_err(faulted)?;
        self.stream.synchronize().map_err(faulted)?;
        Ok(bytes)
    }

    fn upload_weights(&mut self, matmul: &Matmul, shards: &[Vec<u8>]) -> Result<Packed> {
        Ok(upload(&self.context, matmul.clone(), shards)?)
    }

    fn multiply(
        &mut self,
        w: &Packed,
        x: &Array<Self::Buffer>,
        finish: Option<&Finish<Self::Buffer>>,
        y: &mut Array<Self::Buffer>,
    ) -> Result<()> {
        let (x, y) =
            (x.form.tensor(Input::from(&x.buffer)), y.form.tensor(Output::from(&mut y.buffer)));
        let epilogue = Finish::fused(finish, Input::from);
        self.load(&w.as_matmul().plan(&x, &epilogue, &y)?)?;
        self.context.matmul_with(w, x, epilogue, y).map_err(refused)
    }

    fn dequantize(&mut self, w: &Packed, y: &mut Array<Self::Buffer>) -> Result<()> {
        let y = y.form.tensor(Output::from(&mut y.buffer));
        self.load(&w.as_matmul().plan_dequantize(&y)?)?;
        self.context.dequantize(w, y).map_err(refused)
    }

    unsafe fn run(
        &mut self,
        plan: &Plan,
        w: &Packed,
        x: &Array<Self::Buffer>,
        y: &mut Array<Self::Buffer>,
    ) -> Result<()> {
        let (x, y) =
            (x.form.tensor(Input::from(&x.buffer)), y.form.tensor(Output::from(&mut y.buffer)));
        self.load(plan)?;
        // SAFETY: the caller's promise.
        unsafe { run(&mut self.context, plan, w, x, y) }.map_err(refused)
    }

    fn at_once(&mut self, work: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let graph = self.capture(work)?;
        graph.launch().and_then(|()| self.stream.synchronize()).map_err(faulted)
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
        self.between_events(repeats, || graph.launch())
    }

    fn time_copy(
        &mut self,
        from: &Self::Buffer,
        to: &mut Self::Buffer,
        repeats: Repeats,
    ) -> Result<f64> {
        self.between_events(repeats, || self.stream.memcpy_dtod(from, to))
    }
}

fn reason(error: DriverError) -> String {
    format!(
        "{} ({:?})",
        error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default(),
        error.0
    )
}

fn failed(action: &str) -> impl FnOnce(DriverError) -> Error {
    move |error| anyhow!("{action} failed: {}", reason(error))
}

/// A kernel's fault shows at the next wait.
fn faulted(error: DriverError) -> Error {
    FailureKind::Crash.because(format!("the device was lost: {}", reason(error))).into()
}

fn refused(error: nibblesmith::Error) -> Error {
    FailureKind::Crash.because(error).into()
}
