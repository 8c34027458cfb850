//! How the tuner learns a crate's kernels: while [`VARIABLE`] is set, each `#[derive(Kernel)]`
//! prints a description for each of its schemes, as one line of the compiler's standard error.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::str::FromStr;

use crate::GENERATOR_VERSION;
use crate::cpu::space::Tiling;
use crate::ir::signature::{Op, Signature};

/// The environment variable. Cargo rebuilds the deriving crates when its value changes.
pub const VARIABLE: &str = "NIBBLESMITH_DESCRIBE_WORKSPACE";

const LINE_START: &str = "nibblesmith-kernel: ";

/// One scheme of one derived kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    /// The kernel struct's name.
    pub name: String,
    /// The scheme struct's name.
    pub scheme: String,
    /// The folder of the deriving crate's manifest.
    pub manifest_folder: PathBuf,
    /// The file with the derive, which the tuner touches.
    pub source: PathBuf,
    /// Its numerics and mode.
    pub signature: Signature,
    /// What it computes.
    pub op: Op,
    /// The names in its `backends`.
    pub backends: Vec<String>,
    /// Its `#[tiling]`.
    pub tiling: Tiling,
}

impl Description {
    /// As the derive prints it.
    pub fn to_line(&self) -> String {
        format!("{LINE_START}{}", self.to_string().replace('%', "%25").replace('\n', "%0A"))
    }

    /// `None` for a line that no derive printed.
    pub fn from_line(line: &str) -> Option<Result<Self, String>> {
        let (_, text) = line.split_once(LINE_START)?;
        Some(text.replace("%0A", "\n").replace("%25", "%").parse())
    }
}

impl Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // The first two lines stay as they are, so that any tuner can say which one is needed.
        writeln!(f, "generator {GENERATOR_VERSION}\nrelease {}", env!("CARGO_PKG_VERSION"))?;
        writeln!(f, "name {}\nscheme {}", self.name, self.scheme)?;
        writeln!(
            f,
            "manifest {}\nsource {}",
            self.manifest_folder.display(),
            self.source.display()
        )?;
        writeln!(f, "signature {}\nbackends {}", self.signature, self.backends.join(" "))?;
        writeln!(f, "op {}", self.op.name())?;
        let Tiling { m, n, k } = &self.tiling;
        writeln!(f, "m {m:?}\nn {n:?}\nk {k:?}")
    }
}

impl FromStr for Description {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let value = |key: &str| {
            let found = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
            found.ok_or_else(|| format!("a kernel's description has no `{key}`"))
        };
        let generator = value("generator")?;
        if generator != GENERATOR_VERSION.to_string() {
            let release = value("release")?;
            return Err(format!(
                "this crate uses generator version {generator} and this tuner {GENERATOR_VERSION}; \
                 install the matching one with `cargo install nibblesmith-tuner --version {release}`"
            ));
        }
        let list = |key: &str| -> Result<Vec<usize>, String> {
            let numbers =
                value(key)?.split(['[', ']', ',', ' ']).filter(|number| !number.is_empty());
            numbers
                .map(|number| number.parse().map_err(|_| format!("`{number}` is no size")))
                .collect()
        };
        let op = value("op")?;
        Ok(Self {
            name: value("name")?.into(),
            scheme: value("scheme")?.into(),
            manifest_folder: value("manifest")?.into(),
            source: value("source")?.into(),
            signature: value("signature")?.parse()?,
            op: Op::ALL
                .into_iter()
                .find(|it| it.name() == op)
                .ok_or_else(|| format!("`{op}` is no operation"))?,
            backends: value("backends")?.split(' ').map(String::from).collect(),
            tiling: Tiling { m: list("m")?, n: list("n")?, k: list("k")? },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_round_trips_within_its_generator_version() {
        let description = Description {
            name: "Linear".into(),
            scheme: "Q4_0".into(),
            manifest_folder: "my %0A crate".into(),
            source: "my crate/src/main.rs".into(),
            signature: "block=32 bits=4 map=linear:-8 scale=f16/32 activations=f32"
                .parse()
                .unwrap(),
            op: Op::Conv,
            backends: vec!["cpu".into(), "cuda".into()],
            tiling: Tiling { m: vec![1, 4], n: vec![], k: vec![256] },
        };
        let text = description.to_string();
        assert_eq!(Description::from_line(&description.to_line()), Some(Ok(description)));
        let error =
            text.replacen("generator ", "generator 9", 1).parse::<Description>().unwrap_err();
        assert!(error.contains("cargo install nibblesmith-tuner"), "{error}");
    }
}
