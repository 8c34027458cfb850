//! Rows of numbers, in a device's buffer or in the host's memory.

use anyhow::Result;
use nibblesmith::affine::{Affine, Code, Convention};
use nibblesmith::gpu::{Element, Tensor};
use nibblesmith::{bf16, f16};
use nibblesmith_dsl::gpu::bound::Expected;

use super::wrong;

/// Fills what nothing may read or write. Bytes of it are a NaN of every type of float, and not the
/// NaN that arithmetic gives.
pub(super) const POISON: u8 = 0xff;
const GUARD_BYTES: usize = 64;

/// How numbers lie in a buffer, and what they stand for.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    pub element: Element,
    pub rows: usize,
    pub width: usize,
    /// Unused elements between rows.
    pub gap: usize,
    /// `None` unless the tensor is quantized.
    pub codes: Option<Codes>,
    /// What an output's codes stand for before the call, if that differs.
    pub previous: Option<Codes>,
}

/// The affine quantization of a tensor of bytes.
#[derive(Clone, Copy, Debug)]
pub struct Codes {
    pub scale: f32,
    pub zero_point: i32,
    pub range: [i32; 2],
    pub convention: Convention,
}

#[derive(Clone)]
pub struct Array<B> {
    pub buffer: B,
    pub form: Form,
}

pub type Host = Array<Vec<u8>>;

impl Codes {
    /// For `u8` codes that stand for about -4 to 4.
    const USUAL: Self =
        Self { scale: 0.031, zero_point: 121, range: [0, 255], convention: Convention::ONNX };

    pub fn affine<Q: Code>(self) -> Affine<Q> {
        let [low, high] = self.range.map(i64::from);
        let affine = Affine::per_tensor(self.scale, self.zero_point);
        affine.convention(self.convention).range(low..=high)
    }
}

impl Form {
    /// `u8` is quantized.
    pub fn dense(element: Element, rows: usize, width: usize) -> Self {
        let codes = (element == Element::U8).then_some(Codes::USUAL);
        Self { element, rows, width, gap: 0, codes, previous: None }
    }

    pub fn with_gap(self, gap: usize) -> Self {
        Self { gap, ..self }
    }

    /// Panics if its [`Codes`] are not valid for its elements.
    pub fn tensor<B>(self, buffer: B) -> Tensor<B> {
        let tensor = Tensor::new(buffer, self.element, self.len());
        let tensor = if self.gap == 0 { tensor } else { tensor.strided(self.rows, self.stride()) };
        let is_signed = self.element == Element::I8;
        let coded = if is_signed { Self::coded::<i8, B> } else { Self::coded::<u8, B> };
        coded(self, tensor).expect("checks use valid codes")
    }

    fn coded<Q: Code, B>(self, mut tensor: Tensor<B>) -> nibblesmith::Result<Tensor<B>> {
        if let Some(codes) = self.codes {
            tensor = tensor.quantized(&codes.affine::<Q>())?;
        }
        if let Some(codes) = self.previous {
            tensor = tensor.previously(&codes.affine::<Q>())?;
        }
        Ok(tensor)
    }

    fn stride(self) -> usize {
        self.width + self.gap
    }

    fn len(self) -> usize {
        (self.rows * self.stride()).saturating_sub(self.gap)
    }

    /// The row and the column of each number.
    fn places(self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.rows).flat_map(move |row| (0..self.width).map(move |column| [row, column]))
    }

    fn bytes_at(self, [row, column]: [usize; 2]) -> std::ops::Range<usize> {
        let (index, size) = (row * self.stride() + column, self.element.bytes());
        index * size..(index + 1) * size
    }
}

impl Host {
    /// An output in which nothing is written yet.
    pub fn poisoned(form: Form) -> Self {
        Self { buffer: vec![POISON; form.len() * form.element.bytes()], form }
    }

    /// One row of floats, which it rounds.
    pub fn new(values: &[f32], element: Element) -> Self {
        Self::of(Form::dense(element, 1, values.len()), values)
    }

    /// Rows of floats, which it rounds, or of codes, with poison between them.
    pub fn of(form: Form, values: &[f32]) -> Self {
        let mut host = Self::poisoned(form);
        for (place, &value) in form.places().zip(values) {
            let bytes = &mut host.buffer[form.bytes_at(place)];
            match form.element {
                Element::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                Element::Bf16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                Element::U8 => bytes[0] = value as u8,
                _ => bytes.copy_from_slice(&value.to_le_bytes()),
            }
        }
        host
    }

