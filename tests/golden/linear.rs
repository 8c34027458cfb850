//! Static int8 linear layers, against oneDNN.

use nibblesmith::affine::{Affine, Code};
use nibblesmith::formats::Int8;
use nibblesmith::{Context, Element, Epilogue, Kernel, RowsMut};

use crate::affine_cases::Scalar;
use crate::case::Case;
use crate::onednn::Layer;

#[derive(Kernel)]
#[kernel(weights = Int8, activations = quantized)]
pub struct Linear;

impl Layer for Linear {
    fn run<X: Code, Y: Element>(
        &self,
        case: &Case,
        (affine, x): (&Affine<X>, &[X]),
        epilogue: &dyn Epilogue,
        y: RowsMut<Y>,
    ) {
        let (weight, scales) = (case.tensor("weight"), case.tensor("weight_scale"));
        let (codes, scales) = (&i8::all(&weight.bytes), &f32::all(&scales.bytes));
        let [n, k] = weight.shape[..].try_into().unwrap();
        let w = Self::pack(Int8 { codes, scales }, [n, k]).unwrap();
        Context::new().matmul_with(&w, affine.view(x, [x.len() / k, k]), epilogue, y).unwrap();
    }
}
