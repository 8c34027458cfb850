//! Other systems than Linux choose where a worker wakes by themselves.

use std::thread::JoinHandle;

pub(super) struct Affinity;

pub(super) fn current_processor() -> Option<usize> {
    None
}

impl Affinity {
    pub fn narrow(_: &JoinHandle<()>, _: usize, _: [usize; 2]) -> Option<Self> {
        None
    }

    pub fn restore(self) {}
}
