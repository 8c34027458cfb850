//! Schemes at run time: built in, or declared in a source file.

mod reader;
pub mod source;
mod weights;

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use nibblesmith::internal::{Quantizer, Words};
use nibblesmith_dsl::matrix::Matrix;
use nibblesmith_dsl::numerics::Numerics;
use nibblesmith_dsl::scheme as front_end;
use serde::{Deserialize, Serialize};

use self::source::{Declaration, located};
pub use self::weights::Weights;
use crate::builtin::{self, Format};

/// Enough for any process to find a scheme again.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub name: String,
    /// `None` for a built-in one.
    pub file: Option<OsString>,
}

pub struct Scheme {
    pub origin: Origin,
    pub numerics: Numerics,
    kind: Kind,
}

enum Kind {
    Compiled(&'static Format),
    Interpreted(Box<front_end::Scheme>),
}

/// Whether `--scheme` gives a file rather than a name.
pub fn is_file(name: &str) -> bool {
    name.ends_with(".rs")
}

pub fn built_in_names() -> Vec<&'static str> {
    builtin::FORMATS.iter().map(|format| format.name).collect()
}

impl Origin {
    pub fn open(&self) -> Result<Scheme> {
        match &self.file {
            None => Scheme::built_in(&self.name).context("no such scheme is built in"),
            Some(file) => Scheme::declared(&self.declaration()?, file.as_ref()),
        }
    }

    pub fn declaration(&self) -> Result<Declaration> {
        let all = match &self.file {
            None => source::built_in(),
            Some(file) => source::in_file(file.as_ref())?,
        };
        source::named(all, &self.name)
    }
}

impl Scheme {
    pub fn built_in(name: &str) -> Option<Self> {
        let format = builtin::format(name)?;
        let origin = Origin { name: format.name.into(), file: None };
        Some(Self { origin, numerics: format.numerics(), kind: Kind::Compiled(format) })
    }

    pub fn in_file(path: &Path) -> Result<Vec<Self>> {
        let read = || -> Result<Vec<Self>> {
            source::in_file(path)?.iter().map(|found| Self::declared(found, path)).collect()
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Those of this name that the sources in `folder` declare.
    pub fn in_folder(folder: &Path, name: &str) -> Vec<Result<Self>> {
        let open = |file: std::path::PathBuf| {
            let origin = Origin { name: name.into(), file: Some(file.clone().into()) };
            origin.open().with_context(|| format!("cannot use {}", file.display()))
        };
        source::files_declaring(folder, name).into_iter().map(open).collect()
    }

    fn declared(declaration: &Declaration, file: &Path) -> Result<Self> {
        let scheme = front_end::Scheme::parse(&declaration.input).map_err(located)?;
        let origin = Origin { name: declaration.name.clone(), file: Some(file.into()) };
        let numerics = scheme.numerics().clone();
        Ok(Self { origin, numerics, kind: Kind::Interpreted(scheme.into()) })
    }

    pub fn name(&self) -> &str {
        &self.origin.name
    }

    pub fn block_bytes(&self) -> usize {
        match &self.kind {
            Kind::Compiled(format) => format.block_bytes,
            Kind::Interpreted(scheme) => scheme.block_bytes(),
        }
    }

    /// `bytes` are the whole matrix.
    pub fn read(&self, bytes: &[u8], shape: [usize; 2]) -> Result<Weights> {
        let (blocks, size) = (shape[1] / self.numerics.block, self.block_bytes());
        let with = |read: &(dyn Fn(&[u8], usize, &mut [Words]) + Sync)| {
            Weights::new(&self.numerics, Matrix::new(shape), &|row, block, lane, words| {
                read(&bytes[(row * blocks + block) * size..][..size], lane, words);
            })
        };
        Ok(match &self.kind {
            Kind::Compiled(format) => with(&format.read),
            Kind::Interpreted(scheme) => {
                let steps = scheme.reader();
                with(&|block, lane, words| reader::read(steps, block, lane, words))
            }
        })
    }

    pub fn quantize(&self, values: &[f32], shape: [usize; 2]) -> Result<Weights> {
        let bytes = match &self.kind {
            Kind::Compiled(format) => (format.quantize)(values, shape)?,
            // Derived fields stay blank, since no reader looks at them.
            Kind::Interpreted(scheme) => {
                Quantizer::new(self.name(), &scheme.encoding().to_bytes(), None)?
                    .quantize(values, shape, None)?
            }
        };
        self.read(&bytes, shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_built_in_declaration_read_as_source_gives_the_same_weights() {
        let mut random = fastrand::Rng::with_seed(0);
        let values = Vec::from_iter((0..512).map(|_| random.f32() - 0.5));
        for format in builtin::FORMATS.iter() {
            let compiled = Scheme::built_in(format.name).unwrap();
            let declaration = compiled.origin.declaration().unwrap();
            let interpreted = Scheme::declared(&declaration, "any.rs".as_ref()).unwrap();
            let [a, b] = [compiled, interpreted]
                .map(|scheme| scheme.quantize(&values, [2, 256]).unwrap().values());
            assert!(a == b && a.iter().any(|value| *value != 0.0), "{}", format.name);
        }
    }
}
