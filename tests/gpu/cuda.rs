//! CUDA, on the GPU if there is one and else on the emulator.

#[path = "../common/cuda.rs"]
mod driver;

use std::process::Command;

use fastrand::Rng;
use nibblesmith::Result;
use nibblesmith::cuda::cudarc::driver::sys;
use nibblesmith::cuda::{self, Context, Input, Output};
use nibblesmith::gpu::{Element, Fused, Tensor};
use nibblesmith_check::gpu::cuda::Cuda;
use nibblesmith_check::inputs::{Fill, Inputs};
use nibblesmith_check::skip;

use crate::suite::{Floats, Q4_0_NUMERICS, check, prepare, signature};

/// `None` after reporting a skip.
pub fn open() -> Option<Cuda> {
    let stream = driver::device()?.new_stream().unwrap();
    Cuda::new(stream).map_err(skip).ok()
}

suite!(open);

#[test]
fn the_least_and_the_greatest_tile_of_each_kernel() {
    let Some(mut device) = open() else { return };
    for (mode, variant) in [
        ("f32", "matvec_m1_p1_w2"),
        ("i8/32", "matvec_m4_p2_w16"),
        ("i8/32", "mma_m8_p1_w4_s6_k1"),
        ("f32", "mma_m64_p2_w8_s2_k3"),
    ] {
        let inputs = Inputs::new(
            &signature(Q4_0_NUMERICS, mode),
            [67, 261, 928],
            Fill::Random,
            &mut Rng::with_seed(1),
        );
        let mut case = prepare(&device, inputs, Element::F16);
        case.packed.force(format!("cuda-f16_{variant}").parse().unwrap());
        check(&mut device, &case, Element::F32);
    }
}

#[test]
fn padding_stays_finite_beside_a_level_that_is_not() {
    let Some(mut device) = open() else { return };
    let numerics = signature("block=4 bits=1 map=floats:inf,0.5 scale=f16/4", "f32");
    let inputs = Inputs::new(&numerics, [2, 64, 4], Fill::Random, &mut Rng::with_seed(1));
    let case = prepare(&device, inputs, Element::F32);
    assert!(case.reference.sums.iter().any(|expected| expected.value.is_finite()));
    check(&mut device, &case, Element::F32);
}

#[test]
#[ignore = "long"]
fn more_rows_than_one_batch() {
    let Some(mut device) = open() else { return };
    let (m, k) = (131_077, 32);
    for variant in ["matvec_m4_p1_w2", "mma_m64_p1_w4_s2_k1"] {
        let numerics = signature(Q4_0_NUMERICS, "f32");
        let inputs = Inputs::new(&numerics, [m, 1, k], Fill::Random, &mut Rng::with_seed(1));
        let mut case = prepare(&device, inputs, Element::F32);
        case.packed.force(format!("cuda-f32_{variant}").parse().unwrap());
        let [x, y] = [m * k, m].map(|len| Tensor::new((), Element::F32, len));
        assert_eq!(case.packed.matmul.plan(&x, &Fused::none(), &y).unwrap().dispatches.len(), 4);
        check(&mut device, &case, Element::F32);
    }
}

/// Blocks of Q4_0 whose weights are all 2.
fn twos(count: usize) -> Vec<u8> {
    [&[0x00, 0x3c][..], &[0xaa; 16]].concat().repeat(count)
}

#[test]
fn slices_and_views_convert_into_tensors() {
    let Some(Cuda { stream, mut context, .. }) = open() else { return };
    let w = context.pack::<Floats>(&twos(3), [3, 32]).unwrap();
    let x = stream.clone_htod(&Vec::from_iter((0..65).map(|i| i as f32))).unwrap();
    let mut y = stream.alloc_zeros::<f32>(8).unwrap();
    context.matmul(&w, &x.slice(1..), &mut y.slice_mut(1..7)).unwrap();
    let (first, second) = (2.0 * 528.0, 2.0 * 1552.0);
    assert_eq!(
        stream.clone_dtoh(&y).unwrap(),
        [0.0, first, first, first, second, second, second, 0.0]
    );
}

#[test]
fn a_list_packs_as_the_chosen_scheme() {
    use nibblesmith::formats::{Iq4Nl, Q4_0};

    #[derive(nibblesmith::Kernel)]
    #[kernel(weights = [Q4_0, Iq4Nl], backends = cuda)]
    struct Listed;

    let Some(Cuda { stream, mut context, .. }) = open() else { return };
    assert!(context.pack::<Listed>(&twos(1), [1, 32]).unwrap_err().to_string().contains("pack_as"));
    let (x, mut y) =
        (stream.clone_htod(&[1f32; 32]).unwrap(), stream.alloc_zeros::<f32>(1).unwrap());
    for (name, weight) in [("q4_0", 2.0), ("iq4_nl", 25.0)] {
        let w = context.pack_as::<Listed>(name, &twos(1), [1, 32]).unwrap();
        context.matmul(&w, &x, &mut y).unwrap();
        assert_eq!(stream.clone_dtoh(&y).unwrap(), [32.0 * weight]);
    }
}

#[test]
fn a_convolution_packs_and_runs_on_slices() {
    use nibblesmith::conv::{Conv, Nchw};

    #[derive(nibblesmith::Kernel)]
    #[kernel(op = conv, weights = nibblesmith::formats::Q4_0, backends = cuda)]
    struct Blur;

    let Some(Cuda { stream, mut context, .. }) = open() else { return };
    let conv = Conv::new([1, 16, 2]).padding([1]);
    let (x, mut y) =
        (stream.clone_htod(&[1f32; 32]).unwrap(), stream.alloc_zeros::<f32>(3).unwrap());
    for w in [
        context.pack_conv::<Blur>(&twos(1), conv.clone()),
        context.pack_conv_as::<Blur>("q4_0", &twos(1), conv),
    ] {
        context.conv(&w.unwrap(), &x, Nchw([1, 16, 2]), &mut y).unwrap();
        assert_eq!(stream.clone_dtoh(&y).unwrap(), [32.0, 64.0, 32.0]);
    }
}

