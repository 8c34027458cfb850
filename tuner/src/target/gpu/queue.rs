//! Runs many trials: each core compiles a program, then borrows a worker with the device open.

use std::collections::HashMap;
use std::sync::{Mutex, mpsc};
use std::thread;

use anyhow::Result;

use super::{Cubins, Gpu, Trial};
use crate::base::{console, machine};
use crate::target::candidate::{Failure, FailureKind};
use crate::target::worker::Worker;

/// Calls `report` with the index and the outcome of each trial, until that or the device fails.
pub fn run(
    gpu: &Gpu,
    cubins: Option<&Cubins>,
    trials: &[Trial],
    mut report: impl FnMut(usize, Result<(), Failure>) -> Result<()>,
) -> Result<()> {
    let jobs = Mutex::new(by_program(trials).into_iter());
    let cores = machine::cores();
    let (give_back, idle) = mpsc::channel();
    for _ in 0..gpu.most_workers.min(cores) {
        give_back.send(Worker::for_gpu(gpu, cubins)).expect("the receiver is here");
    }
    let idle = Mutex::new(idle);
    let next_job = || jobs.lock().expect("nothing panics with it").next();
    let borrow =
        || idle.lock().expect("nothing panics with it").recv().expect("the sender is here");

    let work = |outcomes: mpsc::Sender<(usize, Result<()>)>| {
        let mut compiler = Worker::for_compiling();
        while let Some(job) = next_job() {
            let compiled =
                cubins.map_or(Ok(()), |cubins| compiler.compile(cubins, &trials[job[0]]));
            // What a program's other trials would only repeat.
            let mut shared: Option<Failure> = match compiled.map_err(anyhow::Error::downcast) {
                Ok(()) => None,
                Err(Ok(failure)) => Some(failure),
                Err(Err(error)) => return drop(outcomes.send((job[0], Err(error)))),
            };
            let mut worker = borrow();
            let is_heard = job.into_iter().all(|index| {
                let outcome = shared
                    .clone()
                    .map_or_else(|| worker.attempt(&trials[index]), |failure| Err(failure.into()));
                let failure =
                    outcome.as_ref().err().and_then(|error| error.downcast_ref::<Failure>());
                let is_shared = |failure: &&Failure| {
                    !matches!(failure.kind, FailureKind::Wrong | FailureKind::Crash)
                };
                shared = failure.filter(is_shared).cloned();
                outcomes.send((index, outcome)).is_ok()
            });
            give_back.send(worker).expect("the receiver outlives the threads");
            if !is_heard {
                return;
            }
        }
    };

    let bar = console::progress("checking", trials.len() as u64);
    thread::scope(|scope| {
        let (sender, outcomes) = mpsc::channel();
        for sender in vec![sender; cores] {
            scope.spawn(|| work(sender));
        }
        outcomes.into_iter().try_for_each(|(index, outcome)| {
            bar.set_message(trials[index].to_string());
            bar.inc(1);
            match outcome {
                Ok(()) => report(index, Ok(())),
                Err(error) => bar.suspend(|| report(index, Err(error.downcast()?))),
            }
        })
    })
}

/// The indices of the trials of each program, in the order of the first.
fn by_program(trials: &[Trial]) -> Vec<Vec<usize>> {
    let mut jobs: HashMap<String, Vec<usize>> = HashMap::new();
    for (index, trial) in trials.iter().enumerate() {
        jobs.entry(trial.program()).or_default().push(index);
    }
    let mut jobs: Vec<_> = jobs.into_values().collect();
    jobs.sort();
    jobs
}
