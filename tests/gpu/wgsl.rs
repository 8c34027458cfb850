//! WGSL through wgpu, on a GPU if there is one and else on a software adapter such as lavapipe.

mod direct3d;
mod kernels;
mod launcher;
mod limits;

use std::sync::LazyLock;

use nibblesmith::gpu::Target;
use nibblesmith_check::gpu::Device;
use nibblesmith_check::gpu::wgsl::Wgsl;
use nibblesmith_check::skip;
use wgpu::{Features, Limits};

/// With the optional features that the adapter has, or `None` after reporting a skip.
pub fn open() -> Option<Wgsl> {
    open_with(Features::SUBGROUP | Features::SHADER_F16, Limits::defaults())
}

/// With no optional feature.
pub fn open_plain() -> Option<Wgsl> {
    let mut gpu = open_with(Features::empty(), Limits::defaults())?;
    gpu.context.set_target(Target::wgsl()).unwrap();
    Some(gpu)
}

fn adapter() -> Option<wgpu::Adapter> {
    static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
        let descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
        wgpu::Instance::new(descriptor)
    });
    let adapter = pollster::block_on(INSTANCE.request_adapter(&Default::default()));
    adapter.map_err(|error| skip(format!("wgpu has no adapter: {error}"))).ok()
}

fn open_with(features: Features, required_limits: Limits) -> Option<Wgsl> {
    let adapter = adapter()?;
    let required_features = features & adapter.features();
    let descriptor =
        wgpu::DeviceDescriptor { required_features, required_limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    Some(Wgsl::new(device, queue).unwrap())
}

#[test]
fn the_example_with_a_device_of_its_own_runs() {
    if adapter().is_some() {
        crate::own_device::main().unwrap();
    }
}

suite!(open);

#[test]
fn a_list_packs_as_the_chosen_scheme() {
    use nibblesmith::formats::{Iq4Nl, Q4_0};
    use nibblesmith::gpu::{Element, Tensor};

    #[derive(nibblesmith::Kernel)]
    #[kernel(weights = [Q4_0, Iq4Nl], backends = wgsl)]
    struct Listed;

    let Some(mut gpu) = open() else { return };
    let block = [&[0x00, 0x3c][..], &[0xaa; 16]].concat();
    assert!(
        gpu.context.pack::<Listed>(&block, [1, 32]).unwrap_err().to_string().contains("pack_as")
    );
    let (x, y) =
        (gpu.upload(&1f32.to_le_bytes().repeat(32)).unwrap(), gpu.upload(&[0; 4]).unwrap());
    for (name, weight) in [("q4_0", 2f32), ("iq4_nl", 25.0)] {
        let w = gpu.context.pack_as::<Listed>(name, &block, [1, 32]).unwrap();
        let [input, output] = [(&x, 32), (&y, 1)]
            .map(|(buffer, len)| Tensor::new(buffer.slice(..), Element::F32, len));
        gpu.context.matmul(gpu.commands.encoder(), &w, input, output).unwrap();
        assert_eq!(gpu.download(&y).unwrap(), (32.0 * weight).to_le_bytes());
    }
}

mod without_optional_features {
    suite!(super::open_plain:
        awkward_numerics,
        gaps_between_rows_are_neither_read_nor_written,
        sums_that_overflow_narrow_accumulators
    );
}
