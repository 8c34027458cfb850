//! The tuner's side: starts a worker, watches it, and starts another after a failure.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nibblesmith_dsl::cpu::variant::Isa;

use super::protocol::{CheckSetup, Footprint, GpuSetup, Reply, Request, Sample, TimeSetup};
use crate::base::machine::clock::{self, OutOfTime};
use crate::problem::shape::Shape;
use crate::target::candidate::{Candidate, Failure, FailureKind};
use crate::target::gpu::{Check, Cubins, Gpu, Trial};

/// The silence that counts as a hang.
#[derive(Clone, Copy)]
struct Patience {
    /// Seconds beyond the time that the work may take.
    seconds: f64,
    /// The fewest multiply-adds a second that a working kernel does.
    rate: f64,
}

/// An unoptimized kernel on a busy machine.
const CPU: Patience = Patience { seconds: 10.0, rate: 2e7 };
/// A GPU's driver may compile first.
const GPU: Patience = Patience { seconds: 20.0, rate: 1e10 };
const SOFTWARE_GPU: Patience = Patience { seconds: 120.0, rate: 1e6 };
const COMPILER: Patience = Patience { seconds: 300.0, rate: f64::INFINITY };
/// Weights that are packed, or outputs that are looked at, in a second.
const HOST_RATE: f64 = 1e7;

/// Runs candidates of one instruction set or GPU. An error that is a [`Failure`] is the
/// candidate's, and leaves this usable.
pub struct Worker {
    isa: Option<Isa>,
    patience: Patience,
    /// What a new process is told first.
    setup: Vec<Request>,
    process: Option<Process>,
}

impl Worker {
    pub fn for_cpu(isa: Isa) -> Self {
        Self { isa: Some(isa), patience: CPU, setup: Vec::new(), process: None }
    }

    pub fn for_checks(isa: Isa, setup: CheckSetup) -> Self {
        Self { setup: vec![Request::SetUpChecks(setup)], ..Self::for_cpu(isa) }
    }

    pub fn for_compiling() -> Self {
        Self { isa: None, patience: COMPILER, setup: Vec::new(), process: None }
    }

    pub fn for_gpu(gpu: &Gpu, cubins: Option<&Cubins>) -> Self {
        let setup = GpuSetup { backend: gpu.backend(), index: gpu.index, cubins: cubins.cloned() };
        let patience = if gpu.software { SOFTWARE_GPU } else { GPU };
        Self { isa: None, patience, setup: vec![Request::OpenGpu(setup)], process: None }
    }

    /// The id of its process, if one is running.
    pub fn id(&self) -> Option<u32> {
        self.process.as_ref().map(|process| process.child.id())
    }

    /// Takes these weights in place of any earlier ones.
    pub fn load_weights(&mut self, setup: TimeSetup) -> Result<Footprint> {
        self.setup.retain(|request| !matches!(request, Request::SetUpTiming(_)));
        let request = Request::SetUpTiming(setup.into());
        let Reply::Packed(footprint) = self.process()?.set_up(&request)? else {
            bail!("the worker did not pack the weights");
        };
        self.setup.push(request);
        Ok(footprint)
    }

    /// Succeeds if the candidate equals the reference.
    pub fn check(&mut self, candidate: &Candidate) -> Result<()> {
        let [Request::SetUpChecks(setup)] = &self.setup[..] else {
            bail!("this worker cannot check")
        };
        let work: f64 = setup.sizes.iter().map(|size| size.shape().multiply_adds()).sum();
        let limit = self.patience.limit((work + CPU.rate) * setup.threads.len() as f64);
        let (variant, code) = (candidate.variant.to_string(), candidate.code.clone()?);
        self.ask(&Request::Check { variant, code }, limit).map(drop)
    }

    pub fn compile(&mut self, cubins: &Cubins, trial: &Trial) -> Result<()> {
        self.ask(&Request::Compile(cubins.clone(), trial.clone()), self.patience.limit(0.0))
            .map(drop)
    }

    /// Succeeds if the GPU passes the trial.
    pub fn attempt(&mut self, trial: &Trial) -> Result<()> {
        let limit = match trial.kernel() {
            Some(trial) if trial.check == Check::Ragged => self.patience.limit(0.0),
            Some(trial) => {
                self.patience.limit(2.0 * trial.shape.multiply_adds()) + host_time(trial.shape)
            }
            // An operation's check compiles for itself.
            None => COMPILER.limit(0.0),
        };
        self.ask(&Request::Attempt(trial.clone()), limit).map(drop)
    }

    /// The GB/s that a GPU reads and writes when it copies this many bytes.
    pub fn copy_bandwidth(&mut self, bytes: usize) -> Result<f64> {
        match self.ask(&Request::Copy { bytes }, COMPILER.limit(0.0))? {
            Reply::GigabytesPerSecond(rate) => Ok(rate),
            _ => bail!("the worker did not give a bandwidth"),
        }
    }

    /// The GFLOP/s of a GPU's tensor cores in `bf16` and in `i8`, if its back end can use them.
    pub fn peaks(&mut self) -> Result<Option<[f64; 2]>> {
        match self.ask(&Request::Peaks, COMPILER.limit(0.0))? {
            Reply::Peaks(peaks) => Ok(peaks),
            _ => bail!("the worker did not give peaks"),
        }
    }

