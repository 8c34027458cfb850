//! The threads that share a call's tasks: our own, or those of the user's pool.

#[cfg_attr(not(target_os = "linux"), path = "no_affinity.rs")]
mod affinity;
mod team;
mod workers;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::error::ensure;
use super::plain::Plain;
use crate::Result;
use team::USERS_SHARE;
pub(crate) use team::{SPINNING_SHARE, Team, Work};
use workers::Workers;

pub(crate) const MAX_THREADS: usize = 1024;

static SHARED: OnceLock<Arc<Pool>> = OnceLock::new();

/// Called once by each thread that takes part, with its index.
type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// What [`use_pool`] takes.
pub type UserPool = dyn Fn(usize, &(dyn Fn() + Sync)) + Send + Sync;

/// Runs all work on a pool of yours, such as rayon's, in place of the shared threads, which are then
/// never started. That includes packing and quantizing, and every context but those of
/// [`Context::with_threads`](crate::Context::with_threads).
///
/// `run(copies, job)` should call `job` on that many threads at once, which is at most `threads`.
/// The copies never wait for each other, and results are right however many of them it makes. So
/// calls may come from the pool's own tasks.
///
/// ```standalone_crate
/// use rayon::prelude::*;
///
/// // The pool that each call is made in, or else rayon's global one.
/// nibblesmith::use_pool(rayon::current_num_threads(), |copies, job| {
///     (0..copies).into_par_iter().for_each(|_| job());
/// })?;
/// # Ok::<(), nibblesmith::Error>(())
/// ```
///
/// # Errors
/// Unless `threads` is from 1 to 1024 and this comes before any other use of the shared threads.
pub fn use_pool(
    threads: usize,
    run: impl Fn(usize, &(dyn Fn() + Sync)) + Send + Sync + 'static,
) -> Result<()> {
    ensure!(
        (1..=MAX_THREADS).contains(&threads),
        "a pool has 1 to {MAX_THREADS} threads, not {threads}"
    );
    ensure!(
        SHARED.set(Arc::new(Pool::of_user(threads, Box::new(run), USERS_SHARE))).is_ok(),
        "the shared pool is already chosen; call `use_pool` once, before anything is packed, \
         quantized or multiplied, and before `Context::new`"
    );
    Ok(())
}

pub(crate) struct Pool {
    threads: usize,
    runner: Runner,
    /// The least work for each thread of a team.
    share: Work,
}

enum Runner {
    Own(Box<Workers>),
    Users(Box<UserPool>),
}

impl Pool {
    /// A pool in which `threads` compute, the caller among them; fewer if the system refuses.
    pub fn new(threads: usize) -> Self {
        let workers = Workers::new(threads.saturating_sub(1));
        Self {
            threads: workers.count() + 1,
            runner: Runner::Own(Box::new(workers)),
            share: SPINNING_SHARE,
        }
    }

    pub fn of_user(threads: usize, run: Box<UserPool>, share: Work) -> Self {
        Self { threads, runner: Runner::Users(run), share }
    }

    /// The pool of plain calls.
    pub fn global() -> &'static Arc<Self> {
        // Packing reports a bad setting, and nothing is multiplied before it is packed.
        SHARED.get_or_init(|| {
            Arc::new(Self::new(crate::sys::settings::default_threads().unwrap_or(1)))
        })
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// [`Team::for_each`] with all threads, for tasks that are each worth waking one.
    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize, usize) + Sync)) {
        Team { pool: self, threads: self.threads }.for_each(count, task);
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

    /// For a task whose elements lie within `range`, but among those of others.
    pub fn pointer(&self, range: Range<usize>) -> *mut T {
        assert!(range.start <= range.end && range.end <= self.len);
        self.start.wrapping_add(range.start)
    }

    /// The same memory. Parts of the two must not overlap either.
    pub fn as_bytes(&self) -> Disjoint<'a, u8>
    where
        T: Plain,
    {
        Disjoint { start: self.start.cast(), len: self.len * size_of::<T>(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that is in use overlaps `range`.
    pub unsafe fn part(&self, range: Range<usize>) -> &'a mut [T] {
        // SAFETY: the range is in bounds, and the caller vouches that it is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(range.clone()), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Barrier;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;
    use std::thread;

    use super::workers::SPIN;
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
    fn a_small_job_runs_only_on_the_threads_of_its_team() {
        let pool = Pool::new(20);
        for threads in [20, 1, 2, 19, 3].repeat(10) {
            let runs: Vec<AtomicUsize> = (0..77).map(|_| AtomicUsize::new(0)).collect();
            Team { pool: &pool, threads }.for_each(runs.len(), &|thread, index| {
                assert!(thread < threads);
                runs[index].fetch_add(1, Relaxed);
                thread::yield_now();
            });
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_team_grows_with_its_work() {
        for pool in [Pool::new(5), Pool::of_user(5, Box::new(|_, job| job()), USERS_SHARE)] {
            assert_eq!([Work(1e3), Work(1e9)].map(|work| pool.team(work).threads()), [1, 5]);
        }
    }

    #[test]
    fn sleeping_workers_wake_and_a_panic_reaches_the_caller_with_its_payload() {
        let (pool, barrier) = (Pool::new(2), Barrier::new(2));
        for victim in [1, 0, 2] {
            thread::sleep(10 * SPIN);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                pool.for_each(2, &|thread, _| {
                    barrier.wait();
                    assert!(thread != victim, "thread {thread} failed");
                });
            }));
            let message = outcome.err().map(|panic| *panic.downcast::<String>().unwrap());
            assert_eq!(message, (victim < 2).then(|| format!("thread {victim} failed")));
        }
    }
}
