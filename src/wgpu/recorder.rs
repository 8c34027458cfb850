use wgpu::{CommandEncoder, ComputePass, ComputePassDescriptor};

/// Where work is recorded: a `CommandEncoder`, or a `ComputePass`, which saves starting a pass for
/// each call. In a pass, a call replaces the pipeline and bind group 0.
pub trait Recorder: InPass {}

impl Recorder for CommandEncoder {}
impl Recorder for ComputePass<'_> {}

/// Not nameable outside, so nobody adds a recorder.
pub trait InPass {
    fn in_pass(&mut self, label: &str, record: &dyn Fn(&mut ComputePass));
}

impl InPass for CommandEncoder {
    fn in_pass(&mut self, label: &str, record: &dyn Fn(&mut ComputePass)) {
        let descriptor = ComputePassDescriptor { label: Some(label), timestamp_writes: None };
        record(&mut self.begin_compute_pass(&descriptor));
    }
}

impl InPass for ComputePass<'_> {
    fn in_pass(&mut self, _label: &str, record: &dyn Fn(&mut ComputePass)) {
        record(self);
    }
}
