//! The adapter against candle's own `QMatMul`, and against its float matmul.

use candle_core::quantized::{self, GgmlDType, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};
use nibblesmith::formats::{F16, Iq4Nl, Q2K, Q4_0, Q4K, Q5_1, Q6K, Q8_0};
use nibblesmith::{Kernel, Scheme};
use nibblesmith_candle::QMatMul;

#[derive(Kernel)]
#[kernel(weights = [Q4_0, Q5_1, Q8_0, Q2K, Q4K, Q6K, F16, Iq4Nl], activations = [i8, f32])]
#[tiling(m = 2, n = 16)]
struct Linear;

const N: usize = 24;
const K: usize = 512;

fn random(shape: &[usize]) -> Result<Tensor> {
    let count = shape.iter().product();
    let mut rng = fastrand::Rng::with_seed(count as u64);
    Tensor::from_vec(Vec::from_iter((0..count).map(|_| rng.f32() - 0.5)), shape, &Device::Cpu)
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

/// Within what rounding the activations to 8 bits costs.
#[track_caller]
fn assert_close(ours: &Tensor, theirs: &Tensor) {
    assert_eq!(ours.dims(), theirs.dims());
    let (ours, theirs) = (floats(ours), floats(theirs));
    let error: f32 = ours.iter().zip(&theirs).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (error / theirs.iter().map(|b| b * b).sum::<f32>()).sqrt();
    assert!(error < 0.01, "the relative error is {error}");
}

fn some_weights() -> Result<QMatMul> {
    QMatMul::from_qtensor::<Linear>(&QTensor::quantize(&random(&[N, K])?, GgmlDType::Q8_0)?)
}

#[test]
fn products_and_embeddings_are_candles() -> Result<()> {
    use GgmlDType::*;

    let (x, ids) = (random(&[2, 3, K])?, Tensor::new(&[[5u32, 0], [23, 5]], &Device::Cpu)?);
    for format in [Q4_0, Q5_1, Q8_0, Q2K, Q4K, Q6K, F16] {
        let weights = QTensor::quantize(&random(&[N, K])?, format)?;
        let ours = QMatMul::from_qtensor::<Linear>(&weights)?;
        let theirs = quantized::QMatMul::from_qtensor(weights)?;
        assert_close(&ours.forward(&x)?, &theirs.forward(&x)?);
        assert_close(&ours.embedding(&ids)?, &theirs.embedding(&ids)?);
    }
    Ok(())
}

#[test]
fn a_format_that_candle_lacks_multiplies_as_its_floats_do() -> Result<()> {
    let bytes = Iq4Nl::quantize(&floats(&random(&[N, K])?), [N, K]).unwrap();
    let w = Tensor::from_vec(Iq4Nl::dequantize(&bytes, [N, K]).unwrap(), (N, K), &Device::Cpu)?;
    let ours = QMatMul::from(Linear::pack_as("iq4_nl", &bytes, [N, K]).unwrap());
    let x = random(&[5, K])?;
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let y = ours.forward(&x.to_dtype(dtype)?)?;
        assert_eq!(y.dtype(), dtype);
        assert_close(&y, &x.matmul(&w.t()?)?);
    }
    Ok(())
}

#[test]
fn views_give_the_rows_of_the_whole() -> Result<()> {
    let (w, x) = (some_weights()?, random(&[3, 4, K])?);
    let y = w.forward(&x)?;
    let views: [fn(&Tensor) -> Result<Tensor>; 5] = [
        |all| all.narrow(0, 1, 2),
        |all| all.narrow(1, 1, 2),
        |all| all.narrow(0, 3, 0),
        |all| all.transpose(0, 1),
        |all| all.get(2)?.get(1),
    ];
    for view in views {
        let (got, expected) = (w.forward(&view(&x)?)?, view(&y)?);
        assert_eq!((got.dims(), floats(&got)), (expected.dims(), floats(&expected)));
    }
    Ok(())
}

#[test]
fn errors_name_the_cause() -> Result<()> {
    let (w, ids) = (some_weights()?, |id: i64| Tensor::new(&[id], &Device::Cpu));
    let lacking = QTensor::quantize(&random(&[N, K])?, GgmlDType::Q5K)?;
    let empty = QMatMul::from(Linear::pack_as("q4_0", &[], [N, 0]).unwrap());
    let endless = Tensor::zeros((1 << 60, 0), DType::F32, &Device::Cpu)?;
    for (error, cause) in [
        (empty.forward(&endless).err(), "no memory for a result"),
        (w.forward(&random(&[K, 2])?).err(), "[512, 2], which does not end in k = 512"),
        (w.forward(&random(&[])?).err(), "[], which does not end in k = 512"),
        (w.forward(&random(&[1, K])?.to_dtype(DType::F64)?).err(), "F64"),
        (w.embedding(&ids(-1)?).err(), "no row -1"),
        (w.embedding(&ids(77)?).err(), "77"),
        (w.embedding(&random(&[1])?).err(), "not F32"),
        (QMatMul::from_qtensor::<Linear>(&lacking).err(), "no scheme named \"Q5K\""),
    ] {
        let message = error.expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}
