//! Every distinct convolution of two networks, for one image of 224 x 224.

use std::fmt;

/// A square kernel on a square image, padded by half the kernel.
#[derive(Clone, Copy, PartialEq)]
pub struct Layer {
    pub size: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub kernel: usize,
    pub stride: usize,
    pub groups: usize,
}

impl Layer {
    fn new(size: usize, [inputs, outputs]: [usize; 2], kernel: usize, stride: usize) -> Self {
        Self { size, inputs, outputs, kernel, stride, groups: 1 }
    }

    /// The weights of one output channel.
    pub fn depth(&self) -> usize {
        self.inputs / self.groups * self.kernel * self.kernel
    }

    pub fn output_len(&self) -> usize {
        self.size.div_ceil(self.stride).pow(2) * self.outputs
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { size, inputs, outputs, kernel, stride, groups } = *self;
        write!(f, "{size}², {inputs}→{outputs}, {kernel}x{kernel}")?;
        write!(f, "{}", if stride > 1 { format!("/{stride}") } else { String::new() })?;
        write!(f, "{}", if groups > 1 { " depthwise" } else { "" })
    }
}

pub fn networks() -> [(&'static str, Vec<Layer>); 2] {
    [("ResNet-50", distinct(resnet_50())), ("MobileNetV2", distinct(mobilenet_v2()))]
}

fn resnet_50() -> Vec<Layer> {
    let (mut layers, mut size, mut inputs) = (vec![Layer::new(224, [3, 64], 7, 2)], 56, 64);
    for (width, stride) in [(64, 1), (128, 2), (256, 2), (512, 2)] {
        layers.push(Layer::new(size, [inputs, 4 * width], 1, stride));
        // A stage's later blocks repeat its second.
        for stride in [stride, 1] {
            layers.push(Layer::new(size, [inputs, width], 1, 1));
            layers.push(Layer::new(size, [width, width], 3, stride));
            (size, inputs) = (size / stride, 4 * width);
            layers.push(Layer::new(size, [width, inputs], 1, 1));
        }
    }
    layers
}

fn mobilenet_v2() -> Vec<Layer> {
    let (mut layers, mut size, mut inputs) = (vec![Layer::new(224, [3, 32], 3, 2)], 112, 32);
    let stages = [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ];
    for (expansion, outputs, blocks, stride) in stages {
        for stride in (0..blocks).map(|block| if block == 0 { stride } else { 1 }) {
            let wide = expansion * inputs;
            layers.extend((expansion > 1).then(|| Layer::new(size, [inputs, wide], 1, 1)));
            layers.push(Layer { groups: wide, ..Layer::new(size, [wide, wide], 3, stride) });
            (size, inputs) = (size / stride, outputs);
            layers.push(Layer::new(size, [wide, outputs], 1, 1));
        }
    }
    layers.push(Layer::new(size, [inputs, 1280], 1, 1));
    layers
}

fn distinct(layers: Vec<Layer>) -> Vec<Layer> {
    let is_first = |(index, layer): &(usize, &Layer)| !layers[..*index].contains(layer);
    layers.iter().enumerate().filter(is_first).map(|(_, layer)| *layer).collect()
}
