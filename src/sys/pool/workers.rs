//! Threads that spin briefly after a job, then sleep. A matmul can be over in microseconds,
//! which is less than a work-stealing pool takes to hand it out.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Job;
use super::affinity::{Affinity, current_processor};

/// Long enough to bridge the gap between two layers of a model.
pub(super) const SPIN: Duration = Duration::from_micros(200);

// The state word: a job's serial number, whether workers may still join it, and how many have.
const SERIAL: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const JOINED: u64 = OPEN - 1;

type Panic = Box<dyn Any + Send>;

pub(super) struct Workers {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
    busy: AtomicBool,
    /// A fork copies the handles, but not their threads.
    process: u32,
}

/// Alone in a pair of cache lines, since every worker polls it.
#[derive(Default)]
#[repr(align(128))]
struct Shared {
    state: AtomicU64,
    /// Points to a `Job`, which lives while the state is open or any worker has joined.
    job: AtomicPtr<()>,
    /// Where the job's caller runs.
    processor: AtomicUsize,
    /// Whether `panics` has any, which spares the caller its lock.
    panicked: AtomicBool,
    /// What the job's workers panicked with, the earliest first.
    panics: Mutex<Vec<Panic>>,
    stop: AtomicBool,
    /// One for each worker.
    beds: Box<[Mutex<Bed>]>,
}

#[derive(Default)]
struct Bed {
    is_asleep: bool,
    /// The affinity that the worker gets back when it runs.
    affinity: Option<Affinity>,
}

impl Workers {
    /// Starts `count` threads; fewer if the system refuses.
    pub fn new(count: usize) -> Self {
        let beds = (0..count).map(|_| Mutex::default()).collect();
        let shared = Arc::new(Shared { beds, ..Shared::default() });
        let spawn = |index| {
            let shared = shared.clone();
            thread::Builder::new()
                .name(format!("nibblesmith-{}", index + 1))
                .spawn(move || shared.serve(index))
                .ok()
        };
        Self {
            handles: (0..count).map_while(spawn).collect(),
            shared,
            busy: AtomicBool::new(false),
            process: process(),
        }
    }

    pub fn count(&self) -> usize {
        self.handles.len()
    }

    /// Runs `job` on this thread, and on the workers that come in time, of which it wakes `wanted`.
    /// None come while they are busy with another caller, nor in a forked process.
    ///
    /// A panic in the job goes on in the caller, with its own payload, once every worker has left.
    pub fn run(&self, wanted: usize, job: Job) {
        if self.process != process() || self.busy.swap(true, Acquire) {
            return job(0);
        }
        let (shared, processor) = (&*self.shared, current_processor());
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.processor.store(processor.unwrap_or_default(), Relaxed);
        shared.state.fetch_add(SERIAL + OPEN, Release);
        let own = catch_unwind(AssertUnwindSafe(|| {
            self.wake(wanted, processor);
            job(0);
        }));
        let workers = self.close();
        if let Some(panic) = own.err().or(workers) {
            resume_unwind(panic);
        }
    }

    /// Keeps them off the caller's `processor`.
    fn wake(&self, wanted: usize, processor: Option<usize>) {
        let woken = wanted.min(self.count());
        for (index, handle) in self.handles[..woken].iter().enumerate() {
            let mut bed = self.shared.bed(index);
            if std::mem::take(&mut bed.is_asleep) {
                bed.affinity =
                    processor.and_then(|own| Affinity::narrow(handle, own, [index, woken]));
                drop(bed);
                handle.thread().unpark();
            }
        }
    }

    /// Ends a job, so that no worker holds it afterwards. Returns the first panic of a worker.
    fn close(&self) -> Option<Panic> {
        let Self { shared, busy, .. } = self;
        // Workers that wake too late are not waited for.
        shared.state.fetch_and(!OPEN, Relaxed);
        let mut spins = 0;
        while shared.state.load(Acquire) & JOINED != 0 {
            relax(&mut spins);
        }
        let panicked = shared.panicked.load(Relaxed) && shared.panicked.swap(false, Relaxed);
        let panics = if panicked { std::mem::take(&mut *shared.panics()) } else { Vec::new() };
        busy.store(false, Release);
        panics.into_iter().next()
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let (mut served, mut idle_since, mut spins) = (0, Instant::now(), 0);
        while !self.stop.load(Relaxed) {
            let state = self.state.load(Relaxed);
            if state & OPEN == 0 || state / SERIAL == served {
                if relax(&mut spins) && idle_since.elapsed() > SPIN {
                    self.sleep(index, state);
                    idle_since = Instant::now();
                }
            } else if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_ok() {
                // SAFETY: this worker joined while the job was open, so `close` keeps the
                // caller, and with it the job, waiting until it leaves.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                let is_in_the_way = current_processor() == Some(self.processor.load(Relaxed));
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(index + 1))) {
                    self.panics().push(panic);
                    self.panicked.store(true, Relaxed);
                }
                self.state.fetch_sub(1, Release);
                if is_in_the_way {
                    // The next job wakes it on another processor.
                    self.sleep(index, state);
                }
                (served, idle_since, spins) = (state / SERIAL, Instant::now(), 0);
            }
        }
    }

    /// Until the job after that of `state`.
    fn sleep(&self, index: usize, state: u64) {
        self.bed(index).is_asleep = true;
        // A caller that found the bed empty had opened its job before.
        if self.state.load(Relaxed) / SERIAL == state / SERIAL {
            thread::park();
        }
        let bed = std::mem::take(&mut *self.bed(index));
        bed.affinity.into_iter().for_each(Affinity::restore);
    }

    fn panics(&self) -> MutexGuard<'_, Vec<Panic>> {
        self.panics.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn bed(&self, index: usize) -> MutexGuard<'_, Bed> {
        self.beds[index].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn process() -> u32 {
    // Only Unix forks, and WebAssembly has no such number.
    if cfg!(unix) { std::process::id() } else { 0 }
}

/// Waits a moment. Now and then it offers the processor to other threads, and says so.
fn relax(spins: &mut u32) -> bool {
    *spins = (*spins + 1) % 512;
    if *spins == 0 {
        thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    *spins == 0
}

impl Drop for Workers {
    fn drop(&mut self) {
        if self.process != process() {
            return self.handles.drain(..).for_each(std::mem::forget);
        }
        self.shared.stop.store(true, Relaxed);
        for handle in self.handles.drain(..) {
            handle.thread().unpark();
            // Workers catch their jobs' panics, so there is no error to pass on.
            handle.join().ok();
        }
    }
}
