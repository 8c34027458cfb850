//! From a plan to code that the driver loads.

use super::nvrtc::{Program, nvrtc_version};
use crate::Result;
use crate::gpu::Plan;
use crate::sys::error::ensure;

/// The registers of a multiprocessor.
const REGISTERS: u32 = 1 << 16;

/// Machine code.
pub struct Compiled {
    /// What the driver loads.
    pub cubin: Vec<u8>,
    /// Warnings, and each kernel's registers and spills.
    pub log: String,
}

/// The plan's source as PTX for a compute capability, such as 80, and all later ones. It needs
/// NVRTC but no GPU; [`Context::use_ptx`](super::Context::use_ptx) then needs no NVRTC.
pub fn ptx(plan: &Plan, capability: u32) -> Result<String> {
    compile(plan, &[format!("-arch=compute_{capability}")])?.ptx()
}

/// The plan's source for exactly one compute capability.
///
/// Left to itself, ptxas sometimes spills a few registers to fit one more block on a
/// multiprocessor. It is then told to aim at fewer.
pub fn cubin(plan: &Plan, capability: u32) -> Result<Compiled> {
    let mut compiled = assemble(plan, capability, None)?;
    let multiply = plan.dispatches.iter().find(|dispatch| dispatch.entry == "multiply");
    let (Some(dispatch), Some(registers)) = (multiply, spilling_registers(&compiled.log)) else {
        return Ok(compiled);
    };
    let fitting = REGISTERS / (dispatch.threads * registers.next_multiple_of(8)).max(1);
    for blocks in (1..fitting).rev() {
        compiled = assemble(plan, capability, Some(blocks))?;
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

fn assemble(plan: &Plan, capability: u32, least_blocks: Option<u32>) -> Result<Compiled> {
    let mut options = vec![format!("-arch=sm_{capability}"), "--ptxas-options=-v".into()];
    // A context's weights are copied from the host, and no kernel ever writes them.
    options.push("-DCONSTANT_WEIGHTS".into());
    options.extend(least_blocks.map(|blocks| format!("-DLEAST_BLOCKS={blocks}")));
    let program = compile(plan, &options)?;
    Ok(Compiled { cubin: program.cubin()?, log: program.log() })
}

/// Machine code, which a driver that is a minor version older than NVRTC takes although it refuses
/// PTX. For a device that is newer than NVRTC, PTX for the driver to compile.
pub fn for_device(plan: &Plan, capability: u32) -> Result<Vec<u8>> {
    nvrtc_version()?;
    match cubin(plan, capability) {
        Ok(compiled) => Ok(compiled.cubin),
        // The driver reads text up to a NUL.
        Err(error) if capability > 90 => {
            ptx(plan, 90).map(|text| (text + "\0").into_bytes()).map_err(|_| error)
        }
        Err(error) => Err(error),
    }
}

fn compile(plan: &Plan, options: &[String]) -> Result<Program> {
    ensure!(plan.source().contains("__global__"), "{} is not a CUDA plan", plan.name());
    Program::compile(plan.name(), plan.source(), &[options, &["-std=c++17".into()]].concat())
}