#[test]
fn short_and_misaligned_buffers_are_refused() {
    let Some(Cuda { stream, mut context, .. }) = open() else { return };
    let w = context.pack::<Floats>(&twos(3), [3, 32]).unwrap();
    let (x, mut y) =
        (stream.alloc_zeros::<u8>(130).unwrap(), stream.alloc_zeros::<f32>(3).unwrap());
    for (view, message) in [
        (x.slice(..127), "x needs 128 bytes, but its buffer has 127"),
        (x.slice(2..), "not a multiple of 4 bytes"),
    ] {
        let error = context
            .matmul(&w, Tensor::new(Input::from(&view), Element::F32, 32), &mut y)
            .unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[test]
fn ptx_takes_the_place_of_the_source() {
    let Some(Cuda { stream, mut context, .. }) = open() else { return };
    let w = context.pack::<Floats>(&twos(1), [1, 32]).unwrap();
    let plan = |output| {
        let (x, y) = (Tensor::new((), Element::F32, 32), Tensor::new((), output, 1));
        w.as_matmul().plan(&x, &Fused::none(), &y).unwrap()
    };
    // Code that writes bf16, under the name of that for f16, shows which of them ran.
    let ptx = cuda::ptx(&plan(Element::Bf16), 80).unwrap();
    // SAFETY: the two differ only in a conversion.
    unsafe { context.use_ptx(plan(Element::F16).name(), &ptx) }.unwrap();
    let (x, mut y) =
        (stream.clone_htod(&[1f32; 32]).unwrap(), stream.alloc_zeros::<u16>(1).unwrap());
    context.matmul(&w, &x, Tensor::new(Output::from(&mut y), Element::F16, 1)).unwrap();
    assert_eq!(stream.clone_dtoh(&y).unwrap(), [nibblesmith::bf16::from_f32(64.0).to_bits()]);
}

#[test]
fn the_example_replays_a_graph() {
    if open().is_some() {
        crate::cuda_graph::main().unwrap();
    }
}

#[test]
fn a_capture_that_departs_from_the_example_is_refused() {
    use sys::CUresult::{
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    };
    use sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as MODE;

    let Some(Cuda { stream, mut context, .. }) = open() else { return };
    let default = stream.context().default_stream().begin_capture(MODE);
    assert_eq!(default.unwrap_err().0, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);

    let w = context.pack::<Floats>(&twos(1), [1, 32]).unwrap();
    let (x, mut y) =
        (stream.clone_htod(&[1f32; 32]).unwrap(), stream.alloc_zeros::<f32>(1).unwrap());
    let mut capture = |context: &mut Context| {
        stream.begin_capture(MODE).unwrap();
        let error = context.matmul(&w, &x, &mut y).unwrap_err().to_string();
        // cudarc keeps the error of an event for its next call.
        let _ = stream.context().check_err();
        let ended = stream.end_capture(sys::CUgraphInstantiate_flags(0));
        (error, ended.err().map(|error| error.0))
    };
    let (cold, _) = capture(&mut context);
    assert!(cold.contains("make the call once before the capture"), "{cold}");
    context.matmul(&w, &x, &mut stream.alloc_zeros::<f32>(1).unwrap()).unwrap();
    let (tracked, ended) = capture(&mut context);
    assert!(tracked.contains("`disable_event_tracking`"), "{tracked}");
    assert_eq!(ended, Some(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
}

#[test]
fn a_failing_device_is_named_in_the_error() {
    const CHILD: &str = "NIBBLESMITH_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        let multiply = || -> Result<()> {
            let stream = cuda::open(0)?.default_stream();
            let mut context = Context::new(stream.clone())?;
            let w = context.pack::<Floats>(&twos(1 << 16), [1 << 16, 32])?;
            let (x, mut y) = (
                stream.alloc_zeros::<f32>(32).unwrap(),
                stream.alloc_zeros::<f32>(1 << 16).unwrap(),
            );
            context.matmul(&w, &x, &mut y)
        };
        return println!("{}", multiply().unwrap_err());
    }
    let Ok(folder) = driver::emulator::folder().map_err(skip) else { return };
    for (variable, value, message) in [
        ("NIBBLESMITH_EMULATOR_FAULT", "no_device", "CUDA_ERROR_NO_DEVICE"),
        (
            "NIBBLESMITH_EMULATOR_FAULT",
            "old_device",
            "compute capability 7.5, and these kernels need 8.0",
        ),
        ("NIBBLESMITH_EMULATOR_FAULT", "old_driver", "package nvidia-cuda-nvrtc-cu12"),
        ("NIBBLESMITH_EMULATOR_FAULT", "lost", "the device is lost"),
        ("NIBBLESMITH_EMULATOR_MIB", "1", "copying 1572864 bytes of weights to the device failed"),
    ] {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", "cuda::a_failing_device_is_named_in_the_error", "--nocapture"]);
        let output = child
            .env(CHILD, "1")
            .env("LD_LIBRARY_PATH", &folder)
            .env(variable, value)
            .output()
            .unwrap();
        let text =
            String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && text.contains(message), "{text}");
    }
}
