//! The matmuls that a GGUF model performs, and what they add up to.

mod roles;
mod summary;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nibblesmith::gguf::Gguf;

use self::roles::Role;
use crate::builtin::{self, Format};
use crate::case::Case;
use crate::cli::distinct;
use crate::console;
use crate::hardware::Set;
use crate::kernel::{Catalog, Kernel};
use crate::shape::{MAX_SIZE, Shape};
use crate::worker::ModelTensor;

/// The ways a model is run, each with the tokens that it takes at once.
const STAGES: [(&str, usize); 2] = [("generation", 1), ("prompt", 512)];

pub struct Model {
    path: PathBuf,
    matrices: Vec<Matrix>,
    /// The names of the matmul tensors in each format that is not built in.
    lacking: BTreeMap<String, Vec<String>>,
}

/// A matmul tensor in a built-in format.
struct Matrix {
    format: &'static Format,
    tensor: ModelTensor,
    role: Role,
    n: usize,
    k: usize,
}

impl Model {
    pub fn read(path: &Path) -> Result<Self> {
        let file = Gguf::open(path)?;
        let mut model = Self { path: path.into(), matrices: Vec::new(), lacking: BTreeMap::new() };
        let parts = file.value("split.count").and_then(|count| count.as_u64()).unwrap_or(1);
        if parts > 1 {
            console::note(format_args!("note: only this one of {parts} parts is counted"));
        }
        for tensor in file.tensors() {
            let (Some(role), &[.., n, k]) = (Role::of(tensor, &file), tensor.shape()) else {
                continue;
            };
            let Some(format) = tensor.type_name().and_then(builtin::format) else {
                let unknown = || format!("type {}", tensor.type_id());
                let format = tensor.type_name().map_or_else(unknown, Into::into);
                model.lacking.entry(format).or_default().push(tensor.name().into());
                continue;
            };
            let name = tensor.name();
            ensure!(
                n.max(k) <= MAX_SIZE,
                "the tensor {name:?} is {n}x{k}, beyond {MAX_SIZE} a side"
            );
            let tensor = ModelTensor {
                file: path.into(),
                name: name.into(),
                format: format.name.into(),
                offset: tensor.byte_range().start,
            };
            model.matrices.push(Matrix { format, tensor, role, n, k });
        }
        ensure!(
            !model.matrices.is_empty(),
            "{} has no matmul tensor in a format of this version ({}){}",
            path.display(),
            Vec::from_iter(builtin::FORMATS.iter().map(|format| format.name)).join(", "),
            String::from_iter(model.lacking_lines().map(|line| format!("\n{line}")))
        );
        Ok(model)
    }

    /// A kernel for each format.
    pub fn kernels(&self, catalog: &Catalog) -> Result<Vec<Kernel>> {
        self.formats().map(|format| catalog.for_format(format)).collect()
    }

    /// A case for each distinct matmul, on the first tensor that has it. `kernels` are those of
    /// [`Self::kernels`].
    pub fn cases<'a>(
        &self,
        kernels: &'a [Kernel],
        sets: &[Set<'a>],
        threads: &[usize],
    ) -> Vec<Case<'a>> {
        let mut cases = Vec::new();
        for (format, kernel) in self.formats().zip(kernels) {
            let mut shapes: BTreeMap<[usize; 3], (Shape, &ModelTensor)> = BTreeMap::new();
            for matrix in self.matrices.iter().filter(|matrix| matrix.format.name == format.name) {
                for (_, tokens) in STAGES {
                    let (shape, _) = matrix.work(tokens);
                    shapes.entry([shape.n, shape.k, shape.m]).or_insert((shape, &matrix.tensor));
                }
            }
            for &set in sets {
                for &(shape, tensor) in shapes.values() {
                    let tensor = || Some(tensor.clone());
                    let case = |&threads| Case { kernel, set, threads, shape, tensor: tensor() };
                    cases.extend(threads.iter().map(case));
                }
            }
        }
        cases
    }

    /// Each case's part of the time that the model spends in matmuls. Its stages count equally.
    pub fn shares(&self, cases: &[Case]) -> Vec<f64> {
        let mut shares = vec![0.0; cases.len()];
        for (_, tokens) in STAGES {
            let time = |case: &Case| {
                let format = case.tensor.as_ref().map(|tensor| &*tensor.format);
                let alike = self.matrices.iter().filter(|it| Some(it.format.name) == format);
                let work =
                    alike.map(|it| it.work(tokens)).filter(|(shape, _)| *shape == case.shape);
                work.map(|(_, calls)| calls as f64 * case.cost()).sum::<f64>()
            };
            let total = cases.iter().map(time).sum::<f64>() * STAGES.len() as f64;
            shares.iter_mut().zip(cases).for_each(|(share, case)| *share += time(case) / total);
        }
        shares
    }

    fn formats(&self) -> impl Iterator<Item = &'static Format> {
        let names = distinct(self.matrices.iter().map(|matrix| matrix.format.name));
        names.into_iter().filter_map(builtin::format)
    }
}

impl Matrix {
    /// The shape of its matmuls for a batch of tokens, and how many there are.
    fn work(&self, tokens: usize) -> (Shape, usize) {
        let (m, calls) = self.role.rows_and_calls(tokens);
        (Shape { m, n: self.n, k: self.k }, calls)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use nibblesmith_dsl::signature::Mode;
    use nibblesmith_dsl::variant::Isa;

    use super::*;
    use crate::budget::Budget;

    #[test]
    fn the_budget_follows_how_often_a_matmul_runs() {
        let format = builtin::format("q4_0").unwrap();
        let matrix = |(n, k)| {
            let (file, name) = (Default::default(), String::new());
            let tensor = ModelTensor { file, name, format: format.name.into(), offset: 0 };
            Matrix { format, tensor, role: Role::Layer { matrices: 1, used: 1 }, n, k }
        };
        // Both shapes are the same work, but nine layers have the second.
        let matrices = [(32, 64)].into_iter().chain([(64, 32); 9]).map(matrix).collect();
        let model = Model { path: PathBuf::new(), matrices, lacking: BTreeMap::new() };
        let kernels = [Kernel::of_format("q4_0", Mode::F32)];
        let cases = model.cases(&kernels, &[Set::Cpu(Isa::Portable)], &[1]);
        let budget = Budget::new(Duration::from_secs(100), &cases, Some(&model));
        let mut spent = Duration::ZERO;
        let seconds = [0, 1, 2, 3].map(|index| {
            let allowance = budget.allowance(index, spent);
            spent += allowance;
            allowance.as_secs_f64().round()
        });
        assert_eq!(seconds, [5.0, 13.0, 37.0, 45.0]);
    }
}
