//! The adapter on a CUDA device, against candle's float matmul on the CPU.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};
use nibblesmith::{Kernel, formats::Q8_0, model::Model};
use nibblesmith_candle::QMatMul;

#[derive(Kernel)]
#[kernel(weights = Q8_0, backends = [cpu, cuda])]
#[tiling(m = 2, n = 16)]
struct Linear;

const N: usize = 24;
const K: usize = 64;

fn random(shape: &[usize]) -> Result<Tensor> {
    let count = shape.iter().product();
    let mut rng = fastrand::Rng::with_seed(count as u64);
    Tensor::from_vec(Vec::from_iter((0..count).map(|_| rng.f32() - 0.5)), shape, &Device::Cpu)
}

/// Weights on `device`, and their values on the CPU.
fn weights(device: &Device) -> Result<(QMatMul, Tensor)> {
    let quantize = |device| QTensor::quantize_onto(&random(&[N, K])?, GgmlDType::Q8_0, device);
    let w = QMatMul::from_qtensor::<Linear>(&quantize(device)?)?;
    Ok((w, quantize(&Device::Cpu)?.dequantize(&Device::Cpu)?))
}

fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

/// Multiplies a view of `x` on the weights' device, and the same view on the CPU.
fn check((w, values): &(QMatMul, Tensor), x: &Tensor, view: View) -> Result<()> {
    let y = w.forward(&view(&x.to_device(&w.device())?)?)?;
    let x = view(x)?;
    assert!(y.device().same_device(&w.device()) && y.dtype() == x.dtype());
    assert_eq!(y.dims(), [&x.dims()[..x.rank() - 1], &[values.dim(0)?]].concat());
    let (rows, values) = (floats(&x)?, floats(values)?);
    let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(x, w)| x * w).sum::<f32>();
    let expected = rows.chunks(K).flat_map(|x| values.chunks(K).map(move |w| dot(x, w)));
    // The results are about 1, and have the precision of their type.
    let bound = if x.dtype() == DType::F32 { 1e-4 } else { 2e-2 };
    for (got, expected) in floats(&y)?.into_iter().zip(expected) {
        assert!((got - expected).abs() < bound, "{got} for {expected} in {:?}", x.layout());
    }
    Ok(())
}

type View = fn(&Tensor) -> Result<Tensor>;

#[test]
fn any_view_of_any_float_type_multiplies() -> Result<()> {
    let views: [View; 8] = [
        |wide| wide.flatten_all()?.narrow(0, 3, 5 * K)?.reshape((5, K)),
        |wide| wide.narrow(2, 1, K),
        |wide| wide.narrow(2, 0, K)?.narrow(1, 3, 1),
        |wide| wide.narrow(2, 2, K)?.get(2)?.get(1),
        |wide| wide.narrow(2, 2, K)?.narrow(0, 3, 0),
        // candle copies these first.
        |wide| wide.narrow(2, 0, K)?.transpose(0, 1),
        |wide| wide.flatten_all()?.narrow(0, 0, 3 * K)?.reshape((K, 3))?.t(),
        |wide| wide.narrow(2, 0, K)?.get(0)?.get(0)?.broadcast_left(3),
    ];
    let w = weights(&Device::new_cuda_with_stream(0)?)?;
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let wide = random(&[3, 4, K + 3])?.to_dtype(dtype)?;
        views.into_iter().try_for_each(|view| check(&w, &wide, view))?;
    }
    Ok(())
}

#[test]
fn a_models_matrix_loads_onto_either_device() -> Result<()> {
    let model =
        Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/llama/tiny.gguf")).unwrap();
    let name = "output.weight";
    let values = Tensor::new(model.dequantize(name).unwrap(), &Device::Cpu)?.reshape(((), K))?;
    for device in [Device::Cpu, Device::new_cuda(0)?] {
        let w = QMatMul::load::<Linear>(&model, name, &device)?;
        assert!(w.device().same_device(&device));
        check(&(w, values.clone()), &random(&[2, K])?, |x| Ok(x.clone()))?;
    }
    Ok(())
}

/// Each thread has a stream of its own in this device.
#[test]
fn threads_share_weights() -> Result<()> {
    let w = &weights(&Device::new_cuda(0)?)?;
    let repeat = |m| (0..20).try_for_each(|_| check(w, &random(&[m, K])?, |x| Ok(x.clone())));
    std::thread::scope(|scope| {
        let threads = [3, 4, 5].map(|m| scope.spawn(move || repeat(m)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
fn errors_name_the_cause() -> Result<()> {
    let (device, other) = (Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?);
    let ((w, _), (on_cpu, values)) = (weights(&device)?, weights(&Device::Cpu)?);
    let (x, ids) = (random(&[1, K])?, Tensor::new(&[5u32], &device)?);
    let rows = on_cpu.embedding(&ids)?;
    assert!(rows.device().same_device(&device) && floats(&rows)? == floats(&values.get(5)?)?);

    let empty = |device| QMatMul::on_cuda(device, |gpu| gpu.pack::<Linear>(&[], [N, 0]));
    let nothing = |m: usize| Tensor::zeros((m, 0), DType::F32, &device);
    assert_eq!(floats(&empty(&device)?.forward(&nothing(2)?)?)?, [0.0; 2 * N]);
    for (error, cause) in [
        (w.forward(&x).err(), "x is on the device Cpu, but the weights are on Cuda("),
        (w.forward(&x.to_device(&other)?).err(), "but the weights are on Cuda("),
        (on_cpu.forward(&x.to_device(&device)?).err(), "but the weights are on Cpu"),
        (w.forward(&random(&[K, 2])?.to_device(&device)?).err(), "does not end in k = 64"),
        (w.forward(&random(&[])?.to_device(&device)?).err(), "does not end in k = 64"),
        (w.forward(&x.to_dtype(DType::F64)?.to_device(&device)?).err(), "F64"),
        (w.embedding(&ids).err(), "looked up on the CPU"),
        (empty(&Device::Cpu).err(), "expected a cuda device"),
        (empty(&device)?.forward(&nothing(1 << 60)?).err(), "no memory for a result"),
    ] {
        let message = error.expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}
