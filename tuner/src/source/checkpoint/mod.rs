//! The matmuls of a model, which `nibblesmith::model` reads.

mod layer;
pub mod names;
pub mod roles;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nibblesmith::model::{Model, Skipped, internal};

pub use self::layer::{Layer, ModelTensor};
use self::roles::{Role, Roles};
use crate::base::console;
use crate::base::usage::WrongUsage;
use crate::problem::shape::MAX_SIZE;
use crate::scheme::travel;

/// A model's matmul weights as they are stored.
pub struct Checkpoint {
    pub path: PathBuf,
    pub model: Model,
    pub layers: Vec<(Layer, Role)>,
    /// The tensors that are no matmul, or cannot be read.
    pub left_out: Vec<LeftOut>,
    /// Whether it has experts, but does not say how many a token meets.
    pub lacks_routing: bool,
}

pub struct LeftOut {
    pub name: String,
    pub format: String,
    pub reason: String,
}

impl Checkpoint {
    pub fn read(path: &Path) -> Result<Self> {
        let model = travel::open(path)?;
        let left_out = |skipped: &Skipped| LeftOut {
            name: skipped.name().into(),
            format: model.tensor(skipped.name()).map_or("", |tensor| tensor.dtype()).into(),
            reason: skipped.reason().into(),
        };
        let mut left_out = Vec::from_iter(model.skipped().iter().map(left_out));
        let (roles, mut layers) = (Roles::of(&model), Vec::new());
        for matrix in model.matrices() {
            let (Some(role), layer) = (roles.role(matrix), Layer::of(matrix)) else { continue };
            if layer.shape.iter().all(|side| *side <= MAX_SIZE) {
                layers.push((layer, role));
            } else {
                let reason = format!("a side is longer than {MAX_SIZE}");
                left_out.push(LeftOut { format: layer.format(), name: layer.name, reason });
            }
        }
        ensure!(
            !layers.is_empty() || !left_out.is_empty(),
            "{} has no matmul tensor",
            path.display()
        );
        let lacks_routing = model.matrices().iter().any(|matrix| roles.lacks_routing(matrix));
        Ok(Self { path: path.into(), model, layers, left_out, lacks_routing })
    }

    /// Whether `folder` has the files of one model.
    pub fn is_in(folder: &Path) -> bool {
        internal::main_file(folder).is_ok()
    }

    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().map(|(layer, _)| layer)
    }

    /// Says how many of `layers` have rows that are not whole blocks, and refuses if all have.
    pub fn note_misfits(&self, layers: &[&Layer], scheme: &str, block: usize) -> Result<()> {
        let misfits = Vec::from_iter(layers.iter().filter(|it| !it.shape[1].is_multiple_of(block)));
        let Some(first) = misfits.first() else { return Ok(()) };
        let reason = format!(
            "{scheme}'s block of {block} does not divide the rows of {} of the {} tensors of {}, \
             such as {:?} with K = {}",
            misfits.len(),
            layers.len(),
            self.path.display(),
            first.name(),
            first.shape[1]
        );
        ensure!(misfits.len() < layers.len(), WrongUsage(reason));
        console::note(format_args!("note: {reason}; they stay as they are"));
        Ok(())
    }
}
