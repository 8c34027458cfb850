//! What is compared, and with whom.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use super::formats::{FORMATS, Format};
use super::{Result, SIZE};

/// ggml keeps activations in these, and cannot multiply by weights that have them.
const NO_WEIGHTS: [&str; 2] = ["q8_1", "q8_k"];

#[derive(Clone, PartialEq)]
pub enum Peer {
    Ggml,
    /// With the interpreter that has it.
    OnnxRuntime(OsString),
}

#[derive(Clone)]
pub struct Subject {
    /// What both sides are told.
    pub name: String,
    pub peer: Peer,
    pub activations: &'static str,
    /// The size of the matrix in a file.
    pub file_bytes: usize,
}

impl Peer {
    pub fn command(&self, ggml: &Path) -> Command {
        let Self::OnnxRuntime(python) = self else { return Command::new(ggml) };
        let mut command = Command::new(python);
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/ggml/onnx_runtime.py"));
        command
    }

    /// With its version, given the first line of its program.
    pub fn name(&self, greeting: &str) -> String {
        match self {
            Self::Ggml => "ggml 0.26".into(),
            Self::OnnxRuntime(_) => format!("ONNX Runtime {greeting}"),
        }
    }
}

/// The subjects that the environment asks for, and whether those are all that it can run.
pub fn selected() -> Result<(Vec<Subject>, bool)> {
    let of_ggml = |format: &Format| Subject {
        name: format.name.into(),
        peer: Peer::Ggml,
        activations: if format.is_plain() { "f32" } else { "i8" },
        file_bytes: SIZE * SIZE / format.block * format.block_bytes,
    };
    let formats = FORMATS.iter().filter(|format| !NO_WEIGHTS.contains(&format.name));
    let mut all: Vec<Subject> = formats.map(of_ggml).collect();
    match std::env::var_os("NIBBLESMITH_PYTHON") {
        Some(python) => {
            for (activations, group) in [("i8", 32), ("i8", 128), ("f32", 32), ("f32", 128)] {
                all.push(Subject {
                    name: format!("nbits_{group}_{activations}"),
                    peer: Peer::OnnxRuntime(python.clone()),
                    activations,
                    file_bytes: SIZE * SIZE / 2 + SIZE * SIZE / group * size_of::<f32>(),
                });
            }
        }
        None => eprintln!("ONNX Runtime is left out, since NIBBLESMITH_PYTHON is not set"),
    }
    let Ok(wanted) = std::env::var("FORMATS") else { return Ok((all, true)) };
    let find = |name: &str| {
        all.iter().find(|subject| subject.name == name).cloned().ok_or_else(|| {
            let names: Vec<&str> = all.iter().map(|subject| &*subject.name).collect();
            format!("FORMATS has `{name}`, which is none of {}", names.join(", "))
        })
    };
    Ok((wanted.split(',').map(find).collect::<std::result::Result<_, _>>()?, false))
}
