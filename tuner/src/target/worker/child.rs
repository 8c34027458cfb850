//! The worker's side: answers requests until its input ends.

use std::sync::mpsc;
use std::time::Duration;
use std::{io, process, thread};

use anyhow::{Context, Result};

use super::checker::Checker;
use super::protocol::{Reply, Request, Sample};
use super::timer::Timer;
use crate::base::console;
use crate::target::candidate::{Code, Failure};
use crate::target::gpu::{self, OpenDevice};

#[derive(Default)]
struct State {
    checker: Option<Checker>,
    timer: Option<Timer>,
    gpu: Option<Box<dyn OpenDevice>>,
}

pub fn serve() -> Result<()> {
    let (sender, requests) = mpsc::channel();
    // On a thread of its own, so that a hung candidate does not outlive a killed tuner.
    thread::spawn(move || {
        let _ = io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        process::exit(0)
    });
    let mut state = State::default();
    for line in requests {
        let reply = state.answer(serde_json::from_str(&line)?).unwrap_or_else(|error| match error
            .downcast::<Failure>(
        ) {
            Ok(failure) => Reply::Failed(failure),
            Err(error) => Reply::Error(format!("{error:#}")),
        });
        console::print_json(&reply)?;
    }
    Ok(())
}

impl State {
    fn answer(&mut self, request: Request) -> Result<Reply> {
        Ok(match request {
            Request::OpenGpu(setup) => {
                self.gpu = Some(gpu::open(setup)?);
                Reply::Done
            }
            Request::Compile(cubins, trial) => {
                cubins.compile_ahead(&trial).map(|()| Reply::Done)?
            }
            Request::Attempt(trial) => self.gpu()?.check(&trial).map(|()| Reply::Done)?,
            Request::Peaks => Reply::Peaks(self.gpu()?.peaks()?),
            Request::Copy { bytes } => {
                Reply::GigabytesPerSecond(self.gpu()?.copy_bandwidth(bytes)?)
            }
            Request::SetUpTiming(setup) if self.gpu.is_some() => {
                Reply::Packed(self.gpu()?.set_up_timing(&setup)?)
            }
            Request::Time { variant, code: Code::Gpu, m, length, .. } => {
                Reply::Timed(self.gpu()?.sample(&variant, m, length)?)
            }
            Request::SetUpChecks(setup) => {
                self.checker = Some(Checker::new(setup)?);
                Reply::Done
            }
            Request::SetUpTiming(setup) => {
                Reply::Packed(self.timer.insert(Timer::new(&setup)?).footprint())
            }
            Request::Check { variant, code } => {
                self.checker.as_mut().context("checks were not set up")?.check(&variant, &code)?;
                Reply::Done
            }
            Request::Time { variant, code, m, threads, length } => {
                let timer = self.timer.as_mut().context("timing was not set up")?;
                let microseconds = timer.sample(&variant, &code, m, threads, length)?;
                Reply::Timed(Sample { microseconds, preparing: Duration::ZERO })
            }
        })
    }

    fn gpu(&mut self) -> Result<&mut Box<dyn OpenDevice>> {
        self.gpu.as_mut().context("no GPU was opened")
    }
}
