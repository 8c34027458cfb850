//! Two processors of a virtual machine may differ by half, so one thread of each side shares one.

use libc::cpu_set_t;

/// Keeps this thread, and the programs that it starts, on one processor until it is dropped.
pub struct Pinned(cpu_set_t);

impl Pinned {
    pub fn here() -> Self {
        // SAFETY: sets are plain bits of the size that is passed, and hold any processor that runs.
        unsafe {
            let [mut all, mut one]: [cpu_set_t; 2] = std::mem::zeroed();
            assert_eq!(libc::sched_getaffinity(0, size_of::<cpu_set_t>(), &mut all), 0);
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
            libc::sched_setaffinity(0, size_of::<cpu_set_t>(), &one);
            Self(all)
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the size is that of the set.
        unsafe { libc::sched_setaffinity(0, size_of::<cpu_set_t>(), &self.0) };
    }
}
