//! Every built-in scheme, with random weights.

use fastrand::Rng;
use nibblesmith::formats::{self, *};
use nibblesmith::internal::tensor::{self, Declaration, Held, Type, Value};
use nibblesmith::internal::{BlockFormat, Records};
use nibblesmith::{Floats, Result, Scheme, TensorScheme, bf16, f16};
use nibblesmith_dsl::ir::numerics::FloatFormat;

/// A matrix as a file has it.
pub struct Case<'a> {
    pub name: &'a str,
    /// The size of all its tensors.
    pub bytes: usize,
    /// Checks the tensors, which is the first step of packing.
    pub open: &'a dyn Fn() -> Result<Records<'a>>,
}

/// Hands each case whose name contains `filter` to `visit`.
pub struct Cases<'a> {
    pub shape: [usize; 2],
    pub filter: &'a str,
    pub visit: &'a mut dyn FnMut(Case) -> Result<()>,
}

impl Cases<'_> {
    pub fn block_schemes(&mut self) -> Result<()> {
        let cases = self;
        macro_rules! each {
            ([$($scheme:ident),* $(,)?]) => { $(cases.blocks::<formats::$scheme>()?;)* };
        }
        nibblesmith::internal::ggml_schemes! { [each] }
        Ok(())
    }

    pub fn tensor_schemes(&mut self) -> Result<()> {
        let in_order = Vec::from_iter((0..self.shape[1] as i32).map(|column| column / 128));
        let mut shuffled = in_order.clone();
        Rng::with_seed(0).shuffle(&mut shuffled);

        self.tensors("", Int8::default())?;
        self.tensors("group 32", Int8Grouped { group: 32, ..Default::default() })?;
        self.tensors("", BitNet { weight: &[], scale: 0.01 })?;
        for (width, group) in [(1, 128), (2, 64), (4, 32), (8, 128)] {
            let settings = format!("{width}-bit, group {group}");
            self.tensors(&settings, Grouped { width, group, ..Default::default() })?;
        }
        for (order, g_idx) in [("", &in_order), (", act-order", &shuffled)] {
            for width in [2, 3, 4, 8] {
                let (qweight, qzeros, scales) = Default::default();
                let gptq = Gptq { width, zero_bias: 0, qweight, qzeros, scales, g_idx };
                self.tensors(&format!("{width}-bit, group 128{order}"), gptq)?;
            }
        }
        for group in [32, 128] {
            self.tensors(&format!("group {group}"), Awq { group, ..Default::default() })?;
        }
        for (width, group) in [(2, 32), (4, 16), (4, 32), (8, 32)] {
            let onnx = MatMulNBits { width, group, zero_points: Some(&[]), ..Default::default() };
            self.tensors(&format!("{width}-bit, group {group}"), onnx)?;
        }
        let float_zeros = MatMulNBitsFloatZeros { width: 4, group: 32, ..Default::default() };
        self.tensors("4-bit, group 32", float_zeros)?;
        for (width, group) in
            [(1, 128), (2, 32), (2, 64), (3, 64), (4, 64), (5, 64), (6, 64), (8, 64)]
        {
            let (scales, biases) = (Floats::Bf16(&[]), Floats::Bf16(&[]));
            let mlx = Mlx { width, group, weight: &[], scales, biases };
            self.tensors(&format!("{width}-bit, group {group}"), mlx)?;
        }
        let packed = PackQuantized { width: 4, group: 128, ..Default::default() };
        self.tensors("4-bit, group 128", packed)?;
        self.tensors("8-bit, group 128", PackQuantized { width: 8, ..packed })?;
        let (weight_zero_point, weight_g_idx) = (Some(&[][..]), Some(&shuffled[..]));
        let act_order = PackQuantized { weight_zero_point, weight_g_idx, ..packed };
        self.tensors("4-bit, group 128, zeros, act-order", act_order)?;
        let padded = PackQuantizedPadded { width: 3, group: 128, ..Default::default() };
        self.tensors("3-bit, group 128", padded)?;
        self.tensors("group 64", Bnb4 { group: 64, ..Default::default() })?;
        let nested = Bnb4Nested { group: 64, nested_group: 256, ..Default::default() };
        self.tensors("group 64", Bnb4Nested { nested_offset: 0.01, ..nested })?;
        let (scale, qdata) = (Floats::F32(&[]), &[]);
        self.tensors("128 x 128", Fp8Block { rows: 128, group: 128, qdata, scale })?;
        self.tensors("", MxE2m1::default())?;
        self.tensors("", MxE2m3::default())?;
        self.tensors("", MxE3m2::default())?;
        self.tensors("", MxE4m3::default())?;
        self.tensors("", MxE5m2::default())?;
        self.tensors("", Nvfp4Scaled { per_tensor_scale: 0.01, ..Default::default() })?;
        self.tensors("", Nvfp4Divided { global_scale: 100.0, ..Default::default() })
    }

    pub fn blocks<S: Scheme>(&mut self) -> Result<()> {
        if !S::NAME.contains(self.filter) {
            return Ok(());
        }
        let (format, shape) = (BlockFormat::of::<S>(), self.shape);
        let mut bytes = vec![0; format.bytes(shape)?];
        Rng::with_seed(0).fill(&mut bytes);
        let open = || format.records(&bytes, shape);
        (self.visit)(Case { name: S::NAME, bytes: bytes.len(), open: &open })
    }

    /// Fills the empty tensors of `scheme`.
    pub fn tensors<'s, S: TensorScheme<'s>>(&mut self, settings: &str, scheme: S) -> Result<()> {
        self.declared(settings, S::declaration(), &scheme.values())
    }

    fn declared(&mut self, settings: &str, scheme: &Declaration, given: &[Value]) -> Result<()> {
        let name = format!("{} {settings}", scheme.name);
        if !name.contains(self.filter) {
            return Ok(());
        }
        let (shape, mut rng) = (self.shape, Rng::with_seed(0));
        let blank = Held::blank(scheme, given, shape)?;
        let fill = |(given, blank): (&Value, &Held)| match (*given, blank.value()) {
            (Value::Tensor(_, []), Value::Tensor(ty, zeros)) => random(ty, zeros.len(), &mut rng),
            (Value::Tensor(_, bytes), _) => bytes.to_vec(),
            _ => Vec::new(),
        };
        let tensors = Vec::from_iter(given.iter().zip(&blank).map(fill));
        let values =
            Vec::from_iter(given.iter().zip(&tensors).map(|(given, bytes)| match *given {
                Value::Tensor(ty, _) => Value::Tensor(ty, bytes),
                setting => setting,
            }));
        let open = || tensor::open(scheme, &values, shape);
        let bytes = tensors.iter().map(Vec::len).sum();
        (self.visit)(Case { name: name.trim_end(), bytes, open: &open })
    }
}

/// Any integers, or floats of the size of scales.
fn random(ty: Type, length: usize, rng: &mut Rng) -> Vec<u8> {
    fn floats<const BYTES: usize>(bytes: &mut [u8], rng: &mut Rng, to: fn(f32) -> [u8; BYTES]) {
        bytes.as_chunks_mut().0.fill_with(|| to(0.001 + 0.02 * rng.f32()));
    }
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    match ty {
        Type::Float(FloatFormat::F16) => {
            floats(&mut bytes, rng, |value| f16::from_f32(value).to_le_bytes());
        }
        Type::Float(FloatFormat::Bf16) => {
            floats(&mut bytes, rng, |value| bf16::from_f32(value).to_le_bytes());
        }
        Type::Float(_) => floats(&mut bytes, rng, f32::to_le_bytes),
        // No NaN has these bits.
        Type::Mini { .. } => bytes.iter_mut().for_each(|byte| *byte = *byte & 0x07 | 0x70),
        _ => {}
    }
    bytes
}
