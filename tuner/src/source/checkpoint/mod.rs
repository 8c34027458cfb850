//! Reads the matmul weights of a GGUF or safetensors model.

pub mod files;
mod gguf;
mod layer;
pub mod names;
mod quantized;
pub mod roles;
mod safetensors;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use self::files::Files;
pub use self::layer::{Layer, ModelTensor};
use self::roles::Role;
use crate::base::console;
use crate::base::usage::WrongUsage;

/// A model's matmul weights as they are stored.
pub struct Checkpoint {
    pub path: PathBuf,
    pub layers: Vec<(Layer, Role)>,
}

impl Checkpoint {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), layers: Layer::all(&Files::open(path)?)? })
    }

    /// Whether `folder` has the files of one model.
    pub fn is_in(folder: &Path) -> bool {
        files::main_file(folder).is_ok()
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
