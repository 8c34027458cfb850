//! The tuner's side: starts a worker, watches it, and starts another after a failure.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nibblesmith_dsl::variant::Isa;

use super::protocol::{CheckSetup, Footprint, Reply, Request, TimeSetup};
use crate::candidate::{Candidate, FailureKind};
use crate::shape::Shape;

/// The silence that counts as a hang, beyond the time that the work may take.
const PATIENCE: Duration = Duration::from_secs(10);
/// Multiply-adds a second of an unoptimized kernel on a busy machine.
const SLOWEST_RATE: f64 = 2e7;

/// Runs candidates of one kernel and instruction set. An error that is a
/// [`Failure`](crate::candidate::Failure) is the candidate's, and leaves this usable.
pub struct Worker {
    isa: Isa,
    setup: Request,
    process: Option<Process>,
}

impl Worker {
    pub fn for_checks(isa: Isa, setup: CheckSetup) -> Self {
        Self { isa, setup: Request::SetUpChecks(setup), process: None }
    }

    pub fn for_timing(isa: Isa, setup: TimeSetup) -> Result<(Self, Footprint)> {
        let setup = Request::SetUpTiming(setup);
        let (process, Reply::Packed(footprint)) = Process::start(isa, &setup)? else {
            bail!("the worker did not pack the weights");
        };
        Ok((Self { isa, setup, process: Some(process) }, footprint))
    }

    /// Succeeds if the candidate equals the reference.
    pub fn check(&mut self, candidate: &Candidate) -> Result<()> {
        let Request::SetUpChecks(setup) = &self.setup else { bail!("this worker cannot check") };
        let work: f64 = setup.shapes.iter().map(|shape| shape.multiply_adds()).sum();
        let limit = time_limit((work + SLOWEST_RATE) * setup.threads.len() as f64);
        let (variant, code) = (candidate.variant.to_string(), candidate.code.clone()?);
        self.ask(&Request::Check { variant, code }, limit).map(drop)
    }

    /// Microseconds a call, over calls that last about `length` together.
    pub fn time(
        &mut self,
        candidate: &Candidate,
        shape: Shape,
        threads: usize,
        length: Duration,
    ) -> Result<f64> {
        let (variant, code) = (candidate.variant.to_string(), candidate.code.clone()?);
        let request = Request::Time { variant, code, m: shape.m, threads, length };
        match self.ask(&request, time_limit(2.0 * shape.multiply_adds()))? {
            Reply::Microseconds(time) => Ok(time),
            _ => bail!("the worker did not give a time"),
        }
    }

    fn ask(&mut self, request: &Request, limit: Duration) -> Result<Reply> {
        let mut process = match self.process.take() {
            Some(process) => process,
            None => Process::start(self.isa, &self.setup)?.0,
        };
        // An error drops the process: a bad candidate may have damaged its memory.
        let reply = process.exchange(request, limit)?;
        self.process = Some(process);
        Ok(reply)
    }
}

fn time_limit(multiply_adds: f64) -> Duration {
    PATIENCE + Duration::from_secs_f64(multiply_adds / SLOWEST_RATE)
}

struct Process {
    child: Child,
    requests: ChildStdin,
    replies: Receiver<String>,
    stderr: File,
}

impl Process {
    fn start(isa: Isa, setup: &Request) -> Result<(Self, Reply)> {
        let stderr = tempfile::tempfile().context("cannot create a temporary file")?;
        let mut child = Command::new(std::env::current_exe()?)
            .arg("worker")
            // The driver's own stages must use the candidates' set too.
            .env("NIBBLESMITH_ISA", isa.name())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr.try_clone()?)
            .spawn()
            .context("cannot start a worker")?;
        let (requests, stdout) =
            child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(stdout)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        let mut process = Self { child, requests, replies, stderr };
        // No candidate has run yet, so this must not pass for a candidate's failure.
        let reply = process.exchange(setup, Duration::MAX);
        let reply = reply.map_err(|error| anyhow!("cannot set up a worker: {error:#}"))?;
        Ok((process, reply))
    }

    fn exchange(&mut self, request: &Request, limit: Duration) -> Result<Reply> {
        let line = serde_json::to_string(request)? + "\n";
        // A dead worker shows below, as the end of its replies.
        let _ = self.requests.write_all(line.as_bytes());
        match self.replies.recv_timeout(limit).map(|line| serde_json::from_str(&line)) {
            Ok(Ok(Reply::Failed(failure))) => Err(failure.into()),
            Ok(Ok(Reply::Error(message))) => Err(anyhow!(message)),
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(error)) => {
                bail!(FailureKind::Crash.because(format!("a garbled reply: {error}")))
            }
            Err(RecvTimeoutError::Timeout) => {
                bail!(FailureKind::Hang.because(format!("no answer in {} s", limit.as_secs())))
            }
            Err(RecvTimeoutError::Disconnected) => {
                let status = self.child.wait()?;
                let mut last_words = Vec::new();
                self.stderr.rewind()?;
                self.stderr.read_to_end(&mut last_words)?;
                let detail = format!("{status}\n{}", String::from_utf8_lossy(&last_words));
                bail!(FailureKind::Crash.because(detail.trim_end()))
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if it is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
