//! NVRTC. cudarc's own wrapper gives only PTX, which a driver older than NVRTC refuses.

use std::ffi::{CStr, CString, c_char};

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys;

use super::libraries::has_nvrtc;
use crate::error::ensure;
use crate::gpu::Plan;
use crate::{Error, Result};

/// Of a multiprocessor.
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
pub fn ptx(plan: &Plan, architecture: u32) -> Result<String> {
    let program = Program::compile(plan, &[format!("-arch=compute_{architecture}")])?;
    // SAFETY: the program is compiled and alive.
    unsafe { result::get_ptx(program.0) }.map(|ptx| text(&ptx)).map_err(failed)
}

/// The plan's source for exactly one compute capability.
///
/// Left to itself, ptxas sometimes spills a few registers to fit one more block on a
/// multiprocessor. It is then told to aim at fewer.
pub fn cubin(plan: &Plan, architecture: u32) -> Result<Compiled> {
    let mut compiled = assemble(plan, architecture, None)?;
    let multiply = plan.dispatches.iter().find(|dispatch| dispatch.entry == "multiply");
    let (Some(dispatch), Some(registers)) = (multiply, spilling_registers(&compiled.log)) else {
        return Ok(compiled);
    };
    let fitting = REGISTERS / (dispatch.threads * registers.next_multiple_of(8)).max(1);
    for blocks in (1..fitting).rev() {
        compiled = assemble(plan, architecture, Some(blocks))?;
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

fn assemble(plan: &Plan, architecture: u32, least_blocks: Option<u32>) -> Result<Compiled> {
    let mut options = vec![format!("-arch=sm_{architecture}"), "--ptxas-options=-v".into()];
    options.extend(least_blocks.map(|blocks| format!("-DLEAST_BLOCKS={blocks}")));
    let (program, mut size) = (Program::compile(plan, &options)?, 0);
    // SAFETY: the program is compiled and alive, and the buffer has the size that NVRTC asks for.
    let cubin = unsafe {
        sys::nvrtcGetCUBINSize(program.0, &mut size).result().map_err(failed)?;
        let mut cubin = vec![0u8; size];
        sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result().map_err(failed)?;
        cubin
    };
    Ok(Compiled { cubin, log: program.log() })
}

/// Machine code, or for a device that is newer than NVRTC, PTX for the driver to compile.
pub fn for_device(plan: &Plan, architecture: u32) -> Result<Vec<u8>> {
    match cubin(plan, architecture) {
        Ok(compiled) => Ok(compiled.cubin),
        // The driver reads text up to a NUL.
        Err(error) if architecture > 90 => {
            ptx(plan, 90).map(|text| (text + "\0").into_bytes()).map_err(|_| error)
        }
        Err(error) => Err(error),
    }
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn compile(plan: &Plan, options: &[String]) -> Result<Self> {
        ensure!(plan.source().contains("__global__"), "{} is not a CUDA plan", plan.name());
        ensure!(
            has_nvrtc(),
            "NVRTC (libnvrtc.so or nvrtc64_*.dll) was not found; install the CUDA toolkit or the \
             Python package nvidia-cuda-nvrtc, and add its folder to the library search path"
        );
        let source = CString::new(plan.source()).expect("generated source has no NUL");
        let program = Self(result::create_program(&source, Some(c"kernel.cu")).map_err(failed)?);
        let options = [options, &["-std=c++17".into()]].concat();
        // SAFETY: the program was just created, and its source is alive.
        match unsafe { result::compile_program(program.0, &options) } {
            Ok(()) => Ok(program),
            Err(NvrtcError(code)) => Err(Error::new(format!(
                "NVRTC cannot compile {} with {} ({code:?}):\n{}",
                plan.name(),
                options[0],
                program.log()
            ))),
        }
    }

    fn log(&self) -> String {
        // SAFETY: the program is alive.
        unsafe { result::get_program_log(self.0) }.map(|log| text(&log)).unwrap_or_default()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: nothing else destroys it.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

fn text(characters: &[c_char]) -> String {
    let bytes: Vec<u8> = characters.iter().flat_map(|c| c.to_ne_bytes()).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

fn failed(NvrtcError(code): NvrtcError) -> Error {
    Error::new(format!("NVRTC failed with {code:?}"))
}