    /// One sample, over calls that last about `length` together.
    pub fn time(
        &mut self,
        candidate: &Candidate,
        shape: Shape,
        threads: usize,
        length: Duration,
    ) -> Result<Sample> {
        let (variant, code) = (candidate.variant.to_string(), candidate.code.clone()?);
        let request = Request::Time { variant, code, m: shape.m, threads, length };
        let limit = match self.isa {
            Some(_) => self.patience.limit(2.0 * shape.multiply_adds()),
            // The first sample also checks the variant, and finds how many calls to record.
            None => self.patience.limit(4.0 * shape.multiply_adds()) + host_time(shape),
        };
        match self.ask(&request, limit)? {
            Reply::Timed(sample) => Ok(sample),
            _ => bail!("the worker did not give a time"),
        }
    }

    fn ask(&mut self, request: &Request, limit: Duration) -> Result<Reply> {
        let reply = self.process()?.exchange(request, limit);
        // A bad candidate may have damaged the process's memory, unless it ran on a GPU and
        // ended. Opening a GPU again takes a second.
        let is_harmless = |failure: &Failure| {
            self.isa.is_none() && matches!(failure.kind, FailureKind::Wrong | FailureKind::Compile)
        };
        if reply.as_ref().is_err_and(|error| !error.downcast_ref().is_some_and(is_harmless)) {
            self.process = None;
        }
        reply
    }

    fn process(&mut self) -> Result<&mut Process> {
        let process = match self.process.take() {
            Some(process) => process,
            None => Process::start(self.isa, &self.setup)?,
        };
        Ok(self.process.insert(process))
    }
}

impl Patience {
    fn limit(self, multiply_adds: f64) -> Duration {
        Duration::from_secs_f64(self.seconds + multiply_adds / self.rate)
    }
}

fn host_time(Shape { m, n, k }: Shape) -> Duration {
    Duration::from_secs_f64((n as f64 * k as f64 + m as f64 * (n + k) as f64) / HOST_RATE)
}

struct Process {
    child: Child,
    requests: ChildStdin,
    replies: Receiver<String>,
    stderr: File,
}

impl Process {
    fn start(isa: Option<Isa>, setup: &[Request]) -> Result<Self> {
        let stderr = tempfile::tempfile().context("cannot create a temporary file")?;
        let mut child = Command::new(std::env::current_exe()?)
            .arg("worker")
            // The driver's own stages must use the candidates' set too.
            .envs(isa.map(|isa| ("NIBBLESMITH_ISA", isa.name())))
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
        setup.iter().try_for_each(|request| process.set_up(request).map(drop))?;
        Ok(process)
    }

    /// No candidate runs in this, so an error must not pass for a candidate's failure.
    fn set_up(&mut self, request: &Request) -> Result<Reply> {
        self.exchange(request, Duration::MAX).map_err(|error| match error.is::<OutOfTime>() {
            true => error,
            false => anyhow!("cannot set up a worker: {error:#}"),
        })
    }

    fn exchange(&mut self, request: &Request, limit: Duration) -> Result<Reply> {
        let line = serde_json::to_string(request)? + "\n";
        // A dead worker shows below, as the end of its replies.
        let _ = self.requests.write_all(line.as_bytes());
        let start = clock::now();
        // In short waits, since the system's timeouts run on while the tuner is stopped.
        let reply = loop {
            match self.replies.recv_timeout(clock::time_left()?.min(clock::TICK)) {
                Err(RecvTimeoutError::Timeout) if clock::now() - start < limit => {}
                reply => break reply,
            }
        };
        match reply.map(|line| serde_json::from_str(&line)) {
            Ok(Ok(Reply::Failed(failure))) => Err(failure.into()),
            Ok(Ok(Reply::Error(message))) => Err(anyhow!(message)),
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(error)) => {
                bail!(FailureKind::Crash.because(format!("a garbled reply: {error}")))
            }
            Err(RecvTimeoutError::Timeout) => {
                bail!(
                    self.failure(FailureKind::Hang, format!("no answer in {} s", limit.as_secs()))?
                )
            }
            Err(RecvTimeoutError::Disconnected) => {
                let status = self.child.wait()?;
                bail!(self.failure(FailureKind::Crash, status.to_string())?)
            }
        }
    }

    fn failure(&mut self, kind: FailureKind, symptom: String) -> Result<Failure> {
        let mut stderr = Vec::new();
        self.stderr.rewind()?;
        self.stderr.read_to_end(&mut stderr)?;
        let stderr = String::from_utf8_lossy(&stderr);
        let cause = cause(&stderr).map_or(String::new(), |cause| format!(": {cause}"));
        Ok(kind.because(format!("{symptom}{cause}\n{stderr}").trim_end()))
    }
}

/// What a process's standard error says of its end, in one line: its first panic, or its last words.
fn cause(stderr: &str) -> Option<String> {
    let Some(at) = stderr.find("panicked at ") else {
        return stderr.lines().rfind(|line| !line.trim().is_empty()).map(Into::into);
    };
    let is_message = |line: &&str| !line.starts_with("note: ") && *line != "stack backtrace:";
    Some(Vec::from_iter(stderr[at..].lines().take_while(is_message).take(5)).join(" "))
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if it is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
