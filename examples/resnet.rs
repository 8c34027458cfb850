//! Quantizes ResNet-18 to int8, and classifies photographs with it and with the float model.
//!
//! ```text
//! cargo run --release --example resnet -- model.safetensors cat.png rocket.jpg
//! ```
//!
//! The model is `timm/resnet18.a1_in1k` from Hugging Face. The photographs also calibrate it.

use image::imageops::FilterType;
use nibblesmith::affine::{Affine, Granularity, Method};
use nibblesmith::conv::{Conv, ConvKernel, Nhwc, Shape};
use nibblesmith::formats::{F32, Int8};
use nibblesmith::{Epilogue, Kernel, Operand};
use safetensors::SafeTensors;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SIZE: usize = 224;

#[derive(Kernel)]
#[kernel(op = conv, weights = F32)]
struct FloatConv;

#[derive(Kernel)]
#[kernel(op = conv, weights = Int8, activations = quantized)]
struct Int8Conv;

/// With a floor of 0, this epilogue ends in ReLU.
#[derive(Epilogue)]
#[epilogue(max(acc + bias[n] + skip[m][n], floor))]
struct Residual<'a> {
    bias: &'a [f32],
    skip: Option<Operand<'a>>,
    floor: f32,
}

/// A convolution with its batch norm folded in. Tensor 0 is the photographs, and each layer adds one.
struct Layer {
    conv: Conv,
    weights: Vec<f32>,
    bias: Vec<f32>,
    input: usize,
    skip: Option<usize>,
    floor: f32,
}

struct Tensor<T> {
    shape: Shape<[usize; 4]>,
    values: Vec<T>,
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let Some((model, photographs @ [_, ..])) = arguments.split_first() else {
        return Err("name the model's safetensors file, and then PNG or JPEG photographs".into());
    };
    let file = std::fs::read(model).map_err(|error| format!("{model}: {error}"))?;
    let layers = network(&SafeTensors::deserialize(&file)?)?;

    let floats = run_in_floats(&layers, read_photographs(photographs)?)?;
    let expected = &floats[layers.len()];
    let got = run_in_int8(&layers, &floats)?;

    let (expected, got) = (top_classes(expected), top_classes(&got));
    for ((name, expected), got) in photographs.iter().zip(&expected).zip(&got) {
        println!("ImageNet class {expected:3} in floats, {got:3} in int8: {name}");
    }
    if got == expected { Ok(()) } else { Err("the two models disagree".into()) }
}

/// Every tensor of the float model.
fn run_in_floats(layers: &[Layer], photographs: Tensor<f32>) -> Result<Vec<Tensor<f32>>> {
    let mut tensors = vec![photographs];
    for layer in layers {
        let bytes: Vec<u8> = layer.weights.iter().flat_map(|weight| weight.to_le_bytes()).collect();
        let w = FloatConv::pack(&bytes, layer.conv.clone())?;
        let x = &tensors[layer.input];
        let mut y = Tensor::new(w.output_shape(x.shape)?);
        let skip = layer.skip.map(|skip| Operand::from(&tensors[skip].values));
        let epilogue = Residual { bias: &layer.bias, skip, floor: layer.floor };
        w.conv_with(x.shape.view(&x.values), epilogue, &mut y.values)?;
        tensors.push(if layer.input == 0 { y.max_pool() } else { y });
    }
    Ok(tensors)
}

/// The last tensor of the int8 model. Each tensor's codes span its range in the float model.
fn run_in_int8(layers: &[Layer], floats: &[Tensor<f32>]) -> Result<Tensor<f32>> {
    let calibrate = |Tensor { shape, values }: &Tensor<f32>| {
        Affine::<u8>::new(Granularity::Tensor).choose(Method::MinMax, values, shape.sizes())
    };
    let affines = floats.iter().map(calibrate).collect::<nibblesmith::Result<Vec<_>>>()?;
    let mut tensors = vec![Tensor::new(floats[0].shape)];
    affines[0].quantize(&floats[0].values, floats[0].shape.sizes(), &mut tensors[0].values)?;

    for (layer, output) in layers.iter().zip(&affines[1..]) {
        let (codes, scales) = quantize_weights(layer)?;
        let w = Int8Conv::pack(Int8 { codes: &codes, scales: &scales }, layer.conv.clone())?;
        let (x, input) = (&tensors[layer.input], &affines[layer.input]);
        let mut y = Tensor::new(w.output_shape(x.shape)?);
        let skip = layer.skip.map(|skip| affines[skip].operand(&tensors[skip].values));
        let epilogue = Residual { bias: &layer.bias, skip, floor: layer.floor };
        w.conv_with(input.view(&x.values, x.shape), epilogue, output.view_mut(&mut y.values))?;
        tensors.push(if layer.input == 0 { y.max_pool() } else { y });
    }

    let (Tensor { shape, values }, affine) = (&tensors[layers.len()], &affines[layers.len()]);
    let mut logits = Tensor::new(*shape);
    affine.dequantize(values, shape.sizes(), &mut logits.values)?;
    Ok(logits)
}

/// Codes, and a scale for each output channel.
fn quantize_weights(Layer { weights, bias, .. }: &Layer) -> Result<(Vec<i8>, Vec<f32>)> {
    let (shape, mut codes) = ([bias.len(), weights.len() / bias.len()], vec![0; weights.len()]);
    let affine = Affine::<i8>::new(Granularity::Channel { axis: 0 });
    let affine = affine.choose(Method::AbsMax, weights, &shape)?;
    affine.quantize(weights, &shape, &mut codes)?;
    Ok((codes, affine.scales().iter().map(|scale| *scale as f32).collect()))
}

