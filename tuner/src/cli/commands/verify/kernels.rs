//! The kernels that a bare `verify` chooses from, on any back end.

use std::path::PathBuf;

use anyhow::{Error, Result};
use nibblesmith_dsl::front::tensor::{is_tensor_scheme, parse_tensors};
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::signature::Op;
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::ir::tensor::{BLOCK, Case};

use super::features::{self, Feature, Features};
use crate::problem::kernel::Kernel;
use crate::problem::selection::{Activations, Packing, Selection};
use crate::scheme::{self, Settings, Tensors, builtin, source};

/// Numerics that a user's scheme can have and no built-in format has, with their modes.
pub const UNUSUAL: [(&str, &str, &[&str]); 7] = [
    ("odd block", "block=24 bits=5 map=linear:-16 scale=f16/24 offset=f16/12", &["i8/24", "f32"]),
    ("short runs", "block=4 bits=8 map=linear:-128 zero=-16..14/4 scale=f32/4", &["i8/4", "f32"]),
    (
        "zero points",
        "block=128 bits=4 map=linear:0 zero=0..15/128 scale=bf16/128",
        &["i8/32", "i16/32", "f32"],
    ),
    (
        "long block",
        "block=512 bits=7 map=linear:0 zero=-128..127/64 scale=f32/512*0..255/256 offset=bf16/512*-128..127/256",
        &["i8/512"],
    ),
    (
        "3-bit table",
        "block=32 bits=3 map=integers:-31,-18,-10,-3,3,10,18,31 scale=f16/32",
        &["i8/96", "i16/96"],
    ),
    (
        "float table",
        "block=8 bits=2 map=floats:-1,-0,0.3,1 zero=0..3/4 scale=bf16/8 offset=f32/4",
        &["f32"],
    ),
    ("row tables", "block=32 bits=4 map=rows scale=given/32 offset=given/32 repeats", &["f32"]),
];

/// The schemes that convolve. The first is compiled into this program, so it needs no `rustc`.
const CONVOLVING: [&str; 2] = ["q4_0", "int8"];

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    /// A built-in block format.
    Format,
    /// A built-in block format with its codebooks packed wide.
    Wide,
    Tensors,
    Unusual,
}

pub struct Subject {
    pub kernel: Kernel,
    pub family: Family,
    pub features: Features,
    /// Whether it is the matmul that most users of a built-in scheme have.
    pub is_usual: bool,
}

/// Every built-in scheme with every setting, packing and mode, and then the unusual numerics.
pub fn all() -> Result<Vec<Subject>> {
    let mut all = Vec::new();
    for format in builtin::FORMATS.iter() {
        let numerics = format.numerics();
        all.extend(in_each_mode(format.name, Family::Format, &numerics, true));
        if numerics.has_wide_form() {
            let name = format!("{}-wide", format.name);
            let wide = in_each_mode(&name, Family::Wide, &numerics.wide(), false);
            all.extend(wide.into_iter().map(|subject| subject.with("wide codebooks")));
        }
    }
    for found in source::built_in().iter().filter(|found| is_tensor_scheme(&found.input)) {
        let tensors = Tensors::new(parse_tensors(&found.input)?.into(), &Settings::new())?;
        let cases = tensors.declaration.cases.iter().enumerate();
        let oddness = |case: &Case| (case.block != BLOCK, case.numerics.code_bits != 4);
        let usual = cases.clone().min_by_key(|(_, case)| oddness(case)).map(|(index, _)| index);
        for (index, case) in cases {
            let settings = tensors.settings_of(case, &Settings::new());
            let name = scheme::label(&found.name.to_lowercase(), &settings);
            let modes = in_each_mode(&name, Family::Tensors, &case.numerics, usual == Some(index));
            all.extend(modes.into_iter().map(|subject| match tensors.has_row_scales() {
                true => subject.with("row scales"),
                false => subject,
            }));
        }
    }
    for (name, numerics, modes) in UNUSUAL {
        for mode in modes {
            let signature = format!("{numerics} activations={mode}").parse().map_err(Error::msg)?;
            all.push(Subject::new(name, Family::Unusual, signature));
        }
    }
    let convolves = |Subject { kernel, .. }: &&Subject| {
        CONVOLVING.contains(&&*kernel.scheme) && kernel.signature.mode().convolves()
    };
    all.extend(Vec::from_iter(all.iter().filter(convolves).map(Subject::as_convolution)));
    Ok(all)
}

/// The fastest mode comes first.
fn in_each_mode(name: &str, family: Family, numerics: &Numerics, is_usual: bool) -> Vec<Subject> {
    let allowed = Activations::ALL.into_iter().filter_map(|mode| mode.signature(numerics).ok());
    let subject = |(index, signature)| Subject {
        is_usual: is_usual && index == 0,
        ..Subject::new(name, family, signature)
    };
    allowed.enumerate().map(subject).collect()
}

impl Subject {
    fn new(name: &str, family: Family, signature: Signature) -> Self {
        let features = features::of(&signature);
        // Verifying reads no lock file.
        let kernel = Kernel::new(name, signature, PathBuf::new());
        Self { kernel, family, features, is_usual: false }
    }

    /// Adds a feature that the signature does not show.
    fn with(mut self, name: &str) -> Self {
        self.features.insert(Feature::in_mode(name, &self.kernel.signature));
        self
    }

    fn as_convolution(&self) -> Self {
        let kernel = Kernel { op: Op::Conv, ..self.kernel.clone() };
        Self { kernel, features: Features::new(), is_usual: false, ..*self }.with("convolutions")
    }

    /// Whether `--activations` and `--packing` leave this kernel in.
    pub fn is_asked(&self, selection: &Selection) -> bool {
        let has_packing = match selection.packing {
            Some(Packing::Wide) => !self.kernel.signature.numerics().has_wide_form(),
            Some(Packing::Compact) => self.family != Family::Wide,
            None => true,
        };
        has_packing && selection.activations.is_none_or(|mode| mode == self.kernel.activations())
    }
}

/// The subjects that `is_required` picks, and enough others to have every feature that any has.
pub fn covering<'a>(
    subjects: &[&'a Subject],
    is_required: impl Fn(&Subject) -> bool,
) -> Vec<&'a Subject> {
    let required = (0..subjects.len()).filter(|&index| is_required(subjects[index])).collect();
    let candidates = Vec::from_iter(subjects.iter().map(|subject| &subject.features));
    features::cover(&candidates, required).into_iter().map(|index| subjects[index]).collect()
}

/// The matmuls of a GPU. Its convolutions are checked as seeded layers.
pub fn for_gpu<'a>(subjects: impl Iterator<Item = &'a Subject>) -> Vec<&'a Subject> {
    let matmuls = Vec::from_iter(subjects.filter(|subject| subject.kernel.op == Op::Matmul));
    covering(&matmuls, |Subject { kernel, family, .. }| {
        matches!(family, Family::Format | Family::Unusual)
            && matches!(kernel.activations(), Activations::I8 | Activations::F32)
    })
}
