//! The worker's side: answers requests until its input ends.

use std::sync::mpsc;
use std::{io, process, thread};

use anyhow::{Context, Result};

use super::checker::Checker;
use super::protocol::{Reply, Request};
use super::timer::Timer;
use crate::candidate::Failure;
use crate::console;

#[derive(Default)]
struct State {
    checker: Option<Checker>,
    timer: Option<Timer>,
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
                Reply::Microseconds(timer.sample(&variant, &code, m, threads, length)?)
            }
        })
    }
}