fn network(model: &SafeTensors) -> Result<Vec<Layer>> {
    let mut layers = vec![Layer::read(model, "conv1", "bn1", 2, 0)?];
    for (stage, block) in (1..=4).flat_map(|stage| [(stage, 0), (stage, 1)]) {
        let read = |conv, norm, stride, input| {
            let [conv, norm] = [conv, norm].map(|name| format!("layer{stage}.{block}.{name}"));
            Layer::read(model, &conv, &norm, stride, input)
        };
        let (input, stride) = (layers.len(), if stage > 1 && block == 0 { 2 } else { 1 });
        if stride == 2 {
            layers
                .push(Layer { floor: f32::MIN, ..read("downsample.0", "downsample.1", 2, input)? });
        }
        let skip = Some(layers.len());
        layers.push(read("conv1", "bn1", stride, input)?);
        layers.push(Layer { skip, ..read("conv2", "bn2", 1, layers.len())? });
    }
    // The classifier is linear, so it may come before the average over pixels.
    let ((weights, shape), (bias, _)) = (tensor(model, "fc.weight")?, tensor(model, "fc.bias")?);
    let conv = Conv::new([&shape[..], &[1, 1]].concat());
    layers.push(Layer { conv, weights, bias, input: layers.len(), skip: None, floor: f32::MIN });
    Ok(layers)
}

impl Layer {
    fn read(
        model: &SafeTensors,
        conv: &str,
        norm: &str,
        stride: usize,
        input: usize,
    ) -> Result<Self> {
        let (mut weights, shape) = tensor(model, &format!("{conv}.weight"))?;
        let part = |name| tensor(model, &format!("{norm}.{name}")).map(|(values, _)| values);
        let (gain, mut bias) = (part("weight")?, part("bias")?);
        let (mean, variance) = (part("running_mean")?, part("running_var")?);
        for (n, row) in weights.chunks_mut(shape[1..].iter().product()).enumerate() {
            let factor = gain[n] / (variance[n] + 1e-5).sqrt();
            row.iter_mut().for_each(|weight| *weight *= factor);
            bias[n] -= mean[n] * factor;
        }
        let conv = Conv::new(&shape).stride([stride; 2]).padding([shape[2] / 2; 2]);
        Ok(Self { conv, weights, bias, input, skip: None, floor: 0.0 })
    }
}

/// The values and the shape.
fn tensor(model: &SafeTensors, name: &str) -> Result<(Vec<f32>, Vec<usize>)> {
    let view = model.tensor(name).ok().filter(|view| view.dtype() == safetensors::Dtype::F32);
    let view = view.ok_or(format!("the model has no f32 tensor `{name}`"))?;
    let values = view.data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
    Ok((values.collect(), view.shape().into()))
}

/// The middle square of each photograph, normalized as in training.
fn read_photographs(paths: &[String]) -> Result<Tensor<f32>> {
    const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
    const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];
    let mut values = Vec::new();
    for path in paths {
        let photograph = image::open(path).map_err(|error| format!("{path}: {error}"))?;
        let square = photograph.resize_to_fill(SIZE as u32, SIZE as u32, FilterType::CatmullRom);
        for pixel in square.into_rgb32f().pixels() {
            values.extend((0..3).map(|colour| (pixel[colour] - MEAN[colour]) / DEVIATION[colour]));
        }
    }
    Ok(Tensor { shape: Nhwc([paths.len(), SIZE, SIZE, 3]), values })
}

/// For each photograph, the class whose logits add up to the most.
fn top_classes(Tensor { shape, values }: &Tensor<f32>) -> Vec<usize> {
    let (photographs, classes) = (shape.sizes()[0], shape.sizes()[3]);
    let top = |logits: &[f32]| {
        let total = |class: usize| logits[class..].iter().step_by(classes).sum::<f32>();
        (0..classes).max_by(|a, b| total(*a).total_cmp(&total(*b))).unwrap_or(0)
    };
    values.chunks(values.len() / photographs).map(top).collect()
}

impl<T: Copy + Default + PartialOrd> Tensor<T> {
    fn new(shape: Shape<[usize; 4]>) -> Self {
        Self { shape, values: vec![T::default(); shape.elements()] }
    }

    /// Pools 3 x 3 pixels with stride 2, of square images that a ReLU has left at zero or above.
    fn max_pool(&self) -> Self {
        let [batch, size, channels] = [0, 1, 3].map(|axis| self.shape.sizes()[axis]);
        let half = size / 2;
        let mut pooled = Self::new(Nhwc([batch, half, half, channels]));
        let around = |at: usize| (2 * (at % half)).saturating_sub(1)..=2 * (at % half) + 1;
        for (pixel, peaks) in pooled.values.chunks_mut(channels).enumerate() {
            for (y, x) in around(pixel / half).flat_map(|y| around(pixel).map(move |x| (y, x))) {
                let start = ((pixel / half / half * size + y) * size + x) * channels;
                for (peak, value) in peaks.iter_mut().zip(&self.values[start..]) {
                    *peak = if value > peak { *value } else { *peak };
                }
            }
        }
        pooled
    }
}
