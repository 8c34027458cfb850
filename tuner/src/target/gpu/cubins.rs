//! CUDA machine code on disk, which workers compile for each other.
//!
//! NVRTC locks each of its stages, so only separate processes compile on all cores.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nibblesmith::gpu::{Plan, Target};
use nibblesmith::internal::cuda::for_device;
use nibblesmith_dsl::lock::Lock;
use nibblesmith_dsl::stable_hash;
use serde::{Deserialize, Serialize};

use super::{Gpu, KernelTrial, Trial};
use crate::target::candidate::FailureKind;
use crate::target::compiler::cache;

#[derive(Clone, Serialize, Deserialize)]
pub struct Cubins {
    /// The cache folder of one device and one compiler.
    folder: OsString,
    architecture: u32,
}

impl Cubins {
    /// `None` for a back end whose driver compiles.
    pub fn new(gpu: &Gpu, cache: &Path) -> Option<Self> {
        let architecture = gpu.compute_capability?;
        let key = stable_hash(&format!("{} {}", gpu.device().name, gpu.compiler));
        Some(Self {
            folder: cache.join(format!("sm_{architecture}_{key:016x}")).into(),
            architecture,
        })
    }

    /// Compiles what a trial will ask for. It needs no device.
    pub fn compile_ahead(&self, trial: &Trial) -> Result<()> {
        let Some(trial) = trial.kernel() else { return Ok(()) };
        self.get(
            &trial.plan(
                &super::kernel(&trial.signature, Lock::default()),
                &roomy(self.architecture),
            )?,
        )
        .map(drop)
    }

    pub fn has(&self, trial: &KernelTrial) -> bool {
        let kernel = super::kernel(&trial.signature, Lock::default());
        trial
            .plan(&kernel, &roomy(self.architecture))
            .is_ok_and(|plan| cache::read(&self.path(&plan)).is_some())
    }

    fn path(&self, plan: &Plan) -> PathBuf {
        Path::new(&self.folder).join(format!("{}.cubin", plan.name()))
    }

    pub fn get(&self, plan: &Plan) -> Result<Vec<u8>> {
        let folder = Path::new(&self.folder);
        let path = self.path(plan);
        if let Some(code) = cache::read(&path) {
            return Ok(code);
        }
        let code = for_device(plan, self.architecture)
            .map_err(|error| FailureKind::Compile.because(error))?;
        cache::write(&path, &code)
            .with_context(|| format!("cannot compile into {}", folder.display()))?;
        Ok(code)
    }
}

/// A source does not depend on the device, whose limits only refuse variants.
fn roomy(capability: u32) -> Target {
    Target::cuda().shared_bytes(1 << 30).compute_capability(capability)
}
