//! One side of the comparison: a program that sets its weights up once and then waits to be asked
//! for rounds. Neither side allocates or frees while the other is timed.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use super::{Result, median};

pub struct Side {
    process: Child,
    /// The line that it printed when it was ready.
    pub greeting: String,
    /// For each of its weight layouts, the microseconds of each round of the present case.
    layouts: Vec<Vec<f64>>,
}

impl Side {
    /// `sizes` are N, K and the MiB of weights.
    pub fn start(command: &mut Command, format: &str, sizes: [usize; 3]) -> Result<Self> {
        command.arg(format).args(sizes.map(|size| size.to_string()));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        Ok(Self { greeting: read_line(&mut process)?, process, layouts: Vec::new() })
    }

    pub fn round(&mut self, m: usize, threads: usize) -> Result<()> {
        let request = format!("{m} {threads}\n");
        self.process.stdin.as_mut().ok_or("no pipe")?.write_all(request.as_bytes())?;
        let line = read_line(&mut self.process)?;
        self.layouts.resize(line.split(' ').count(), Vec::new());
        for (times, time) in self.layouts.iter_mut().zip(line.split(' ')) {
            times.push(time.parse()?);
        }
        Ok(())
    }

    /// Ends a case, and returns the rounds of its fastest layout.
    pub fn take_rounds(&mut self) -> Result<Vec<f64>> {
        let fastest = self.layouts.drain(..).min_by(|a, b| median(a).total_cmp(&median(b)));
        Ok(fastest.ok_or("no round was run")?)
    }
}

impl Drop for Side {
    /// Its input ends, and so does it: its memory is free before the next side starts.
    fn drop(&mut self) {
        self.process.wait().ok();
    }
}

/// A side prints one line and then waits, so no more than that is buffered.
fn read_line(process: &mut Child) -> Result<String> {
    let output = BufReader::new(process.stdout.as_mut().ok_or("no pipe")?);
    Ok(output.lines().next().ok_or("a side ended early")??)
}
