//! The variant that the lock file gives a case today, and whether a result may take its place.

use anyhow::Result;
use nibblesmith_dsl::lock::{Device, Entry, Lock};

use super::candidates::CandidatePool;
use crate::db::lock_file;
use crate::problem::variant::Variant;
use crate::source::note::BUSY_NOTE;
use crate::target::candidate::FailureKind;
use crate::target::case::Case;
use crate::target::finding::Finding;

#[derive(Clone, Copy)]
pub struct Incumbent {
    pub variant: Variant,
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// The case's own entry.
    Quiet,
    /// The case's own entry, which was timed on a busy machine.
    Busy,
    /// The entry of a similar shape, thread count or device.
    Neighbour,
}

/// Why a result stays out of the lock file.
#[derive(Clone, Copy, PartialEq)]
pub enum Refusal {
    /// There is no code here to time the incumbent with.
    Untimed,
    Busy,
}

impl Incumbent {
    pub fn of(case: &Case, device: &Device, lock: &Lock) -> Result<Option<Self>> {
        let fingerprint = case.kernel.fingerprint();
        let lock = lock.only(&fingerprint);
        if lock.devices.is_empty() {
            return Ok(None);
        }
        let Some(variant) = lock_file::look_up(case, &lock)? else { return Ok(None) };
        let own = (case.size.key().sizes(), case.threads, &variant.to_string());
        let is_own = |entry: &&Entry| (entry.shape, entry.threads, &entry.variant) == own;
        let source = match lock.devices.get(device).into_iter().flatten().find(is_own) {
            Some(entry) if entry.note.contains(BUSY_NOTE) => Source::Busy,
            Some(_) => Source::Quiet,
            None => Source::Neighbour,
        };
        Ok(Some(Self { variant, source }))
    }

    /// `pool` is the finding's. If the incumbent works, the search has compared the two.
    pub fn refuses(self, finding: &Finding, pool: &CandidatePool) -> Option<Refusal> {
        let candidate = pool.candidates.iter().find(|candidate| candidate.variant == self.variant);
        match candidate.map(|candidate| &candidate.code) {
            // The case gains an entry of its own, and the neighbour keeps its entry.
            _ if self.source == Source::Neighbour => None,
            None => Some(Refusal::Untimed),
            Some(Err(failure)) => {
                (failure.kind == FailureKind::Compile).then_some(Refusal::Untimed)
            }
            Some(Ok(_)) => {
                (self.source == Source::Quiet && finding.is_busy()).then_some(Refusal::Busy)
            }
        }
    }
}
