//! Where a worker wakes. Linux may queue it behind the thread that woke it while other processors
//! idle, above all in virtual machines, and move it only milliseconds later. So a sleeper is
//! confined to processors of its own until it runs.

use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;

use libc::{CPU_COUNT, CPU_ISSET, CPU_SET, cpu_set_t, pthread_t};

/// The processors that a thread may run on.
pub(super) struct Affinity(cpu_set_t);

/// The processor that this thread is on.
pub(super) fn current_processor() -> Option<usize> {
    // SAFETY: it has no conditions.
    unsafe { libc::sched_getcpu() }.try_into().ok()
}

impl Affinity {
    /// Deals the processors of `worker`, except `taken`, out to `count` workers, and confines it to
    /// share number `index`. Returns what it had, if that changed.
    pub fn narrow(
        worker: &JoinHandle<()>,
        taken: usize,
        [index, count]: [usize; 2],
    ) -> Option<Self> {
        let (thread, mut all) = (worker.as_pthread_t() as pthread_t, Self::empty());
        // SAFETY: a thread with a handle has not been joined, and the size is that of the set.
        if unsafe { libc::pthread_getaffinity_np(thread, size_of::<cpu_set_t>(), &mut all.0) } != 0
        {
            return None;
        }
        let mut share = Self::empty();
        for processor in all.iter().filter(|&other| other != taken).skip(index).step_by(count) {
            // SAFETY: it is from another set, so it is in range.
            unsafe { CPU_SET(processor, &mut share.0) };
        }
        // SAFETY: as above. An empty share is refused.
        unsafe { share.apply(thread) }.then_some(all)
    }

    /// Gives it back to this thread.
    pub fn restore(self) {
        // SAFETY: this thread is running.
        unsafe { self.apply(libc::pthread_self()) };
    }

    fn empty() -> Self {
        // SAFETY: a set is plain bits.
        Self(unsafe { std::mem::zeroed() })
    }

    fn iter(&self) -> impl Iterator<Item = usize> {
        // SAFETY: these only read the set, and the last member comes before its end.
        unsafe { (0..).filter(|&at| CPU_ISSET(at, &self.0)).take(CPU_COUNT(&self.0) as usize) }
    }

    /// # Safety
    /// `thread` has not been joined.
    unsafe fn apply(&self, thread: pthread_t) -> bool {
        // SAFETY: the caller's promise, and the size is that of the set.
        unsafe { libc::pthread_setaffinity_np(thread, size_of::<cpu_set_t>(), &self.0) == 0 }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::sync::mpsc::channel;
    use std::thread;

    use super::*;

    fn own() -> Vec<usize> {
        let mut set = Affinity::empty();
        // SAFETY: the size is that of the set.
        assert_eq!(unsafe { libc::sched_getaffinity(0, size_of::<cpu_set_t>(), &mut set.0) }, 0);
        set.iter().collect()
    }

    #[test]
    fn a_forked_child_computes_alone_and_keeps_its_processors() {
        let (pool, all) = (crate::sys::pool::Pool::new(2), own());
        thread::sleep(50 * crate::sys::pool::workers::SPIN);
        // SAFETY: the child takes no lock but the allocator's, which `fork` leaves usable.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let runs = AtomicUsize::new(0);
            pool.for_each(9, &|_, _| _ = runs.fetch_add(1, Ordering::Relaxed));
            drop(pool);
            // SAFETY: it has no conditions.
            unsafe { libc::_exit((runs.into_inner() != 9 || own() != all).into()) };
        }
        let mut status = -1;
        // SAFETY: `status` may be written.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    }

    #[test]
    fn a_worker_keeps_off_the_callers_processor_until_it_is_restored() {
        let (all, (sender, receiver)) = (own(), channel::<Option<Affinity>>());
        // With one processor there is nowhere else to go.
        let expected = [all[usize::from(all.len() > 1)..].to_vec(), all.clone()];
        let worker = thread::spawn(move || {
            let (before, narrowed) = (receiver.recv().unwrap(), own());
            before.into_iter().for_each(Affinity::restore);
            assert_eq!([narrowed, own()], expected);
        });
        sender.send(Affinity::narrow(&worker, all[0], [0, 1])).unwrap();
        worker.join().unwrap();
    }
}
