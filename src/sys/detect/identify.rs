//! The name of this processor. An x86-64 one says it itself; for Arm, only the system knows.
//!
//! Every system's part is compiled for all of its architectures, so any check of that system covers it.

use nibblesmith_dsl::lock::Device;

pub(super) fn identify() -> Device {
    let known = if cfg!(target_arch = "aarch64") { arm() } else { x86() };
    known.unwrap_or_else(|| device(std::env::consts::ARCH.into(), b""))
}

/// `brand` is whatever bytes the processor or the system calls it by.
fn device(microarchitecture: String, brand: &[u8]) -> Device {
    let name = words(brand);
    Device { microarchitecture, name: if name.is_empty() { "generic".into() } else { name } }
}

/// Text that a lock file can hold: ASCII words with single spaces between them, and no `#`.
fn words(bytes: &[u8]) -> String {
    let words = bytes.split(|byte| !byte.is_ascii_graphic() || *byte == b'#');
    Vec::from_iter(words.filter(|word| !word.is_empty()).map(String::from_utf8_lossy)).join(" ")
}

#[cfg(target_arch = "x86_64")]
fn x86() -> Option<Device> {
    use std::arch::x86_64::__cpuid as cpuid;

    let text = |registers: &[u32]| {
        words(&Vec::from_iter(registers.iter().flat_map(|register| register.to_le_bytes())))
    };
    let (maker, version) = (cpuid(0), cpuid(1).eax);
    let vendor = text(&[maker.ebx, maker.edx, maker.ecx]).replace(' ', "").to_lowercase();
    let vendor = vendor.trim_start_matches("genuine").trim_start_matches("authentic");
    let family = (version >> 8 & 15) + (version >> 20 & 255);
    let model = version >> 4 & 15 | version >> 12 & 0xf0;
    let last_leaf = cpuid(0x8000_0000).eax;
    let brand = (0x8000_0002..=last_leaf.min(0x8000_0004)).map(cpuid);
    let brand: Vec<u32> = brand.flat_map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]).collect();
    Some(Device { microarchitecture: format!("{vendor}-{family}-{model}"), name: text(&brand) })
}

#[cfg(not(target_arch = "x86_64"))]
fn x86() -> Option<Device> {
    None
}

/// The maker and the part in an Arm core's identification register, `MIDR_EL1`.
#[cfg(any(test, not(target_vendor = "apple")))]
fn arm_core(register: u64) -> String {
    format!("aarch64-{:02x}-{:03x}", register >> 24 & 0xff, register >> 4 & 0xfff)
}

/// Linux prints the register, and has no name for the processor.
#[cfg(not(any(windows, target_vendor = "apple")))]
fn arm() -> Option<Device> {
    const REGISTER: &str = "/sys/devices/system/cpu/cpu0/regs/identification/midr_el1";
    let text = std::fs::read_to_string(REGISTER).ok()?;
    let register = u64::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()?;
    Some(device(arm_core(register), b""))
}

/// Apple hides the register, but numbers each generation of cores.
#[cfg(target_vendor = "apple")]
fn arm() -> Option<Device> {
    use std::ffi::{CStr, c_char, c_int, c_void};

    unsafe extern "C" {
        fn sysctlbyname(
            name: *const c_char,
            value: *mut c_void,
            length: *mut usize,
            new_value: *mut c_void,
            new_length: usize,
        ) -> c_int;
    }
    let read = |name: &CStr| {
        let mut value = [0_u8; 256];
        let (mut length, room) = (value.len(), value.as_mut_ptr().cast());
        // SAFETY: the name ends in a zero, `room` has `length` bytes, and nothing is set.
        let status =
            unsafe { sysctlbyname(name.as_ptr(), room, &mut length, std::ptr::null_mut(), 0) };
        value.get(..length).filter(|_| status == 0).map(Vec::from)
    };
    let family = u32::from_ne_bytes(*read(c"hw.cpufamily")?.first_chunk()?);
    let brand = read(c"machdep.cpu.brand_string").unwrap_or_default();
    Some(device(format!("aarch64-apple-{family:08x}"), &brand))
}

/// Windows copies the register to its registry, so a core has the name that it has on Linux.
#[cfg(windows)]
fn arm() -> Option<Device> {
    use std::ffi::{CStr, c_char, c_void};

    const HKEY_LOCAL_MACHINE: isize = 0x8000_0002_u32 as i32 as isize;
    const RRF_RT_ANY: u32 = 0xffff;

    #[link(name = "advapi32")]
    unsafe extern "system" {
        fn RegGetValueA(
            root: isize,
            key: *const c_char,
            name: *const c_char,
            flags: u32,
            kind: *mut u32,
            value: *mut c_void,
            length: *mut u32,
        ) -> u32;
    }
    let read = |name: &CStr| {
        let key = cr"HARDWARE\DESCRIPTION\System\CentralProcessor\0".as_ptr();
        let (mut value, no_kind) = ([0_u8; 256], std::ptr::null_mut());
        let (mut length, room) = (value.len() as u32, value.as_mut_ptr().cast());
        // SAFETY: the key and the name end in a zero, and `room` has `length` bytes.
        let status = unsafe {
            RegGetValueA(
                HKEY_LOCAL_MACHINE,
                key,
                name.as_ptr(),
                RRF_RT_ANY,
                no_kind,
                room,
                &mut length,
            )
        };
        value.get(..length as usize).filter(|_| status == 0).map(Vec::from)
    };
    // 0x4000 is the number of `MIDR_EL1` among the system registers.
    let register = u64::from_le_bytes(*read(c"CP 4000")?.first_chunk()?);
    Some(device(arm_core(register), &read(c"ProcessorNameString").unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use nibblesmith_dsl::lock::Lock;

    use super::*;

    #[test]
    fn an_arm_core_is_named_without_its_revision() {
        assert_eq!([0x413f_d0c1, 0x410f_d0c0].map(arm_core), ["aarch64-41-d0c"; 2]);
    }

    #[test]
    fn any_brand_gives_a_device_that_a_lock_file_can_name() {
        for (brand, name) in [
            (&b"Apple M2 Pro\0"[..], "Apple M2 Pro"),
            (b"  Snapdragon\xae  X #1\n@ 3.4 GHz\0\0", "Snapdragon X 1 @ 3.4 GHz"),
            (b"\0", "generic"),
        ] {
            let text = format!("version 1\ndevice core {name}\nf 1x1x1 threads=1 v");
            let lock: Lock = text.parse().unwrap();
            assert!(lock.devices.contains_key(&device("core".into(), brand)), "{name}");
        }
    }
}
