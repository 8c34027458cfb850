//! A kernel that a command works on.

use std::path::PathBuf;

use nibblesmith_dsl::cpu::space::{Space, Tiling};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::signature::{Op, Signature};

use super::selection::Activations;
use crate::scheme::{self, Origin};

#[derive(Clone)]
pub struct Kernel {
    pub scheme: String,
    pub signature: Signature,
    pub op: Op,
    pub lock_path: PathBuf,
    /// Where its scheme is declared, if that is known.
    pub origin: Option<Origin>,
    /// What the length of a row must be a multiple of.
    pub granule: usize,
    pub tiling: Tiling,
    /// The structs that derive it. Those that are alike in all else are tuned once.
    pub structs: Vec<String>,
}

impl Kernel {
    /// A matmul that no crate derives.
    pub fn new(scheme: &str, signature: Signature, lock_path: PathBuf) -> Self {
        Self {
            scheme: scheme.into(),
            granule: scheme::granule(signature.numerics()),
            signature,
            op: Op::Matmul,
            lock_path,
            origin: None,
            tiling: Tiling::default(),
            structs: Vec::new(),
        }
    }

    #[cfg(test)]
    pub fn of_format(name: &str, mode: nibblesmith_dsl::ir::signature::Mode) -> Self {
        let numerics = crate::scheme::builtin::format(name).unwrap().numerics();
        Self::new(name, Signature::new(numerics, mode).unwrap(), PathBuf::new())
    }

    pub fn fingerprint(&self) -> String {
        self.op.fingerprint(&self.signature)
    }

    pub fn space(&self, isa: Isa) -> Space {
        Space::new(&self.signature, isa, &self.tiling)
    }

    pub fn activations(&self) -> Activations {
        Activations::of(self.signature.mode())
    }

    pub fn block(&self) -> usize {
        self.signature.numerics().block
    }

    pub fn struct_names(&self) -> Option<String> {
        (!self.structs.is_empty()).then(|| self.structs.join(", "))
    }

    /// What its user calls it.
    pub fn name(&self) -> String {
        self.struct_names().unwrap_or_else(|| self.scheme.clone())
    }

    /// Its name, with its scheme's if that is another.
    pub fn title(&self) -> String {
        let scheme = &self.scheme;
        self.struct_names().map_or_else(|| scheme.clone(), |name| format!("{name}<{scheme}>"))
    }

    /// Whether tuning one tunes the other.
    pub fn is_twin_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.signature.numerics(), other.signature.numerics());
        (self.signature.mode(), self.op, &self.tiling, &self.lock_path)
            == (other.signature.mode(), other.op, &other.tiling, &other.lock_path)
            && ours.is_same(theirs)
            // The length of a group is not in the numerics.
            && (!ours.repeats || self.origin == other.origin)
    }
}
