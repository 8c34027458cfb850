//! What a kernel costs besides its calls: the size of packed weights, the speed of packing, and
//! the time to build it. Rewrites `results/costs.md`.
//!
//! `NIBBLESMITH_THREADS=1 cargo bench --bench costs`

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use nibblesmith::internal::device;
use nibblesmith::{Context, Kernel, Scheme, formats};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SHAPE: [usize; 2] = [4096, 4096];

/// The kernel that the program always has.
const FIRST: (&str, &str) = ("Q4_0", "i8(group = 16)");

fn main() -> Result<()> {
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    if Context::new().threads() != 1 {
        return Err("packing is measured on one thread; set NIBBLESMITH_THREADS=1".into());
    }
    let mut page = format!(
        "# Costs besides the calls\n\n\
         Written by `NIBBLESMITH_THREADS=1 cargo bench --bench costs` on {} ({}).\n\n\
         Packing is of a {SHAPE:?} matrix on one thread, counted in the file's bytes, page faults included\n\
         (but not those of a virtual machine's host, since each matrix is freed before the next). Build\n\
         time is what a second kernel adds to the release build of a small program, with all instruction\n\
         sets and no lock file. Both are medians.\n\n\
         | format | packed size / file | packing, GB/s | build with `i8`, s | build with `f32`, s |\n|---|--:|--:|--:|--:|\n",
        device().name,
        device().microarchitecture
    );
    let program = Program::new()?;
    macro_rules! rows {
        ($($scheme:ident),*) => {$({
            #[derive(Kernel)]
            #[kernel(weights = formats::$scheme, activations = i8)]
            struct Linear;
            let (name, (size, speed)) = (stringify!($scheme), packing::<formats::$scheme, Linear>()?);
            let (integer, float) = (program.added_seconds(name, "i8")?, program.added_seconds(name, "f32")?);
            writeln!(page, "| {name} | {size:.3} | {speed:.1} | {integer:.1} | {float:.1} |")?;
        })*};
    }
    rows!(Q4_0, Q8_0, Q4K, Q6K, Iq4Nl);
    let base = program.build(&[FIRST])?;
    let list = program.build(&[FIRST, ("[ggml]", "[i8, f32]")])? - base;
    writeln!(
        page,
        "\nOne kernel with `weights = [ggml], activations = [i8, f32]` adds {list:.0} s."
    )?;
    print!("{page}");
    Ok(std::fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join("results/costs.md"), page)?)
}

fn packing<S: Scheme, K: Kernel>() -> Result<(f64, f64)> {
    let mut bytes = vec![0; SHAPE[0] * SHAPE[1] / S::BLOCK * S::BLOCK_BYTES];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    let mut size = 0;
    let seconds = median_of(21, || {
        let start = Instant::now();
        let packed = K::pack_as(S::NAME, &bytes, SHAPE)?;
        size = packed.size_in_bytes();
        Ok(start.elapsed().as_secs_f64())
    })?;
    Ok((size as f64 / bytes.len() as f64, bytes.len() as f64 / seconds / 1e9))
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
