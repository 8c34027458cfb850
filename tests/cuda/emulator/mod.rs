//! Builds the CUDA emulator for a test. See README.md in this folder.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// The folder with the emulator's `libcuda.so` and `libnvrtc.so`, or why they cannot be built.
pub fn folder() -> Result<PathBuf, String> {
    static FOLDER: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    FOLDER.get_or_init(build).clone()
}

fn build() -> Result<PathBuf, String> {
    const SCRIPT: &str = "tests/cuda/emulator/build";
    let script = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .map(|folder| folder.join(SCRIPT))
        .find(|script| script.exists())
        .ok_or(format!("{SCRIPT} is missing"))?;
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-emulator");
    let output = Command::new("sh")
        .args([&script, &folder])
        .output()
        .map_err(|error| format!("the CUDA emulator needs sh: {error}"))?;
    if output.status.success() {
        Ok(folder)
    } else {
        Err(String::from_utf8_lossy(&output.stderr).trim().to_owned())
    }
}
