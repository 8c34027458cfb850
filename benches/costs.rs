//! The time that a kernel takes to build. Rewrites `results/costs.md`.
//!
//! `cargo bench --bench costs`

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use nibblesmith::internal::device;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The kernel that the program always has.
const FIRST: (&str, &str) = ("Q4_0", "i8(group = 16)");

fn main() -> Result<()> {
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let mut page = format!(
        "# Build time\n\n\
         Written by `cargo bench --bench costs` on {} ({}).\n\n\
         Build time is what a second kernel adds to the release build of a small program, with all instruction\n\
         sets and no lock file, as a median of three. [Packing](packing.md) has the size of packed weights, and\n\
         the speed of packing them.\n\n\
         | format | build with `i8`, s | build with `f32`, s |\n|---|--:|--:|\n",
        device().name,
        device().microarchitecture
    );
    let program = Program::new()?;
    for name in ["Q4_0", "Q8_0", "Q4K", "Q6K", "Iq4Nl"] {
        let (integer, float) =
            (program.added_seconds(name, "i8")?, program.added_seconds(name, "f32")?);
        writeln!(page, "| {name} | {integer:.1} | {float:.1} |")?;
    }
    let base = program.build(&[FIRST])?;
    page += "\n| list | one build with `activations = [i8, f32]`, s |\n|---|--:|\n";
    for list in ["ggml", "checkpoints", "ik"] {
        let added = program.build(&[FIRST, (&format!("[{list}]"), "[i8, f32]")])? - base;
        writeln!(page, "| `{list}` | {added:.0} |")?;
    }
    print!("{page}");
    Ok(std::fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join("results/costs.md"), page)?)
}

/// A crate outside the repository, where no lock file reaches it.
struct Program(tempfile::TempDir);

impl Program {
    fn new() -> Result<Self> {
        let (folder, root) = (tempfile::tempdir()?, env!("CARGO_MANIFEST_DIR"));
        let manifest = format!(
            "package = {{ name = 'program', edition = '2024' }}\n\
             bin = [{{ name = 'program', path = 'main.rs' }}]\n\
             dependencies.nibblesmith.path = '{root}'\n"
        );
        std::fs::write(folder.path().join("Cargo.toml"), manifest)?;
        std::fs::copy(Path::new(root).join("Cargo.lock"), folder.path().join("Cargo.lock"))?;
        Ok(Self(folder))
    }

    fn added_seconds(&self, scheme: &str, mode: &str) -> Result<f64> {
        median_of(3, || Ok(-self.build(&[FIRST])? + self.build(&[FIRST, (scheme, mode)])?))
    }

    fn build(&self, kernels: &[(&str, &str)]) -> Result<f64> {
        let mut source = String::from("use nibblesmith::{Kernel, formats::*};\nfn main() {\n");
        for (scheme, mode) in kernels {
            writeln!(
                source,
                "{{ #[derive(Kernel)] #[kernel(weights = {scheme}, activations = {mode})] struct K;"
            )?;
            writeln!(
                source,
                "K::pack_as(2, &[], [0, 0]).unwrap().matmul::<f32>(&[], &mut []).unwrap(); }}"
            )?;
        }
        std::fs::write(self.0.path().join("main.rs"), source + "}")?;
        let start = Instant::now();
        let status = Command::new(env!("CARGO"))
            .args(["build", "--release", "--quiet"])
            .current_dir(&self.0)
            .status()?;
        if status.success() {
            Ok(start.elapsed().as_secs_f64())
        } else {
            Err("the program did not build".into())
        }
    }
}

fn median_of(count: usize, mut measure: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut values = (0..count).map(|_| measure()).collect::<Result<Vec<_>>>()?;
    values.sort_by(f64::total_cmp);
    Ok(values[count / 2])
}
