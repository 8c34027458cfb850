//! The matmuls that a model performs, and what they add up to.

mod summary;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::ptr;

use anyhow::{Result, ensure};
use nibblesmith_dsl::ir::signature::Op;

use crate::base::console;
use crate::base::usage::WrongUsage;
use crate::carried;
use crate::problem::kernel::Kernel;
use crate::problem::shape::Shape;
use crate::problem::size::Size;
use crate::scheme::Origin;
use crate::source::catalog::{Catalog, Modes};
use crate::source::checkpoint::roles::Role;
use crate::source::checkpoint::{Checkpoint, Layer, LeftOut, ModelTensor};
use crate::target::backend::Backend;
use crate::target::case::Case;

/// The ways a model is run, each with the tokens that it takes at once.
const STAGES: [(&str, usize); 2] = [("generation", 1), ("prompt", 512)];

pub struct Model {
    path: PathBuf,
    pub kernels: Vec<Kernel>,
    /// One for each kernel that `--scheme` names, or else just one.
    versions: Vec<Version>,
    /// The names of the tensors that are left out, by their format and the reason.
    lacking: BTreeMap<(String, String), Vec<String>>,
    /// Whether it has experts, but does not say how many a token meets.
    lacks_routing: bool,
}

struct Version {
    /// The kernel that its floats are quantized for.
    scheme: Option<String>,
    matmuls: Vec<Matmul>,
}

struct Matmul {
    kernel: usize,
    tensor: ModelTensor,
    role: Role,
}

impl Model {
    /// Without `can_compile`, only kernels that this program carries are taken.
    pub fn new(checkpoint: &Checkpoint, catalog: &Catalog, can_compile: bool) -> Result<Self> {
        let mut lacking = BTreeMap::<_, Vec<_>>::new();
        for LeftOut { name, format, reason } in &checkpoint.left_out {
            lacking.entry((format.clone(), reason.clone())).or_default().push(name.clone());
        }
        let (path, lacks_routing) = (checkpoint.path.clone(), checkpoint.lacks_routing);
        let mut model =
            Self { path, kernels: Vec::new(), versions: Vec::new(), lacking, lacks_routing };
        let floats = Vec::from_iter(checkpoint.layers().filter(|it| it.is_float()));
        let mut targets = Vec::new();
        if catalog.names_schemes() {
            let complaint = format!(
                "--scheme quantizes float weights, and {} has no matmul with any",
                model.path.display()
            );
            ensure!(!floats.is_empty(), WrongUsage(complaint));
            for kernel in
                catalog.selected(Modes::Fastest)?.into_iter().filter(|it| it.op == Op::Matmul)
            {
                checkpoint.note_misfits(&floats, &kernel.scheme, kernel.granule)?;
                targets.push(Some((catalog.origin(&kernel)?, kernel)));
            }
        } else {
            targets.push(None);
        }
        for target in targets {
            model.add_version(checkpoint, catalog, target, can_compile)?;
        }
        // Each version leaves out the same tensors.
        for names in model.lacking.values_mut() {
            let mut seen = HashSet::new();
            names.retain(|name| seen.insert(name.clone()));
        }
        ensure!(
            !model.kernels.is_empty(),
            "no matmul of {} can be tuned{}",
            model.path.display(),
            String::from_iter(model.lacking_lines().map(|line| format!("\n{line}")))
        );
        Ok(model)
    }

    /// Names the tensors that are left out.
    pub fn note_lacking(&self) {
        self.lacking_lines().for_each(console::note);
    }

    fn add_version(
        &mut self,
        checkpoint: &Checkpoint,
        catalog: &Catalog,
        target: Option<(Origin, Kernel)>,
        can_compile: bool,
    ) -> Result<()> {
        let (mut matmuls, mut known) = (Vec::new(), BTreeMap::new());
        for (layer, role) in &checkpoint.layers {
            let fits = |kernel: &Kernel| layer.shape[1].is_multiple_of(kernel.granule);
            let target = target.as_ref().filter(|it| layer.is_float() && fits(&it.1));
            let kernel = match target {
                Some((_, kernel)) => Ok(kernel),
                None => known
                    .entry(layer.format())
                    .or_insert_with(|| stored_kernel(layer, catalog))
                    .as_ref()
                    .map_err(|reason| reason.clone()),
            };
            match kernel.and_then(|kernel| runnable(kernel, layer, can_compile)) {
                Ok(kernel) => {
                    let scheme = target.map(|(origin, _)| origin.clone());
                    let tensor = ModelTensor {
                        model: self.path.clone().into(),
                        layer: layer.clone(),
                        scheme,
                    };
                    matmuls.push(Matmul { kernel: self.index_of(kernel), tensor, role: *role });
                }
                Err(reason) => {
                    let format =
                        target.map_or_else(|| layer.format(), |(_, kernel)| kernel.scheme.clone());
                    self.lacking.entry((format, reason)).or_default().push(layer.name().into());
                }
            }
        }
        if !matmuls.is_empty() {
            self.versions.push(Version { scheme: target.map(|it| it.1.title()), matmuls });
        }
        Ok(())
    }

