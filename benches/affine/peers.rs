//! Peers such as PyTorch, in a process that waits while the other sides are timed.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use super::Result;

pub struct Peers {
    process: Child,
    pub versions: String,
}

impl Peers {
    /// `script` is a path in `benches`.
    pub fn start(python: &std::ffi::OsStr, script: &str, threads: usize) -> Result<Self> {
        // The package is the root or the tuner.
        let mut folders = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
        let root = folders.find(|folder| folder.join("benches").is_dir()).ok_or("no `benches`")?;
        let mut command = Command::new(python);
        command.arg(root.join("benches").join(script)).arg(threads.to_string());
        // PyTorch allocates its results. With these, glibc hands it the same pages again.
        command.envs([("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "17179869184")]);
        Self::spawn(&mut command)
    }

    /// A program that first prints its versions.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut peers = Self { process, versions: String::new() };
        peers.versions = peers.answer()?;
        Ok(peers)
    }

    pub fn ask(&mut self, line: &str) -> Result<Vec<f64>> {
        writeln!(self.process.stdin.as_mut().ok_or("no pipe")?, "{line}")?;
        self.answer()?.split_whitespace().map(|time| Ok(time.parse()?)).collect()
    }

    /// It prints one line and then waits, so no more than that is buffered.
    fn answer(&mut self) -> Result<String> {
        let output = BufReader::new(self.process.stdout.as_mut().ok_or("no pipe")?);
        Ok(output.lines().next().ok_or("the peer ended early")??)
    }
}
