//! A running `ggml_bench`, which sets its weights up once so that rounds can be short.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::{Result, median};

pub struct Peer {
    process: Child,
    /// For each of ggml's weight layouts, the microseconds of each round.
    layouts: Vec<Vec<f64>>,
}

impl Peer {
    /// `sizes` are M, N, K, the threads and the MiB of weights.
    pub fn start(program: &Path, format: &str, sizes: [usize; 5]) -> Result<Self> {
        let mut command = Command::new(program);
        command.arg(format).args(sizes.map(|size| size.to_string()));
        Ok(Self {
            process: command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?,
            layouts: Vec::new(),
        })
    }

    pub fn round(&mut self) -> Result<()> {
        let pipes = self.process.stdin.as_mut().zip(self.process.stdout.as_mut());
        let (input, output) = pipes.ok_or("ggml_bench has no pipes")?;
        input.write_all(b"\n")?;
        let line = BufReader::new(output).lines().next().ok_or("ggml_bench ended early")??;
        self.layouts.resize(line.split(' ').count(), Vec::new());
        for (times, time) in self.layouts.iter_mut().zip(line.split(' ')) {
            times.push(time.parse()?);
        }
        Ok(())
    }

    /// The rounds of the fastest layout.
    pub fn finish(mut self) -> Result<Vec<f64>> {
        self.process.wait()?;
        let fastest = self.layouts.into_iter().min_by(|a, b| median(a).total_cmp(&median(b)));
        Ok(fastest.ok_or("no round was run")?)
    }
}