    /// One row of any type.
    pub fn from_bytes(buffer: Vec<u8>, element: Element, codes: Option<Codes>) -> Self {
        let form = Form { codes, ..Form::dense(element, 1, buffer.len() / element.bytes()) };
        Self { buffer, form }
    }

    /// Floats between -1 and 1, or any `u8`.
    pub fn random(form: Form, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let next =
            |_| if form.element == Element::U8 { rng.u8(..).into() } else { rng.f32() - rng.f32() };
        Self::of(form, &Vec::from_iter(form.places().map(next)))
    }

    /// The same array with poison after its end too, which shows a write there, or spoils a result that reads it.
    pub fn guarded(mut self) -> Self {
        self.buffer.resize(self.buffer.len().next_multiple_of(4) + GUARD_BYTES, POISON);
        self
    }

    /// A float of 16 or 32 bits, or a code as it is stored.
    pub fn value(&self, place: [usize; 2]) -> f32 {
        let at = &self.buffer[self.form.bytes_at(place)];
        match self.form.element {
            Element::U8 => at[0].into(),
            Element::I8 => at[0].cast_signed().into(),
            Element::F16 => f16::from_le_bytes([at[0], at[1]]).into(),
            Element::Bf16 => bf16::from_le_bytes([at[0], at[1]]).into(),
            _ => f32::from_le_bytes([at[0], at[1], at[2], at[3]]),
        }
    }

    /// Each [`value`](Self::value), row after row.
    pub fn values(&self) -> Vec<f32> {
        self.form.places().map(|place| self.value(place)).collect()
    }

    /// What the [`value`](Self::value) stands for.
    pub fn real(&self, place: [usize; 2]) -> f32 {
        let decoded = |codes: Codes| (self.value(place) - codes.zero_point as f32) * codes.scale;
        self.form.codes.map_or_else(|| self.value(place), decoded)
    }

    /// Each [`real`](Self::real), row after row.
    pub fn reals(&self) -> Vec<f32> {
        self.form.places().map(|place| self.real(place)).collect()
    }

    /// Whether the number in `place` is what `expected` may be rounded or quantized to.
    pub(super) fn admits(&self, place: [usize; 2], expected: Expected) -> bool {
        match (self.value(place), self.form.codes) {
            (code, Some(Codes { scale, zero_point, range, .. })) => {
                expected.admits_code(code as i32, scale, zero_point, range)
            }
            (value, None) => expected.admits(value, self.form.element),
        }
    }

    /// Fails if an output of floats still has poison in any row.
    pub(super) fn require_written(&self) -> Result<()> {
        let is_poison = |at: &_| self.buffer[self.form.bytes_at(*at)].iter().all(|b| *b == POISON);
        let Some([row, column]) =
            self.form.places().filter(|_| self.form.codes.is_none()).find(is_poison)
        else {
            return Ok(());
        };
        Err(wrong(format!("y[{row}][{column}] was not written")))
    }

    /// Fails unless the gaps and the guard are still poison, and then cuts the guard off.
    pub(super) fn unguarded(mut self) -> Result<Self> {
        let (form, size) = (self.form, self.form.element.bytes());
        let (stride, end) = (form.stride(), form.len() * size);
        let gaps =
            (1..form.rows).flat_map(|row| (row * stride - form.gap) * size..row * stride * size);
        if let Some(at) = gaps.chain(end..self.buffer.len()).find(|at| self.buffer[*at] != POISON) {
            let (row, column) = (at / size / stride.max(1), at / size % stride.max(1));
            return Err(wrong(format!("y[{row}][{column}] is outside y, and changed")));
        }
        self.buffer.truncate(end);
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_write_and_a_stray_one_both_show() {
        let form = Form::dense(Element::F16, 2, 3).with_gap(1);
        let whole = Host::of(form, &[1.0, 2.0, 3.0, 4.0, f32::NAN, 6.0]).guarded();
        let check = |host: Host| host.unguarded()?.require_written();
        check(whole.clone()).unwrap();
        assert_eq!(whole.value([1, 2]), 6.0);
        for (value, byte, fault) in [
            (4, POISON, "y[1][0] was not"),
            (3, 0, "y[0][3] is outside"),
            (9, 0, "y[2][1] is outside"),
        ] {
            let mut spoilt = whole.clone();
            spoilt.buffer[2 * value..][..2].fill(byte);
            assert!(check(spoilt).unwrap_err().to_string().contains(fault));
        }
    }
}
