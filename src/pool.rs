//! Threads that spin briefly after a job, then sleep. A matmul can be over in microseconds,
//! which is less than a work-stealing pool takes to hand it out.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub(crate) const MAX_THREADS: usize = 1024;

/// Long enough to bridge the gap between two layers of a model.
const SPIN: Duration = Duration::from_micros(200);

// The state word: a job's serial number, whether workers may still join it, and how many have.
const SERIAL: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const JOINED: u64 = OPEN - 1;

/// Called once by each thread that takes part, with its index. The caller's is 0.
type Job<'a> = &'a (dyn Fn(usize) + Sync);

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    busy: AtomicBool,
}

#[derive(Default)]
struct Shared {
    state: AtomicU64,
    /// Points to a `Job`, which lives while the state is open or any worker has joined.
    job: AtomicPtr<()>,
    panicked: AtomicBool,
    stop: AtomicBool,
}

impl Pool {
    /// A pool in which `threads` compute, the caller among them; fewer if the system refuses.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared::default());
        let spawn = |index| {
            let shared = shared.clone();
            thread::Builder::new()
                .name(format!("nibblesmith-{index}"))
                .spawn(move || shared.serve(index))
                .ok()
        };
        Self {
            workers: (1..threads).map_while(spawn).collect(),
            shared,
            busy: AtomicBool::new(false),
        }
    }

    /// The pool of plain calls.
    pub fn global() -> &'static Arc<Self> {
        // Packing reports a bad setting, and nothing is multiplied before it is packed.
        static POOL: LazyLock<Arc<Pool>> =
            LazyLock::new(|| Arc::new(Pool::new(crate::settings::default_threads().unwrap_or(1))));
        &POOL
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task(thread, index)` once for every index below `count`. If the pool is busy with
    /// another caller, all of them run on this thread.
    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize, usize) + Sync)) {
        let next = AtomicUsize::new(0);
        let job = |thread| {
            while let index = next.fetch_add(1, Relaxed)
                && index < count
            {
                task(thread, index);
            }
        };
        if count < 2 || self.workers.is_empty() || self.busy.swap(true, Acquire) {
            return job(0);
        }
        let job: Job = &job;
        self.shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.shared.state.fetch_add(SERIAL + OPEN, Release);
        let _close = Close(self);
        self.workers.iter().take(count - 1).for_each(|worker| worker.thread().unpark());
        job(0);
    }
}

/// Ends a job, also on a panic: no worker holds it afterwards.
struct Close<'a>(&'a Pool);

impl Drop for Close<'_> {
    fn drop(&mut self) {
        let Pool { shared, busy, .. } = self.0;
        // Workers that wake too late are not waited for.
        shared.state.fetch_and(!OPEN, Relaxed);
        let mut spins = 0;
        while shared.state.load(Acquire) & JOINED != 0 {
            relax(&mut spins);
        }
        let panicked = shared.panicked.swap(false, Relaxed);
        busy.store(false, Release);
        assert!(!panicked || thread::panicking(), "a worker thread panicked");
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let (mut served, mut idle_since, mut spins) = (0, Instant::now(), 0);
        while !self.stop.load(Relaxed) {
            let state = self.state.load(Relaxed);
            if state & OPEN == 0 || state / SERIAL == served {
                if relax(&mut spins) && idle_since.elapsed() > SPIN {
                    thread::park();
                    // A wake-up left over from a job that was served is no reason to spin again.
                    if self.state.load(Relaxed) / SERIAL != state / SERIAL {
                        idle_since = Instant::now();
                    }
                }
            } else if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_ok() {
                // SAFETY: this worker joined while the job was open, so `Close` keeps the
                // caller, and with it the job, waiting until it leaves.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                if catch_unwind(AssertUnwindSafe(|| job(index))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                self.state.fetch_sub(1, Release);
                (served, idle_since, spins) = (state / SERIAL, Instant::now(), 0);
            }
        }
    }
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

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their jobs' panics, so there is no error to pass on.
            worker.join().ok();
        }
    }
}

/// A slice of which several tasks write parts at once.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it hands out only exclusive parts, as `chunks_mut` does.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that is in use overlaps `range`.
    pub unsafe fn part(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller vouches that it is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_task_runs_once_whoever_else_calls() {
        let pool = Pool::new(3);
        let caller = || {
            for count in (0..300).map(|round| round % 17) {
                let runs: Vec<AtomicUsize> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                pool.for_each(count, &|_, index| _ = runs[index].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| [scope.spawn(caller), scope.spawn(caller)].map(drop));
    }

    #[test]
    fn sleeping_workers_wake_and_a_panic_reaches_the_caller() {
        let (pool, barrier) = (Pool::new(2), Barrier::new(2));
        for victim in [1, 0, 2] {
            thread::sleep(10 * SPIN);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                pool.for_each(2, &|thread, _| {
                    barrier.wait();
                    assert_ne!(thread, victim);
                });
            }));
            assert_eq!(outcome.is_err(), victim < 2);
        }
    }
}
