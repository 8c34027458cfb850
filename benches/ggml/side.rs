//! A side of the comparison that is a program: it sets its weights up once, and then waits to be
//! asked for rounds.
//!
//! Its arguments end with `FORMAT BLOCKS_FILE X_FILE COPIES NxK...`. It fills that many matrices of
//! each shape by repeating the blocks, and prints its version, or `absent`. Where rows have a header,
//! the file starts with the one that all get. Each line of input is
//! `M THREADS LAYERS`. It first multiplies by the last shape, untimed, which wakes its threads.
//! With no layers it prints up to 1024 of those outputs. Otherwise it prints, for each shape, the
//! mean microseconds of that many products. Every product takes the next copy of its weights, and
//! quantizes its own activations.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::Result;
use super::layer::Shape;
use super::records::Side;
use super::rounds::{Job, Notes, Timer, layers_in_round};

/// A peer whose shapes would take longer than this, once each on one thread, gets fewer rows.
pub const LONGEST_US: f64 = 1e6;
/// Every layout of every peer takes matrices of a multiple of this many rows.
const ROW_MULTIPLE: usize = 64;

pub struct Program<'a> {
    side: Side,
    /// What comes before the usual arguments.
    command: Vec<OsString>,
    job: &'a Job<'a>,
    /// The files of blocks and of activations.
    files: &'a [PathBuf; 2],
    /// One, or for candle one for each number of threads.
    processes: Vec<Process>,
    /// Matrices have their rows divided by this.
    divisor: usize,
    /// The last time of all shapes at full size on one thread, over the rows of activations.
    row_us: f64,
}

struct Process {
    child: Child,
    threads: usize,
    greeting: String,
}

impl<'a> Program<'a> {
    /// None if it says that it is absent.
    pub fn start(
        side: Side,
        command: Vec<OsString>,
        job: &'a Job<'a>,
        files: &'a [PathBuf; 2],
        first_rows: usize,
    ) -> Result<Option<Self>> {
        let processes = Vec::new();
        let mut program =
            Self { side, command, job, files, processes, divisor: 1, row_us: f64::MAX };
        if program.process(1)?.greeting == "absent" {
            return Ok(None);
        }
        // One row takes far longer than its share of many, and would shorten a peer needlessly.
        program.round(first_rows, 1)?;
        Ok(Some(program))
    }

    fn shapes(&self) -> Vec<Shape> {
        let shorten = |&shape: &Shape| Shape {
            n: (shape.n / self.divisor).next_multiple_of(ROW_MULTIPLE),
            ..shape
        };
        self.job.shapes.iter().map(shorten).collect()
    }

    fn copies(&self) -> usize {
        self.job.subject.copies(&self.shapes(), self.job.settings.weight_bytes)
    }

    fn process(&mut self, threads: usize) -> Result<&mut Process> {
        let serves = |process: &Process| self.side != Side::Candle || process.threads == threads;
        if let Some(index) = self.processes.iter().position(serves) {
            return Ok(&mut self.processes[index]);
        }
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).arg(&self.job.subject.name).args(self.files);
        command.arg(self.copies().to_string()).args(self.shapes().iter().map(Shape::to_string));
        command.envs(
            ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"].map(|name| (name, threads.to_string())),
        );
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let child = child.map_err(|error| format!("cannot run {:?}: {error}", self.command[0]))?;
        let mut process = Process { child, threads, greeting: String::new() };
        process.greeting = process.read_line()?;
        self.processes.push(process);
        Ok(self.processes.last_mut().expect("it was just added"))
    }
}

impl Timer for Program<'_> {
    fn start_case(&mut self, m: usize, threads: usize) -> Result<Notes> {
        let divisor = ((self.row_us * m as f64 / LONGEST_US).ceil() as usize).next_power_of_two();
        if self.side != Side::Ours && threads == 1 && divisor > self.divisor {
            self.divisor = divisor;
            self.processes.clear();
        }
        let process = self.process(threads)?;
        let (outputs, detail) = (process.ask([m, threads, 0])?, process.greeting.clone());
        let checked = *self.shapes().last().ok_or("no shapes")?;
        let error = self.job.weights.error(checked, &self.job.settings.x, &outputs);
        Ok(Notes { detail, error: Some(error), is_shortened: self.divisor > 1 })
    }

    fn round(&mut self, m: usize, threads: usize) -> Result<Vec<f64>> {
        let layers = layers_in_round(self.row_us * m as f64, self.copies());
        let mut times = self.process(threads)?.ask([m, threads, layers])?;
        for ((time, short), whole) in times.iter_mut().zip(self.shapes()).zip(&self.job.shapes) {
            *time *= whole.n as f64 / short.n as f64;
        }
        if threads == 1 {
            self.row_us = times.iter().sum::<f64>() / m as f64;
        }
        Ok(times)
    }
}

impl Process {
    fn ask(&mut self, [m, threads, layers]: [usize; 3]) -> Result<Vec<f64>> {
        #[cfg(target_os = "linux")]
        let _pinned = (threads == 1).then(|| super::pinned::Pinned::process(self.child.id()));
        let request = format!("{m} {threads} {layers}\n");
        self.child.stdin.as_mut().ok_or("no pipe")?.write_all(request.as_bytes())?;
        let line = self.read_line()?;
        self.wait_until_idle();
        line.split_whitespace().map(|number| Ok(number.parse()?)).collect()
    }

    /// A side prints one line and then waits, so no more than that is buffered.
    fn read_line(&mut self) -> Result<String> {
        let output = BufReader::new(self.child.stdout.as_mut().ok_or("no pipe")?);
        Ok(output.lines().next().ok_or("a side ended early")??)
    }

    /// Threads that spin after their last product would slow the next side.
    fn wait_until_idle(&self) {
        const LONGEST_SPIN: Duration = Duration::from_millis(100);
        let is_running = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| stat.contains(") R "))
        };
        let (tasks, start) = (format!("/proc/{}/task", self.child.id()), Instant::now());
        while start.elapsed() < LONGEST_SPIN
            && fs::read_dir(&tasks).map_or(true, |tasks| tasks.flatten().any(is_running))
        {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

impl Drop for Process {
    /// Its input ends, and so does it: its memory is free before the next one starts.
    fn drop(&mut self) {
        self.child.wait().ok();
    }
}
