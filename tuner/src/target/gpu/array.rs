//! Rows of values in a device buffer, and their bytes on the host.

use anyhow::{Result, bail};
use nibblesmith::gpu::{Element, Tensor};
use nibblesmith::{bf16, f16};

use crate::target::candidate::FailureKind;

/// Bytes of this are a NaN of every element type, and not the one that arithmetic gives.
const POISON: u8 = 0xff;
/// Poison after the last value, which shows a write past the end.
const GUARD_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub struct Form {
    pub element: Element,
    pub rows: usize,
    pub width: usize,
    /// Unused values after each row.
    pub gap: usize,
}

pub struct Array<B> {
    pub buffer: B,
    pub form: Form,
}

impl Form {
    pub fn dense(element: Element, rows: usize, width: usize) -> Self {
        Self { element, rows, width, gap: 0 }
    }

    pub fn tensor<B>(self, buffer: B) -> Tensor<B> {
        let tensor = Tensor::new(buffer, self.element, self.len());
        if self.gap == 0 { tensor } else { tensor.strided(self.rows, self.stride()) }
    }

    /// A buffer in which nothing was written.
    pub fn poison(self) -> Vec<u8> {
        vec![POISON; (self.len() * self.element.bytes()).next_multiple_of(4) + GUARD_BYTES]
    }

    /// A buffer with `values`, row after row, and poison around them.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let (mut bytes, size) = (self.poison(), self.element.bytes());
        for (row, values) in bytes.chunks_mut(self.stride() * size).zip(values.chunks(self.width)) {
            for (bytes, &value) in row.chunks_mut(size).zip(values) {
                match self.element {
                    Element::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                    Element::Bf16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                    _ => bytes.copy_from_slice(&value.to_le_bytes()),
                }
            }
        }
        bytes
    }

    pub fn value(self, bytes: &[u8], row: usize, column: usize) -> f32 {
        let at = &bytes[(row * self.stride() + column) * self.element.bytes()..];
        match self.element {
            Element::F16 => f16::from_le_bytes([at[0], at[1]]).into(),
            Element::Bf16 => bf16::from_le_bytes([at[0], at[1]]).into(),
            _ => f32::from_le_bytes([at[0], at[1], at[2], at[3]]),
        }
    }

    /// Fails unless every value of a poisoned output was written, and nothing else.
    pub fn require_written(self, bytes: &[u8]) -> Result<()> {
        let size = self.element.bytes();
        for (row, bytes) in bytes.chunks(self.stride() * size).enumerate() {
            for (column, value) in bytes.chunks(size).enumerate() {
                let is_inside = row < self.rows && column < self.width;
                if is_inside == value.iter().all(|byte| *byte == POISON) {
                    let fault =
                        if is_inside { "was not written" } else { "is outside y, and changed" };
                    bail!(FailureKind::Wrong.because(format!("y[{row}][{column}] {fault}")));
                }
            }
        }
        Ok(())
    }

    fn stride(self) -> usize {
        self.width + self.gap
    }

    fn len(self) -> usize {
        self.rows * self.stride() - self.gap
    }
}

/// The nearest values that `element` holds. None becomes infinite.
pub fn rounded(mut values: Vec<f32>, element: Element) -> Vec<f32> {
    for value in &mut values {
        *value = match element {
            Element::F16 => f16::from_f32(value.clamp(f16::MIN.into(), f16::MAX.into())).into(),
            Element::Bf16 => bf16::from_f32(*value).into(),
            _ => *value,
        };
    }
    values
}

/// Values between -1 and 1 that `element` holds.
pub fn random(count: usize, element: Element, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    rounded((0..count).map(|_| random.f32() - random.f32()).collect(), element)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_write_and_a_stray_one_both_show() {
        let form = Form { element: Element::F16, rows: 2, width: 3, gap: 1 };
        let whole = form.encode(&[1.0, 2.0, 3.0, 4.0, f32::NAN, 6.0]);
        assert!(form.require_written(&whole).is_ok());
        assert_eq!(form.value(&whole, 1, 2), 6.0);
        for (value, byte, fault) in [
            (4, POISON, "y[1][0] was not"),
            (3, 0, "y[0][3] is outside"),
            (9, 0, "y[2][1] is outside"),
        ] {
            let mut bytes = whole.clone();
            bytes[2 * value..][..2].fill(byte);
            assert!(form.require_written(&bytes).unwrap_err().to_string().contains(fault));
        }
    }
}
