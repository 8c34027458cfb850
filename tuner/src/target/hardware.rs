//! What a command runs kernels on.

use anyhow::{Result, bail};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::gpu::Element;
use nibblesmith_dsl::lock::Device;

use super::gpu::Gpu;
use crate::base::machine;
use crate::problem::kernel::Kernel;
use crate::problem::selection::{Activations, Selection};

pub enum Hardware {
    Cpu,
    Gpu(Box<Gpu>),
}

/// The variants that can replace each other: those of an instruction set, or of a GPU and a type
/// of activations.
#[derive(Clone, Copy, PartialEq)]
pub enum Set<'a> {
    Cpu(Isa),
    Gpu(&'a Gpu, Element),
}

impl Hardware {
    pub fn open(selection: &Selection) -> Result<Self> {
        let Some(backend) = selection.backend.gpu() else { return Ok(Self::Cpu) };
        Ok(Self::Gpu(Gpu::find(backend, selection.device.unwrap_or(0))?.into()))
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        if let Self::Gpu(gpu) = self { Some(gpu) } else { None }
    }

    /// Those that the flags ask to time.
    pub fn sets(&self, selection: &Selection) -> Result<Vec<Set<'_>>> {
        Ok(match self {
            Self::Cpu => machine::isas(&selection.isas)?.into_iter().map(Set::Cpu).collect(),
            Self::Gpu(gpu) => {
                let elements = selection.elements_or(&[Element::F32]);
                elements.into_iter().map(|element| Set::Gpu(gpu, element)).collect()
            }
        })
    }

    /// Refuses one that cannot be timed.
    pub fn open_for_timing(selection: &Selection) -> Result<Self> {
        let hardware = Self::open(selection)?;
        if let Some(reason) = hardware.gpu().and_then(|gpu| gpu.lacks_clock.as_ref()) {
            bail!("{} cannot be timed: {reason}", hardware.title());
        }
        Ok(hardware)
    }

    /// One thread drives a GPU.
    pub fn threads(&self, asked: &[usize]) -> Result<Vec<usize>> {
        self.gpu().map_or_else(|| machine::threads(asked), |_| Ok(vec![1]))
    }

    pub fn backend(&self) -> &'static str {
        self.gpu().map_or("cpu", |gpu| gpu.backend().name())
    }

    /// Its key in the database and in lock files.
    pub fn device(&self) -> &Device {
        self.gpu().map_or(nibblesmith::internal::device(), Gpu::device)
    }

    pub fn is_software(&self) -> bool {
        self.gpu().is_some_and(|gpu| gpu.software)
    }

    /// What its times are labelled with.
    pub fn title(&self) -> String {
        self.gpu().map_or_else(|| self.device().name.clone(), Gpu::title)
    }
}

impl<'a> Set<'a> {
    /// The first word of its variants.
    pub fn name(self) -> String {
        match self {
            Self::Cpu(isa) => isa.name().into(),
            Self::Gpu(gpu, element) => format!("{}-{element}", gpu.backend()),
        }
    }

    /// A GPU takes `quantized` activations as `f16`, whatever was asked.
    pub fn for_kernel(self, kernel: &Kernel) -> Self {
        match self {
            Self::Gpu(gpu, _) if kernel.activations() == Activations::Quantized => {
                Self::Gpu(gpu, Element::F16)
            }
            _ => self,
        }
    }

    pub fn gpu(self) -> Option<&'a Gpu> {
        if let Self::Gpu(gpu, _) = self { Some(gpu) } else { None }
    }
}
