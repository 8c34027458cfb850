//! Builds `program.rs` for another target, in a workspace without this one's dev-dependencies.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub struct Target {
    pub name: &'static str,
    pub triple: &'static str,
    pub flags: &'static str,
}

impl Target {
    pub fn is_installed(&self) -> bool {
        let printed =
            rust("rustc").args(["--print", "target-libdir", "--target", self.triple]).output();
        printed
            .is_ok_and(|output| Path::new(String::from_utf8_lossy(&output.stdout).trim()).is_dir())
    }

    /// The program, with `sample` as the source of that crate.
    pub fn build(&self, sample: &str) -> PathBuf {
        let Self { name, triple, flags } = self;
        let shared = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cross");
        let (folder, root) = (shared.join(name), Path::new(ROOT));
        let (program, dsl) = (root.join("tests/cross/program.rs"), root.join("dsl"));
        let check = root.join("check");
        // Users' code is optimized. The sample is too large for that, unless it is asked for.
        let level = if env::var_os("NIBBLESMITH_TEST_OPTIMIZE").is_some() { 3 } else { 0 };
        let manifest = format!(
            "[package]\nname = '{name}'\nedition = '2024'\n\
             [[bin]]\nname = '{name}'\npath = {program:?}\n\
             [dependencies]\nfastrand = '2'\nnibblesmith-check.path = {check:?}\n\
             nibblesmith.path = {root:?}\nnibblesmith-dsl.path = {dsl:?}\nsample.path = 'sample'\n\
             [profile.dev]\ndebug = false\nincremental = false\n\
             [profile.dev.package.{name}]\nopt-level = 2\n\
             [profile.dev.package.sample]\nopt-level = {level}\n[workspace]\n"
        );
        let inner = format!(
            "[package]\nname = 'sample'\nedition = '2024'\n[dependencies]\nnibblesmith.path = {root:?}\n"
        );
        fs::create_dir_all(folder.join("sample/src")).unwrap();
        for (file, text) in [
            ("Cargo.toml", &*manifest),
            ("sample/Cargo.toml", &inner),
            ("sample/src/lib.rs", sample),
        ] {
            if fs::read_to_string(folder.join(file)).ok().as_deref() != Some(text) {
                fs::write(folder.join(file), text).unwrap();
            }
        }
        // The versions in this lock file are already downloaded.
        fs::copy(root.join("Cargo.lock"), folder.join("Cargo.lock")).unwrap();
        let mut cargo = rust("cargo");
        cargo
            .args(["build", "--offline", "--quiet", "--target", triple, "--target-dir"])
            .arg(&shared);
        output(cargo.current_dir(&folder).env("RUSTFLAGS", format!("-D warnings {flags}")));
        let extension = if triple.starts_with("wasm") { "wasm" } else { "" };
        shared.join(triple).join("debug").join(name).with_extension(extension)
    }
}

/// A tool of the Rust in `NIBBLESMITH_TEST_CROSS_RUST`, or else of the usual one.
fn rust(tool: &str) -> Command {
    let mut command = Command::new(tool);
    if let Some(prefix) = env::var_os("NIBBLESMITH_TEST_CROSS_RUST") {
        let (first, others) =
            (Path::new(&prefix).join("bin"), env::var_os("PATH").unwrap_or_default());
        command.env(
            "PATH",
            env::join_paths([first].into_iter().chain(env::split_paths(&others))).unwrap(),
        );
    }
    command
}

/// What a command prints. It must succeed.
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [printed, errors] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    assert!(output.status.success(), "{command:?}: {}\n{printed}{errors}", output.status);
    printed
}
