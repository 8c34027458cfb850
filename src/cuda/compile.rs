//! From a plan to code that the driver loads.

use nibblesmith_dsl::gpu::cuda::Wgmma;

use super::nvrtc::Program;
use crate::Result;
use crate::gpu::Plan;
use crate::sys::error::ensure;

/// The registers of a multiprocessor.
const REGISTERS: u32 = 1 << 16;

const STANDARD: &str = "-std=c++17";

/// What is compiled.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// For errors, and for the file in the cache.
    pub(super) name: &'a str,
    pub(super) text: &'a str,
    /// A user's own source has none.
    pub(super) plan: Option<&'a Plan>,
}

impl<'a> From<&'a Plan> for Source<'a> {
    fn from(plan: &'a Plan) -> Self {
        Self { name: plan.name(), text: plan.source(), plan: Some(plan) }
    }
}

/// Machine code.
pub struct Compiled {
    /// What the driver loads.
    pub cubin: Vec<u8>,
    /// Warnings, and each kernel's registers and spills.
    pub log: String,
}

/// The plan's source as PTX for a compute capability, such as 80, and all later ones. It needs
/// NVRTC but no GPU; [`Context::use_ptx`](super::Context::use_ptx) then needs no NVRTC.
///
/// A plan with a `wgmma` variant compiles only for 90, and runs on no later device.
pub fn ptx(plan: &Plan, capability: u32) -> Result<String> {
    ptx_of(plan.into(), capability)
}

fn ptx_of(source: Source, capability: u32) -> Result<String> {
    let architecture = architecture(source, capability);
    compile(source, &[format!("-arch=compute_{architecture}"), STANDARD.into()])?.ptx()
}

/// `wgmma` exists only in `90a`, whose code runs on no later device.
fn architecture(source: Source, capability: u32) -> String {
    let is_specific = capability == Wgmma::CAPABILITY && source.text.contains("wgmma.mma_async");
    format!("{capability}{}", if is_specific { "a" } else { "" })
}

/// The source for exactly one compute capability.
///
/// Left to itself, ptxas sometimes spills a few registers to fit one more block on a
/// multiprocessor. It is then told to aim at fewer.
pub fn cubin<'a>(source: impl Into<Source<'a>>, capability: u32) -> Result<Compiled> {
    let source = source.into();
    let mut compiled = assemble(source, capability, None)?;
    let mut dispatches = source.plan.iter().flat_map(|plan| &plan.dispatches);
    let multiply = dispatches.find(|dispatch| dispatch.entry == "multiply");
    let (Some(dispatch), Some(registers)) = (multiply, spilling_registers(&compiled.log)) else {
        return Ok(compiled);
    };
    let fitting = REGISTERS / (dispatch.threads * registers.next_multiple_of(8)).max(1);
    for blocks in (1..fitting).rev() {
        compiled = assemble(source, capability, Some(blocks))?;
        if spilling_registers(&compiled.log).is_none() {
            break;
        }
    }
    Ok(compiled)
}

/// The registers of the first kernel in `log` that spills.
fn spilling_registers(log: &str) -> Option<u32> {
    let spills =
        |line: &&str| line.contains("spill stores") && !line.contains(" 0 bytes spill stores");
    let usage =
        log.lines().skip_while(|line| !spills(line)).find_map(|line| line.split_once("Used "))?;
    usage.1.split(' ').next()?.parse().ok()
}

/// The options of the first attempt at machine code. They are part of the cache's key.
pub(super) fn options(source: Source, capability: u32) -> Vec<String> {
    let architecture = architecture(source, capability);
    let mut options =
        vec![format!("-arch=sm_{architecture}"), STANDARD.into(), "--ptxas-options=-v".into()];
    // A context's weights are copied from the host, and no kernel ever writes them.
    options.extend(source.plan.map(|_| "-DCONSTANT_WEIGHTS".into()));
    options
}

fn assemble(source: Source, capability: u32, least_blocks: Option<u32>) -> Result<Compiled> {
    let mut options = options(source, capability);
    options.extend(least_blocks.map(|blocks| format!("-DLEAST_BLOCKS={blocks}")));
    let program = compile(source, &options)?;
    Ok(Compiled { cubin: program.cubin()?, log: program.log() })
}

/// Machine code, which a driver that is a minor version older than NVRTC takes although it refuses
/// PTX. For a device that is newer than NVRTC, PTX for the driver to compile.
pub(super) fn for_device(source: Source, capability: u32) -> Result<Vec<u8>> {
    match cubin(source, capability) {
        Ok(compiled) => Ok(compiled.cubin),
        // The driver reads text up to a NUL.
        Err(error) if capability > 90 => {
            ptx_of(source, 90).map(|text| (text + "\0").into_bytes()).map_err(|_| error)
        }
        Err(error) => Err(error),
    }
}

fn compile(Source { name, text, plan }: Source, options: &[String]) -> Result<Program> {
    ensure!(plan.is_none() || text.contains("__global__"), "{name} is not a CUDA plan");
    Program::compile(name, text, options)
}
