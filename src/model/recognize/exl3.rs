//! The layers of ExLlamaV3: a trellis, with a vector and a Hadamard rotation on either side.

use std::sync::Arc;

use super::module::Module;
use super::{leave_out, settings};
use crate::model::matrix::{Field, Matrix};
use crate::scheme::tensor::internal::Value;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{ErrorKind, Result};

/// Its method, and the settings that only repeat what the tensors show or say how they were made.
const SETTINGS: [&str; 10] = [
    "exl3",
    "codebook",
    "head_bits",
    "mtp_bits",
    "vision_bits",
    "layer_bits",
    "calibration",
    "out_scales",
    "tensor_storage",
    "original_quantization_config",
];

/// The tensor that marks each later codebook, its scheme, and the multiplier that it holds.
const MARKERS: [(&str, &str, u32); 2] =
    [(".mcg", "Exl3Mcg", 0xcbac_1fed), (".mul1", "Exl3Mul1", 0x83dc_d12d)];

const TILE: usize = 16;
const HADAMARD: usize = 128;

pub(super) fn read(module: &Module) -> Result<Matrix> {
    settings::check(module.model, &SETTINGS)?;
    let trellis = module.input(".trellis")?;
    let ([across, down, length], "i16" | "u16") =
        (&trellis.shape[..], trellis.tensor.dtype.as_str())
    else {
        leave_out!("it is named like the trellis of EXL3, but is no tensor of 16-bit integers");
    };
    if length % TILE == TILE / 2 {
        leave_out!(
            "this version does not have EXL3's half widths, such as these {}.5 bits",
            length / TILE
        );
    }
    let shape = [down, across].map(|tiles| tiles.saturating_mul(TILE));
    let reading = module.reading(
        scheme(module)?,
        shape,
        &[("width", length / TILE)],
        &[("trellis", Some(&trellis))],
    );
    let mut matrix = module.choose(vec![reading.with("scale", Field::Value(Value::Float(1.0)))])?;

    // Early versions kept only signs.
    let (fixed, mut vectors) = (&mut matrix.transform.fixed, [Some(".suh"), Some(".svh")]);
    let sides = [(&mut fixed.input, ".su", shape[1]), (&mut fixed.output, ".sv", shape[0])];
    for ((side, packed, length), vector) in sides.into_iter().zip(&mut vectors) {
        if module.has(packed) && vector.is_some_and(|floats| !module.has(floats)) {
            (side.vector, *vector) = (Some(signs(module, packed, length)?), None);
        }
    }
    module.transformed(matrix, [HADAMARD; 2], vectors)
}

fn scheme(module: &Module) -> Result<&'static str> {
    let mut present = MARKERS.into_iter().filter(|marker| module.has(marker.0));
    let Some((marker, scheme, multiplier)) = present.next() else { return Ok("Exl3") };
    ensure!(present.next().is_none(), InvalidFile, "its layer names two of EXL3's codebooks");
    let is_word = module.peek(marker).is_some_and(|tensor| tensor.shape.iter().all(|&it| it == 1));
    let value = is_word.then(|| module.read(marker)).transpose()?.and_then(|it| it.try_into().ok());
    // Some writers store only a flag.
    match value.map(u32::from_le_bytes) {
        Some(value) if value == multiplier || value == 1 => Ok(scheme),
        Some(value) => leave_out!(
            "this version does not have EXL3's `{}` with the multiplier {value:#x}",
            &marker[1..]
        ),
        None => {
            Err(ErrorKind::InvalidFile
                .error(format!("`{}` is not one 32-bit integer", &marker[1..])))
        }
    }
}

/// A set bit is -1, and the lowest comes first.
fn signs(module: &Module, suffix: &str, length: usize) -> Result<Arc<[f32]>> {
    let input = module.input(suffix)?;
    ensure!(
        module.experts().is_none()
            && !input.ty.is_float()
            && input.elements() * input.ty.width() as usize == length,
        InvalidFile,
        "`{}` is {:?} of {}, not {length} packed signs",
        &suffix[1..],
        input.tensor.shape,
        input.tensor.dtype.escape_debug()
    );
    let bytes = module.read(suffix)?;
    let sign = |at: usize| if bytes[at / 8] >> (at % 8) & 1 == 1 { -1.0 } else { 1.0 };
    Ok(memory::collect((0..length).map(sign), "the signs")?.into())
}
