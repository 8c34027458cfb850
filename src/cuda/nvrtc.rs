//! NVRTC, loaded at run time. cudarc looks only for the version that it was built for, and the one
//! to use depends on the driver.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use libloading::Library;

use super::driver::driver_major;
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

/// The library's files, in the order of preference. Only a toolkit has the one without a version.
const NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_140_0.dll", "nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll"]
} else {
    &["libnvrtc.so", "libnvrtc.so.14", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"]
};

type Handle = *mut c_void;
type Text = *const c_char;
type Texts = *const Text;

/// The two functions that give the size and the bytes of something that compiling makes.
struct Getter {
    size: unsafe extern "C" fn(Handle, *mut usize) -> c_int,
    bytes: unsafe extern "C" fn(Handle, *mut u8) -> c_int,
}

/// A loaded NVRTC. Its functions return 0 on success.
struct Nvrtc {
    version: [c_int; 2],
    create: unsafe extern "C" fn(*mut Handle, Text, Text, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "C" fn(Handle, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Handle) -> c_int,
    ptx: Getter,
    cubin: Getter,
    log: Getter,
}

impl Nvrtc {
    /// The first NVRTC whose code the driver runs, or else the first of all, which still gives PTX.
    fn find() -> Result<&'static Self> {
        static FOUND: LazyLock<Option<Nvrtc>> = LazyLock::new(|| {
            let all = || NAMES.iter().copied().filter_map(Nvrtc::load);
            all().find(Nvrtc::suits_driver).or_else(|| all().next())
        });
        let advice = || advice(driver_major());
        FOUND.as_ref().ok_or_else(|| {
            ErrorKind::Unsupported.error(format!("NVRTC was not found; {}", advice()))
        })
    }

    fn load(name: &str) -> Option<Self> {
        // SAFETY: the library is NVIDIA's, and each function gets the type that `nvrtc.h` gives
        // it. The library is never unloaded, so they stay valid.
        unsafe {
            let library = Box::leak(Box::new(Library::new(name).ok()?));
            let getter = |what: &str| {
                let size = *library.get(format!("nvrtcGet{what}Size").as_str()).ok()?;
                Some(Getter { size, bytes: *library.get(format!("nvrtcGet{what}").as_str()).ok()? })
            };
            let get_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int =
                *library.get("nvrtcVersion").ok()?;
            let (mut major, mut minor) = (0, 0);
            check(get_version(&mut major, &mut minor)).ok()?;
            Some(Self {
                version: [major, minor],
                create: *library.get("nvrtcCreateProgram").ok()?,
                compile: *library.get("nvrtcCompileProgram").ok()?,
                destroy: *library.get("nvrtcDestroyProgram").ok()?,
                ptx: getter("PTX")?,
                cubin: getter("CUBIN")?,
                log: getter("ProgramLog")?,
            })
        }
    }

    fn suits_driver(&self) -> bool {
        driver_major().is_none_or(|driver| self.version[0] <= driver)
    }
}

/// NVRTC's version, such as `12.9`.
///
/// # Errors
/// If there is no NVRTC, or none whose code the driver runs.
pub fn nvrtc_version() -> Result<String> {
    let nvrtc @ Nvrtc { version: [major, minor], .. } = Nvrtc::find()?;
    ensure!(
        nvrtc.suits_driver(),
        Device,
        "NVRTC {major}.{minor} makes code that this driver is too old to run; {}",
        advice(driver_major())
    );
    Ok(format!("{major}.{minor}"))
}

/// How to get an NVRTC for a driver of that major version of CUDA.
fn advice(driver: Option<i32>) -> String {
    let source = match driver {
        Some(major @ ..=12) => {
            format!("a toolkit for CUDA {major} or the Python package nvidia-cuda-nvrtc-cu{major}")
        }
        Some(_) => "the CUDA toolkit or the Python package nvidia-cuda-nvrtc".into(),
        None => "the CUDA toolkit or the Python package nvidia-cuda-nvrtc (nvidia-cuda-nvrtc-cu12 \
                 if the driver will be one for CUDA 12)"
            .into(),
    };
    let (file, path) =
        if cfg!(windows) { ("nvrtc64_*.dll", "PATH") } else { ("libnvrtc.so*", "LD_LIBRARY_PATH") };
    format!("install {source}, and add the folder that has {file} to {path}")
}

/// A source that has compiled.
pub(super) struct Program {
    nvrtc: &'static Nvrtc,
    handle: Handle,
}

impl Program {
    /// `name` and the first option are for errors.
    pub fn compile(name: &str, source: &str, options: &[String]) -> Result<Self> {
        let (nvrtc, mut handle) = (Nvrtc::find()?, null_mut());
        let terminated = |text: &str| CString::new(text).expect("sources have no NUL");
        let (source, file) = (terminated(source), c"kernel.cu".as_ptr());
        // SAFETY: both texts end in NUL, and there are no headers. NVRTC copies the source.
        check(unsafe { (nvrtc.create)(&mut handle, source.as_ptr(), file, 0, null(), null()) })?;
        let program = Self { nvrtc, handle };
        let texts = Vec::from_iter(options.iter().map(|option| terminated(option)));
        let pointers = Vec::from_iter(texts.iter().map(|text| text.as_ptr()));
        // SAFETY: the program is alive, and so are that many options.
        let status = unsafe { (nvrtc.compile)(handle, pointers.len() as c_int, pointers.as_ptr()) };
        ensure!(
            status == 0,
            Device,
            "NVRTC cannot compile {name} with {} (status {status}):\n{}",
            options[0],
            program.log()
        );
        Ok(program)
    }

    pub fn ptx(&self) -> Result<String> {
        self.get(&self.nvrtc.ptx).map(text)
    }

    pub fn cubin(&self) -> Result<Vec<u8>> {
        self.get(&self.nvrtc.cubin)
    }

    pub fn log(&self) -> String {
        self.get(&self.nvrtc.log).map(text).unwrap_or_default()
    }

    fn get(&self, getter: &Getter) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is alive, and the buffer has the size that NVRTC asks for.
        unsafe {
            check((getter.size)(self.handle, &mut size))?;
            let mut bytes = vec![0; size];
            check((getter.bytes)(self.handle, bytes.as_mut_ptr())).map(|()| bytes)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: nothing else destroys the program.
        unsafe { (self.nvrtc.destroy)(&mut self.handle) };
    }
}

fn text(bytes: Vec<u8>) -> String {
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

fn check(status: c_int) -> Result<()> {
    ensure!(status == 0, Device, "NVRTC failed with status {status}");
    Ok(())
}