    fn index_of(&mut self, kernel: &Kernel) -> usize {
        self.kernels.iter().position(|known| known.is_twin_of(kernel)).unwrap_or_else(|| {
            self.kernels.push(kernel.clone());
            self.kernels.len() - 1
        })
    }

    /// A case for each distinct matmul, on the first tensor that has it.
    pub fn cases<'a>(&'a self, backends: &[Backend], threads: &[usize]) -> Vec<Case<'a>> {
        let mut cases = Vec::new();
        for (index, kernel) in self.kernels.iter().enumerate() {
            let mut shapes: BTreeMap<[usize; 3], (Shape, &ModelTensor)> = BTreeMap::new();
            for matmul in self.matmuls().filter(|matmul| matmul.kernel == index) {
                for (_, tokens) in STAGES {
                    let (shape, _) = matmul.work(tokens);
                    shapes.entry([shape.n, shape.k, shape.m]).or_insert((shape, &matmul.tensor));
                }
            }
            for &backend in backends {
                for &(shape, tensor) in shapes.values() {
                    let tensor = || Some(tensor.clone());
                    let case = |&threads| Case {
                        tensor: tensor(),
                        ..Case::new(kernel, backend, threads, Size::Matmul(shape))
                    };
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
                let alike = self.matmuls().filter(|matmul| self.is_case_of(case, matmul, tokens));
                alike.map(|matmul| matmul.work(tokens).1 * case.cost()).sum::<f64>()
            };
            let total =
                cases.iter().map(time).sum::<f64>().max(f64::MIN_POSITIVE) * STAGES.len() as f64;
            shares.iter_mut().zip(cases).for_each(|(share, case)| *share += time(case) / total);
        }
        shares
    }

    fn matmuls(&self) -> impl Iterator<Item = &Matmul> {
        self.versions.iter().flat_map(|version| &version.matmuls)
    }

    fn is_case_of(&self, case: &Case, matmul: &Matmul, tokens: usize) -> bool {
        ptr::eq(case.kernel, &self.kernels[matmul.kernel]) && case.shape() == matmul.work(tokens).0
    }
}

/// The kernel for a layer in the format that it has, or why there is none.
fn stored_kernel(layer: &Layer, catalog: &Catalog) -> Result<Kernel, String> {
    layer.scheme().and_then(|scheme| catalog.for_scheme(&scheme)).map_err(|error| error.to_string())
}

fn runnable<'a>(
    kernel: &'a Kernel,
    layer: &Layer,
    can_compile: bool,
) -> Result<&'a Kernel, String> {
    if !layer.shape[1].is_multiple_of(kernel.granule) {
        Err(format!("their rows are not whole blocks of {}", kernel.granule))
    } else if !can_compile && !carried::carries(&kernel.signature) {
        Err("this program does not carry their kernels, and rustc was not found".into())
    } else {
        Ok(kernel)
    }
}

impl Matmul {
    fn is_aside(&self) -> bool {
        matches!(self.role, Role::Aside)
    }

    /// The shape of its matmuls for a batch of tokens, and how many there are.
    fn work(&self, tokens: usize) -> (Shape, f64) {
        let ([n, k], (m, calls)) = (self.tensor.layer.shape, self.role.rows_and_calls(tokens));
        (Shape { m, n, k }, calls)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use nibblesmith_dsl::cpu::variant::Isa;
    use nibblesmith_dsl::ir::signature::Mode;

    use super::*;
    use crate::tune::budget::Budget;

    #[test]
    fn the_budget_follows_how_often_a_matmul_runs() {
        let matmul = |shape| {
            let stored_as =
                Origin { name: "q4_0".into(), file: None, settings: BTreeMap::new(), text: None };
            let layer = Layer { name: "a.weight".into(), shape, held: 1, stored_as };
            let tensor = ModelTensor { model: Default::default(), layer, scheme: None };
            Matmul { kernel: 0, tensor, role: Role::Layer { held: 1, matrices: 1, used: 1 } }
        };
        // Both shapes are the same work, but nine layers have the second.
        let shapes = [[32, 64]].into_iter().chain([[64, 32]; 9]);
        let model = Model {
            path: PathBuf::new(),
            kernels: vec![Kernel::of_format("q4_0", Mode::F32)],
            versions: vec![Version { scheme: None, matmuls: shapes.map(matmul).collect() }],
            lacking: BTreeMap::new(),
            lacks_routing: false,
        };
        let cases = model.cases(&[Backend::Cpu(Isa::Portable)], &[1]);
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
