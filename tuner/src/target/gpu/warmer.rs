//! Keeps a GPU busy between samples. Under Vulkan its clock follows its load, and while the host
//! records commands it would fall to a quarter.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// A chain of dependent operations: about a millisecond on any GPU, with no traffic to memory.
const SOURCE: &str = "
@group(0) @binding(0) var<storage, read_write> result: u32;

@compute @workgroup_size(64)
fn spin(@builtin(local_invocation_index) thread: u32) {
    var state = thread;
    for (var step = 0u; step < 100000u; step++) {
        state = state * state + step;
    }
    if state == 1u {
        result = state;
    }
}";

/// How long an idle GPU takes to reach its full clock.
const RAMP: Duration = Duration::from_millis(400);

/// After this long without a sample, the GPU is left alone.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Warmer {
    device: wgpu::Device,
    queue: wgpu::Queue,
    pipeline: wgpu::ComputePipeline,
    /// The thread ends when the sender is dropped.
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Warmer {
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Self {
        let pipeline = super::wgsl::pipeline(device, SOURCE);
        Self { device: device.clone(), queue: queue.clone(), pipeline, running: None }
    }

    /// Does `work` on a GPU that was busy until just now, and has nothing else to do.
    pub fn interrupt<T>(&mut self, work: impl FnOnce() -> T) -> T {
        if self.running.as_ref().is_none_or(|(_, thread)| thread.is_finished()) {
            self.start();
            thread::sleep(RAMP);
        }
        self.stop();
        let value = work();
        self.start();
        value
    }

    fn start(&mut self) {
        let (device, queue, pipeline) =
            (self.device.clone(), self.queue.clone(), self.pipeline.clone());
        let (sender, receiver) = mpsc::channel();
        let thread = thread::spawn(move || {
            let (start, group) = (Instant::now(), bind_group(&device, &pipeline));
            while start.elapsed() < PATIENCE
                && receiver.recv_timeout(Duration::ZERO) == Err(RecvTimeoutError::Timeout)
            {
                let mut encoder = device.create_command_encoder(&Default::default());
                let mut pass = encoder.begin_compute_pass(&Default::default());
                pass.set_pipeline(&pipeline);
                pass.set_bind_group(0, &group, &[]);
                pass.dispatch_workgroups(16, 1, 1);
                drop(pass);
                queue.submit([encoder.finish()]);
                // The next sample reports a lost device.
                if device.poll(wgpu::PollType::wait_indefinitely()).is_err() {
                    break;
                }
            }
        });
        self.running = Some((sender, thread));
    }

    fn stop(&mut self) {
        if let Some((sender, thread)) = self.running.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

impl Drop for Warmer {
    fn drop(&mut self) {
        self.stop();
    }
}

fn bind_group(device: &wgpu::Device, pipeline: &wgpu::ComputePipeline) -> wgpu::BindGroup {
    let result = device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 4,
        usage: wgpu::BufferUsages::STORAGE,
        mapped_at_creation: false,
    });
    device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[wgpu::BindGroupEntry { binding: 0, resource: result.as_entire_binding() }],
    })
}
