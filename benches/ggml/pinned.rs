//! Two processors of a virtual machine may differ by half, so one thread of each side shares one.

use std::fs;

use libc::{cpu_set_t, pid_t};

const SET_BYTES: usize = size_of::<cpu_set_t>();

/// Keeps a process, and those that it starts, on the last of its processors until it is dropped.
pub struct Pinned(Vec<(pid_t, cpu_set_t)>);

impl Pinned {
    pub fn process(id: u32) -> Self {
        let tasks = fs::read_dir(format!("/proc/{id}/task")).into_iter().flatten().flatten();
        let threads = tasks.filter_map(|task| task.file_name().to_str()?.parse().ok());
        // SAFETY: sets are plain bits of the size that is passed, and every index is within one.
        unsafe {
            let processors = |thread| {
                let mut set: cpu_set_t = std::mem::zeroed();
                (libc::sched_getaffinity(thread, SET_BYTES, &mut set) == 0).then_some(set)
            };
            let (all, mut one) = (processors(id as pid_t), std::mem::zeroed());
            let last =
                all.and_then(|all| (0..8 * SET_BYTES).rfind(|&at| libc::CPU_ISSET(at, &all)));
            libc::CPU_SET(last.unwrap_or(0), &mut one);
            let pin = |thread| {
                let before = processors(thread)?;
                (libc::sched_setaffinity(thread, SET_BYTES, &one) == 0).then_some((thread, before))
            };
            Self(threads.filter_map(pin).collect())
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        for (thread, before) in &self.0 {
            // SAFETY: the size is that of the set.
            unsafe { libc::sched_setaffinity(*thread, SET_BYTES, before) };
        }
    }
}
