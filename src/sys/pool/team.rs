//! How many threads a job is worth, and how they share its tasks.

use std::iter::Sum;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Pool, Runner};

/// The least work that pays for handing it to a thread: to one that spins, in our pool or in
/// another, and to one that may be asleep. Most of the first is cache lines that move between cores
/// which share no cache.
pub(crate) const SPINNING_SHARE: Work = Work(3.5e3);
pub(super) const USERS_SHARE: Work = Work(25e3);
/// Threads beyond this number share their queues of tasks.
const QUEUES: usize = 16;

/// The nanoseconds that a job would take on one fast core. An estimate that is too low is the
/// safer one: it leaves threads unused, but makes nothing slower than one thread would be.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) struct Work(pub(super) f32);

impl Work {
    /// A build with debug assertions is taken to be unoptimized.
    pub fn nanoseconds(optimized: f32) -> Self {
        Self(if cfg!(debug_assertions) { 50.0 * optimized } else { optimized })
    }

    /// For two kinds of work that a core does at the same time.
    pub fn max(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }

    /// How many times it holds `other`.
    pub(super) fn count(self, other: Self) -> usize {
        (self.0 / other.0) as usize
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        Self(parts.map(|part| part.0).sum())
    }
}

/// The first few threads of a pool. The caller is one of them.
#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    pub(super) pool: &'a Pool,
    pub(super) threads: usize,
}

/// How many tasks were taken from one queue, alone in a pair of cache lines.
#[repr(align(128))]
struct Queue(AtomicUsize);

impl Pool {
    /// The threads that finish `work` sooner than fewer would.
    #[inline]
    pub fn team(&self, work: Work) -> Team<'_> {
        let wanted = Team { pool: self, threads: self.threads }.part(work);
        let Runner::Own(workers) = &self.runner else { return wanted };
        Team { threads: 1 + workers.available(wanted.threads - 1, work), ..wanted }
    }
}

impl Team<'_> {
    pub fn threads(self) -> usize {
        self.threads
    }

    /// Those of its threads that a smaller stage of its job is worth.
    pub fn part(self, work: Work) -> Self {
        Self { threads: work.count(self.pool.share).clamp(1, self.threads), ..self }
    }

    /// Calls `task(thread, index)` once for every index below `count`. `thread` is below
    /// [`threads`](Self::threads), and no two tasks that run at once have the same.
    ///
    /// Tasks are dealt out in turn, so a thread finds in its caches what it had in the last such
    /// job. A thread that has run its own takes those that the others have left.
    pub fn for_each(self, count: usize, task: &(dyn Fn(usize, usize) + Sync)) {
        let copies = count.min(self.threads);
        if copies < 2 {
            return (0..count).for_each(|index| task(0, index));
        }
        let queues = [const { Queue(AtomicUsize::new(0)) }; QUEUES];
        let queues = &queues[..copies.min(QUEUES)];
        let job = move |thread: usize| {
            for first in (thread..thread + queues.len()).map(|queue| queue % queues.len()) {
                let (Queue(taken), index) = (&queues[first], |taken| first + taken * queues.len());
                // Looking first leaves the line of an empty queue in its owner's cache.
                while (first == thread || index(taken.load(Relaxed)) < count)
                    && let index = index(taken.fetch_add(1, Relaxed))
                    && index < count
                {
                    task(thread, index);
                }
            }
        };
        match &self.pool.runner {
            Runner::Own(workers) => workers.run(copies - 1, &job),
            Runner::Users(run) => {
                // Copies are numbered here, since one thread may start a second inside the first.
                let started = AtomicUsize::new(0);
                run(copies, &|| match started.fetch_add(1, Relaxed) {
                    copy if copy < copies => job(copy),
                    _ => {}
                });
                job(0);
            }
        }
    }
}
