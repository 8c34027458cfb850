//! CUDA machine code that workers compile for each other, in the library's cache. The folder is the
//! project's, so that candidates never push an engine's programs out of the user's.
//!
//! NVRTC locks some of its stages, so only separate processes compile on all cores.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use nibblesmith::gpu::{Plan, Target};
use nibblesmith::internal::cuda;
use nibblesmith_dsl::lock::Lock;
use serde::{Deserialize, Serialize};

use super::{Gpu, KernelTrial, Trial};
use crate::target::candidate::FailureKind;

#[derive(Clone, Serialize, Deserialize)]
pub struct Cubins {
    folder: OsString,
    architecture: u32,
}

impl Cubins {
    /// `None` for a back end whose driver compiles.
    pub fn new(gpu: &Gpu, cache: &Path) -> Option<Self> {
        Some(Self { folder: cache.into(), architecture: gpu.compute_capability? })
    }

    pub fn folder(&self) -> &Path {
        Path::new(&self.folder)
    }

    /// Compiles what a trial will ask for. It needs no device.
    pub fn compile_ahead(&self, trial: &Trial) -> Result<()> {
        trial.kernel().map_or(Ok(()), |trial| self.get(&self.plan(trial)?).map(drop))
    }

    pub fn has(&self, trial: &KernelTrial) -> bool {
        self.plan(trial).is_ok_and(|plan| self.cache().has(&plan))
    }

    pub fn get(&self, plan: &Plan) -> Result<Vec<u8>> {
        Ok(self.cache().get(plan).map_err(|error| FailureKind::Compile.because(error))?.image)
    }

    fn plan(&self, trial: &KernelTrial) -> Result<Plan> {
        trial.plan(&super::kernel(&trial.signature, Lock::default()), &roomy(self.architecture))
    }

    fn cache(&self) -> cuda::Cubins {
        cuda::Cubins::new(self.architecture, Some(self.folder()))
    }
}

/// A source does not depend on the device, whose limits only refuse variants.
fn roomy(capability: u32) -> Target {
    Target::cuda().shared_bytes(1 << 30).compute_capability(capability)
}
